"""The cache of drawings, in memory and in Redis."""

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.core.cache import caches
from django.core.cache.backends.redis import RedisCache
from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpRequest, HttpResponse

from dashboard.live import Fragment, fragments
from dashboard.live.state import State
from dashboard.runtime.lanes import WAITING_PLACES, in_lanes
from tests.dashboard.runtime.test_lanes import REFRESH, ask
from tests.support.ports import free_port

COMMON = Fragment(["jobs"], lambda *_: {}, common=True)


def drawing_at(version, key, draw, waited=0):
    request = HttpRequest()
    request.live_state = State(counters={"jobs": version}, sources=[])
    request.META["gpudeck.arrived_at"] = time.time() - waited
    return fragments.current_drawing(request, key, COMMON, [], draw)


def html_at(*given):
    return drawing_at(*given).html


def test_while_changes_keep_coming_one_drawing_serves_those_who_were_waiting(cached_pages, monkeypatch):
    monkeypatch.setattr(fragments, "SHORTEST_REUSE", 100)
    assert html_at(1, "key", lambda: "first", 50) == "first"
    reused = drawing_at(2, "key", lambda: "second", 50)
    assert (reused.html, reused.until) == ("first", 0)  # so that its page asks the view again
    assert html_at(2, "key", lambda: "second") == "second"
    monkeypatch.setattr(fragments, "SHORTEST_REUSE", 0)
    assert html_at(3, "key", lambda: "third", 50) == "second"  # it is overdue
    monkeypatch.setattr(fragments, "OVERDUE", 1000)
    assert html_at(3, "key", lambda: "third", 50) == "third"


@pytest.mark.both_databases
def test_of_many_who_ask_at_once_one_draws(monkeypatch):
    """As from eight processes, each with a memory of its own."""
    fragments.caches["shared"] = caches["shared"]
    monkeypatch.setattr(fragments, "LONGEST_DRAW", 60)
    key, drawn, all_missed = uuid.uuid4().hex, [], threading.Barrier(8)
    monkeypatch.setattr(fragments.caches["default"], "get", lambda key: all_missed.wait(60) and None)
    with ThreadPoolExecutor(8) as pool:
        for version in (1, 2):
            pages = pool.map(html_at, [version] * 8, [key] * 8, [lambda: drawn.append(1) or f"é{len(drawn)}"] * 8)
            assert set(pages) == {f"é{version}"}


def test_refreshes_that_wait_for_a_drawing_hold_up_no_other_and_then_get_it(db, cached_pages, monkeypatch):
    monkeypatch.setattr(fragments, "LONGEST_DRAW", 60)
    slow, arrived, done, drawn = uuid.uuid4().hex, threading.Semaphore(0), threading.Event(), []

    def draw():
        drawn.append(done.wait(60))
        return "slow"

    def application(environ, start_response):
        request = WSGIRequest(environ)
        request.live_state = State(counters={"jobs": 1}, sources=[])
        arrived.release()
        key = request.path[1:]
        drawing = fragments.current_drawing(request, key, COMMON, [], draw if key == slow else lambda: "quick")
        start_response("200 OK", [])
        return HttpResponse(drawing.html)

    served, count = in_lanes(application), 1 + WAITING_PLACES
    with ThreadPoolExecutor(count + 1) as browsers:
        waiting = [browsers.submit(ask, served, f"/{slow}", **REFRESH) for _ in range(count)]
        try:
            assert all(arrived.acquire(timeout=30) for _ in range(count))
            assert browsers.submit(ask, served, f"/{uuid.uuid4().hex}", **REFRESH).result(30)[2] == "quick"
        finally:
            done.set()
    assert ({future.result()[2] for future in waiting}, drawn) == ({"slow"}, [True])


def test_pages_are_drawn_and_kept_while_redis_is_away(cached_pages, monkeypatch, caplog):
    fragments.caches["shared"] = RedisCache(f"redis://127.0.0.1:{free_port()}/0", {})
    monkeypatch.setattr(fragments, "_redis_failed_at", float("-inf"))
    key = uuid.uuid4().hex
    assert [html_at(1, key, lambda text=text: text) for text in ("first", "second")] == ["first", "first"]
    assert caplog.text.count("Redis failed") == 1
