"""Keeps refreshes cheap, since a thousand open pages send hundreds a second."""

import threading
import time
from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple

from cachetools import LRUCache
from django.conf import settings
from django.contrib.auth import SESSION_KEY, get_user
from django.contrib.sessions.models import Session
from django.db import connection
from django.http import HttpRequest, HttpResponse
from django.utils import timezone

from dashboard.accounts.models import User
from dashboard.live.state import Version
from dashboard.live.views import refresh_response, site_stamp

MAX_READERS = 5000
TRUSTED_SECONDS = 10  # so long after a sign-in has ended, its pages can still be told that nothing has changed

# All that Django decides a sign-in by, and all that it says of the person.
_SIGN_IN = f"""
    SELECT s.session_data, u.* FROM {Session._meta.db_table} s, {User._meta.db_table} u
    WHERE s.session_key = %s AND s.expire_date > %s AND u.id = %s
"""


class _Reader(NamedTuple):
    user: User
    rows: Any
    checked_at: float

    @property
    def trusted(self) -> bool:
        return time.monotonic() - self.checked_at < TRUSTED_SECONDS


_readers: LRUCache[str, _Reader] = LRUCache(MAX_READERS)  # by session key
_readers_lock = threading.Lock()


def unchanged_page(request: HttpRequest) -> HttpResponse | None:
    """An empty reply gives nothing away, so it need not wait for the database to confirm a sign-in."""
    seen, known = Version.seen(request), _reader_of(request)
    if known and known.trusted and time.time() < seen.until and seen.stamp == site_stamp(request, known.user):
        return refresh_response(request, seen)
    return None


def cheap_refreshes(get_response: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    def handle(request: HttpRequest) -> HttpResponse:
        if not (key := _refreshing_session(request)):
            return get_response(request)
        if response := unchanged_page(request):
            return response
        known = _reader_of(request)
        if known and known.trusted:  # any but an empty reply is sent only once the sign-in is checked
            trial = copy(request)
            trial.user = known.user
            response = get_response(trial)
            if response.status_code == 204 or _checked_reader(request, key, known) is known.user:
                return response
        request.user = _checked_reader(request, key, known) or request.user
        return get_response(request)

    return handle


def _refreshing_session(request: HttpRequest) -> str:
    """Its key. Empty unless the request is a page's refresh."""
    is_refresh = request.method == "GET" and "HTTP_HX_REQUEST" in request.META and Version.seen(request).digest
    return request.COOKIES.get(settings.SESSION_COOKIE_NAME, "") if is_refresh else ""


def _reader_of(request: HttpRequest) -> _Reader | None:
    with _readers_lock:
        return _readers.get(_refreshing_session(request))


def _checked_reader(request: HttpRequest, key: str, known: _Reader | None) -> User | None:
    """Django's verdict on a session stands for as long as its rows do. Reading them takes a fifth of the time."""
    rows = _sign_in_rows(key, known.user.pk if known else request.session.get(SESSION_KEY))
    user = known.user if known and rows == known.rows else get_user(request)  # after the rows, so no change is missed
    with _readers_lock:
        if rows and isinstance(user, User):
            _readers[key] = _Reader(user, rows, time.monotonic())
            return user
        _readers.pop(key, None)
    return None


def _sign_in_rows(session_key: str, user_id: int | str | None) -> Any:
    now = connection.ops.adapt_datetimefield_value(timezone.now())
    with connection.cursor() as cursor:
        cursor.execute(_SIGN_IN, [session_key, now, user_id])
        return cursor.fetchone()
