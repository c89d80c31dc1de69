import threading
from concurrent.futures import ThreadPoolExecutor
from wsgiref.util import setup_testing_defaults

import pytest
from django.core.handlers.wsgi import WSGIHandler, WSGIRequest
from django.http import HttpResponse, StreamingHttpResponse

from dashboard.runtime import lanes
from dashboard.runtime.lanes import Lane, WrongLane, in_lanes, require_lane

REFRESH = {"HTTP_X_LIVE_VERSION": "1"}


def ask(application, path, **headers):
    environ, head = {"PATH_INFO": path, **headers}, []
    setup_testing_defaults(environ)
    body = b"".join(application(environ, lambda *given: head.extend(given)))
    return head[0], dict(head[1]), body.decode()


def test_nothing_waits_behind_pages_that_are_being_drawn(db):
    drawing, done = threading.Semaphore(0), threading.Event()

    def application(environ, start_response):
        response = HttpResponse(path := environ["PATH_INFO"])
        try:
            if path == "/slow":
                require_lane(WSGIRequest(environ), Lane.FEW_READERS)
                drawing.release()
                assert done.wait(60)
        except WrongLane as wrong:
            response = lanes.moved(wrong)
        start_response("200 OK", [])
        return StreamingHttpResponse(iter([b"a,", b"b"])) if path == "/file" else response

    served = in_lanes(application)
    with ThreadPoolExecutor(40) as browsers:
        slow = [browsers.submit(ask, served, "/slow", **REFRESH) for _ in range(40)]
        try:
            assert drawing.acquire(timeout=60)
            assert browsers.submit(len, "").cancel()  # all 40 are under way
            assert [ask(served, "/click")[2], ask(served, "/same", **REFRESH)[2]] == ["/click", "/same"]
            with ThreadPoolExecutor(1) as own_connections:
                assert own_connections.submit(ask, served, "/file").result()[2] == "a,b"
            assert not any(future.done() for future in slow)
        finally:
            done.set()
    assert {future.result()[2] for future in slow} == {"/slow"}


@pytest.mark.django_db(transaction=True)
def test_a_refresh_that_must_be_drawn_gets_its_page_from_another_lane(provider, browse):
    cookie = browse("viewer").cookies.output(header="", attrs=[])
    status, _, body = ask(in_lanes(WSGIHandler()), "/jobs/", HTTP_COOKIE=cookie, HTTP_HX_REQUEST="true", **REFRESH)
    assert status == "200 OK" and "train-1" in body
