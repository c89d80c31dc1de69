import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from fleet import cache
from fleet.cache import one_version, shared
from fleet.models import ChangeCounter


@pytest.fixture
def counters(monkeypatch):
    values = {"providers": 1, "nodes": 1, "jobs": 1}
    monkeypatch.setattr(ChangeCounter, "current", values.copy)
    return values


def test_of_simultaneous_callers_one_computes_and_all_get_the_same_object(monkeypatch):
    asking, computed = threading.Semaphore(0), []
    monkeypatch.setattr(ChangeCounter, "current", lambda: asking.release() or {"nodes": 1})

    @shared("nodes")
    def summary():
        computed.append(all(asking.acquire(timeout=10) for _ in range(4)))
        return object()

    with ThreadPoolExecutor(4) as pool:
        results = set(pool.map(lambda _: summary(), range(4)))
    assert (computed, len(results)) == ([True], 1)


@pytest.mark.parametrize(("topic", "kept"), [("nodes", False), ("providers", False), ("jobs", True)])
def test_a_result_lasts_until_its_topic_or_a_provider_changes(counters, topic, kept):
    summary = shared("nodes")(lambda: object())
    before = summary()
    counters[topic] += 1
    assert (summary() is before) == kept


def test_one_request_goes_by_one_version(counters):
    summary = shared("nodes")(lambda: object())
    with one_version():
        before = summary()
        counters["nodes"] += 1
        assert summary() is before
    assert summary() is not before


def test_outdated_results_are_freed(counters):
    summary, results = shared("nodes")(lambda: set()), []
    for _ in range(4):
        counters["nodes"] += 1
        results.append(weakref.ref(summary()))
    assert [result() is None for result in results] == [True, True, False, False]


def test_results_are_limited_in_number_and_age(counters, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(cache, "time", clock)
    now = 0
    summary = shared(seconds=60)(lambda number: object())
    first, *_, last = map(summary, range(cache.MAX_RESULTS + 1))
    assert summary(cache.MAX_RESULTS) is last and summary(0) is not first
    now = 60
    assert summary(cache.MAX_RESULTS) is not last
