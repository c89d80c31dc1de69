"""Keeps refreshes cheap, since a thousand open pages send 500 a second."""

import threading
import time
from collections.abc import Callable
from typing import Any, cast

from cachetools import LRUCache
from django.conf import settings
from django.contrib.auth import SESSION_KEY, get_user
from django.contrib.sessions.models import Session
from django.db import connection
from django.http import HttpRequest, HttpResponse
from django.utils import timezone

from dashboard.accounts.models import User
from dashboard.accounts.permissions import SignedInRequest
from dashboard.live.state import Version
from dashboard.live.views import refresh_response, site_stamp
from dashboard.runtime.lanes import WrongLane, moved

MAX_READERS = 5000

# All that Django decides a sign-in by, and all that it says of the person.
_SIGN_IN = f"""
    SELECT s.session_data, u.* FROM {Session._meta.db_table} s, {User._meta.db_table} u
    WHERE s.session_key = %s AND s.expire_date > %s AND u.id = %s
"""

_readers: LRUCache[str, tuple[Any, User]] = LRUCache(MAX_READERS)  # by session key
_readers_lock = threading.Lock()


class RefreshMiddleware:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        seen = Version.seen(request)
        if request.method == "GET" and seen.digest and "HTTP_HX_REQUEST" in request.META and (user := _reader(request)):
            request.user = user
            if time.time() < seen.until and seen.stamp == site_stamp(cast(SignedInRequest, request)):
                return refresh_response(request, seen)
        return self.get_response(request)

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        return moved(error) if isinstance(error, WrongLane) else None


def _reader(request: HttpRequest) -> User | None:
    """Django's verdict on a session stands for as long as its rows do. Reading them takes a fifth of the time."""
    if not (key := request.COOKIES.get(settings.SESSION_COOKIE_NAME)):
        return None
    with _readers_lock:
        rows, known = _readers.get(key, (None, None))
    if known and rows == _sign_in_rows(key, known.pk):
        return known
    rows = _sign_in_rows(key, request.session.get(SESSION_KEY))  # first, so that a change meanwhile is noticed
    user = get_user(request)
    if not (rows and isinstance(user, User)):
        return None
    with _readers_lock:
        _readers[key] = rows, user
    return user


def _sign_in_rows(session_key: str, user_id: int | str | None) -> Any:
    now = connection.ops.adapt_datetimefield_value(timezone.now())
    with connection.cursor() as cursor:
        cursor.execute(_SIGN_IN, [session_key, now, user_id])
        return cursor.fetchone()
