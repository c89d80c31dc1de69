"""Which threads of a web process serve a request.

A change can outdate a thousand pages at once. Their refreshes wait in a lane of their own, first come first served, so
that no click waits behind them. A page has one refresh under way at a time, so the lane cannot grow without end.
The web server's threads only wait for the lanes, so they can be many, and hold no connection to the database.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from django.db import connections
from django.http import FileResponse, HttpRequest, StreamingHttpResponse

# Python runs one thread at a time. A second lets the others pass a slow query, and more would only get in the way.
REQUEST_THREADS, REFRESH_THREADS, DOWNLOADS = 8, 2, 8
WAITING_THREADS, WAITING_PLACES = 2, 8  # with a longer queue there, a busy site would have some wait their turn twice
VERSION_HEADERS = ("HTTP_X_LIVE_VERSION", "HTTP_X_WALL_VERSION")  # a refresh has one
GIVEN_UP_AFTER = 15  # seconds. By then its browser has asked anew, and answering both would only lengthen the lane

_ARRIVAL, _MAY_MOVE = "gpudeck.arrived_at", "gpudeck.may_move"
_waiting_places = threading.BoundedSemaphore(WAITING_PLACES)
_downloads = threading.BoundedSemaphore(DOWNLOADS)


class _Moving(BaseException):
    """No `Exception`, of which Django would make an error page."""


def make_way(request: HttpRequest) -> None:
    """Call it before waiting for another's work. A refresh then starts again in a lane where it holds up no other."""
    if request.META.get(_MAY_MOVE) and _waiting_places.acquire(blocking=False):
        raise _Moving


def arrived_at(request: HttpRequest) -> float:
    return float(request.META.get(_ARRIVAL) or time.time())


def in_lanes(application: WSGIApplication) -> WSGIApplication:
    requests, refreshes = ThreadPoolExecutor(REQUEST_THREADS, "request"), ThreadPoolExecutor(REFRESH_THREADS, "refresh")
    waiting = ThreadPoolExecutor(WAITING_THREADS, "waiting")

    def run(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if is_refresh(environ) and time.time() - environ[_ARRIVAL] > GIVEN_UP_AFTER:
            start_response("503 Service Unavailable", [])
            return []
        response: Any = application(environ, start_response)
        if response.streaming:
            return response if isinstance(response, FileResponse) else _download(response)
        response.close()  # here, where its connection to the database is
        return [response.content]

    def serve(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/healthz":  # alive, even if every lane waits for the database
            return application(environ, start_response)
        environ[_ARRIVAL] = time.time()
        if not is_refresh(environ):
            return requests.submit(run, environ, start_response).result()
        try:
            return refreshes.submit(run, environ | {_MAY_MOVE: True}, start_response).result()
        except _Moving:
            waited = waiting.submit(run, environ, start_response)
            waited.add_done_callback(lambda _: _waiting_places.release())
            return waited.result()

    return serve


def is_refresh(environ: WSGIEnvironment) -> bool:
    return any(map(environ.get, VERSION_HEADERS))


def _download(response: StreamingHttpResponse) -> Iterator[bytes]:
    """It is made as it is sent, by the web server's thread, which may need a connection for that."""
    with _downloads:
        try:
            yield from response
        finally:
            response.close()
            connections.close_all()
