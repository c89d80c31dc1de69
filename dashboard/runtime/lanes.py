"""Which threads of a web process serve a request.

A change can outdate a thousand pages at once. Their refreshes wait in lanes of their own, first come first served, so
that no click waits behind them, and no refresh that the cache can answer waits behind one that must be drawn. The web
server's threads only wait for the lanes, so they can be many, and hold no connection to the database.
"""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from django.db import connections
from django.http import FileResponse, HttpRequest, HttpResponse, StreamingHttpResponse


class Lane(Enum):
    REQUESTS = auto()  # all but refreshes
    REFRESHES = auto()  # those that need no drawing
    MANY_READERS = auto()  # drawing a list, the overview or a wall
    FEW_READERS = auto()  # drawing one person's work, or one job or node


THREADS = {Lane.REQUESTS: 8, Lane.REFRESHES: 1, Lane.MANY_READERS: 1, Lane.FEW_READERS: 1}
DOWNLOADS = 8
VERSION_HEADERS = ("HTTP_X_LIVE_VERSION", "HTTP_X_WALL_VERSION")  # a refresh has one

_LANE, _NOTES = "gpudeck.lane", "gpudeck.notes"
_MOVED_FROM = {Lane.MANY_READERS: [Lane.REFRESHES], Lane.FEW_READERS: [Lane.REFRESHES, Lane.MANY_READERS]}
_downloads = threading.BoundedSemaphore(DOWNLOADS)


class WrongLane(Exception):
    """The request is started again in this lane."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane


class _Moved(HttpResponse):
    lane: Lane


def require_lane(request: HttpRequest, lane: Lane) -> None:
    """Call it before drawing."""
    if request.META.get(_LANE, Lane.REQUESTS) in _MOVED_FROM[lane]:
        raise WrongLane(lane)


def is_drawing(request: HttpRequest) -> bool:
    return request.META.get(_LANE) in (Lane.MANY_READERS, Lane.FEW_READERS)


def notes(request: HttpRequest) -> dict[str, Any]:
    """What a request keeps when it is started again."""
    kept: dict[str, Any] = request.META.setdefault(_NOTES, {})
    return kept


def moved(wrong: WrongLane) -> HttpResponse:
    response = _Moved(status=204)
    response.lane = wrong.lane
    return response


def in_lanes(application: WSGIApplication) -> WSGIApplication:
    pools = {lane: ThreadPoolExecutor(count, lane.name.lower()) for lane, count in THREADS.items()}

    def run(environ: WSGIEnvironment) -> tuple[list[Any], Any]:
        head: list[Any] = []
        response: Any = application(environ, lambda *given: head.extend(given))  # type: ignore[arg-type]
        if not response.streaming:
            response.close()  # here, where its connection to the database is
        return head, response

    def serve(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/healthz":  # alive, even if every lane waits for the database
            return application(environ, start_response)
        refresh = environ["REQUEST_METHOD"] == "GET" and any(map(environ.get, VERSION_HEADERS))
        lane = Lane.REFRESHES if refresh else Lane.REQUESTS
        environ[_NOTES] = {}
        head, response = pools[lane].submit(run, {**environ, _LANE: lane}).result()
        while isinstance(response, _Moved):
            head, response = pools[response.lane].submit(run, {**environ, _LANE: response.lane}).result()
        start_response(*head)
        if not response.streaming:
            return [response.content]
        return response if isinstance(response, FileResponse) else _download(response)

    return serve


def _download(response: StreamingHttpResponse) -> Iterator[bytes]:
    """It is made as it is sent, by the web server's thread, which may need a connection for that."""
    with _downloads:
        try:
            yield from response
        finally:
            response.close()
            connections.close_all()
