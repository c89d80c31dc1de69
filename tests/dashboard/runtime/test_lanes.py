import threading
from concurrent.futures import ThreadPoolExecutor
from wsgiref.util import setup_testing_defaults

from django.http import HttpResponse, StreamingHttpResponse

from dashboard.runtime.lanes import in_lanes

REFRESH = {"HTTP_X_LIVE_VERSION": "1"}


def ask(application, path, **headers):
    environ, head = {"PATH_INFO": path, **headers}, []
    setup_testing_defaults(environ)
    body = b"".join(application(environ, lambda *given: head.extend(given)))
    return head[0], dict(head[1]), body.decode()


def test_no_click_waits_behind_refreshes(db):
    drawing, done = threading.Semaphore(0), threading.Event()

    def application(environ, start_response):
        if (path := environ["PATH_INFO"]) == "/slow":
            drawing.release()
            assert done.wait(60)
        start_response("200 OK", [])
        return StreamingHttpResponse(iter([b"a,", b"b"])) if path == "/file" else HttpResponse(path)

    served = in_lanes(application)
    with ThreadPoolExecutor(41) as browsers:
        slow = [browsers.submit(ask, served, "/slow", **REFRESH) for _ in range(40)]
        try:
            assert drawing.acquire(timeout=60)
            assert [browsers.submit(ask, served, path).result(60)[2] for path in ("/click", "/file")] == [
                "/click",
                "a,b",
            ]
            assert not any(future.done() for future in slow)
        finally:
            done.set()
    assert {future.result()[2] for future in slow} == {"/slow"}


def test_a_refresh_that_its_browser_has_given_up_on_takes_no_work(monkeypatch):
    monkeypatch.setattr("dashboard.runtime.lanes.GIVEN_UP_AFTER", -1)
    assert ask(in_lanes(lambda *_: 1 / 0), "/", **REFRESH)[0].startswith("503")
