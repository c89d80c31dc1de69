"""Faults under one running installation. After each, the `site` fixture checks that it recovers unaided."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from fleet.actions import engine as actions
from fleet.polling import engine as polls
from tests.integration.faults import backlog
from tests.integration.faults.installation import ACTIONS, BEAT, PAGES, POLLS
from tests.support.fake_slurm import FakeSlurm
from tests.support.loopback import send
from tests.support.tools import wait_for

pytestmark = pytest.mark.both_databases

LISTING = "GET slurm/jobs"
NOT_FINISHING = "Polls are not finishing"


def test_a_worker_killed_in_mid_poll(site):
    with site.holding(LISTING) as reached:
        reached()
        with site.without(POLLS):
            site.end_a_job()
            site.age(30)
            site.assert_stale(NOT_FINISHING)
    site.age(polls.LEASE_SECONDS - 30)


def test_a_worker_killed_in_mid_action(site):
    unsent, unheard, done = site.new_jobs(3)
    with (
        site.holding(f"GET slurm/job/{unsent}") as reading,
        site.holding(f"POST slurm/job/{unheard}") as sending,
        site.holding(f"POST slurm/job/{done}") as answering,
    ):
        asked = [site.extend(number) for number in (unsent, unheard, done)]
        reading(), sending(), answering()
        site.slurm.act(f"POST slurm/job/{done}", {"time_limit": 130})
        with site.without(ACTIONS):
            site.end_a_job()
            assert site.times_sent(unsent) == 0
    site.age(actions.LEASE_SECONDS)
    assert [site.outcome(action) for action in asked] == ["confirmed", "unknown", "confirmed"]
    assert [site.times_sent(number) for number in (unsent, unheard, done)] == [1, 1, 1]
    assert "not sent again" in site.get(f"actions/{asked[1]}")["message"]


def test_a_worker_that_wakes_after_its_time_sends_nothing(site):
    [number] = site.new_jobs()
    with site.holding(f"GET slurm/job/{number}", {"jobs": site.slurm.jobs[-1:]}) as reading:
        action = site.extend(number)
        reading()
        site.age(301)
        assert site.outcome(action) == "failed"
    site.new_jobs(), site.new_jobs()  # time enough for it to go on
    assert (site.outcome(action), site.times_sent(number)) == ("failed", 0)


def test_beat_killed(site):
    [number] = site.new_jobs()
    with site.without(BEAT):
        site.end_a_job()
        assert site.outcome(site.extend(number)) == "confirmed"  # a click needs no beat
        site.assert_stale_after(30, NOT_FINISHING)


def test_workers_down_for_an_hour(site):
    late, timely = site.new_jobs(2)
    with site.without(POLLS, ACTIONS):
        old = site.extend(late)
        site.end_a_job()
        site.age(3600)
        assert site.outcome(old) == "failed"
        site.assert_stale(NOT_FINISHING)
        wait_for(lambda: backlog.waiting(site) >= 4, "a message for each feed")
        backlog.multiply(site, 360)
        site.age(10)
        wait_for(lambda: backlog.waiting(site) < 200, "the old messages to be dropped")
        new = site.extend(timely)
        before = site.requests(LISTING)
    wait_for(lambda: site.requests(LISTING) > before, "the first poll")
    began = time.monotonic()
    wait_for(lambda: backlog.waiting(site) == 0, "the queue to empty")
    assert site.outcome(new) == "confirmed"
    assert site.requests(LISTING) - before <= time.monotonic() - began + 3  # one a second, and one after the action
    assert (site.times_sent(late), site.times_sent(timely)) == (0, 1)


def test_two_beats_and_several_workers_under_many_clicks(site):
    numbers = site.new_jobs(12)
    with site.also("beat", "worker", "worker") as more, ThreadPoolExecutor(8) as people:
        for worker in more[1:]:  # a worker starts its threads as it takes work
            threads = Path(f"/proc/{worker.pid}/task")
            wait_for(lambda: len(list(threads.iterdir())) > 1, "work to be shared", seconds=120)  # noqa: B023
        site.end_a_job()
        before, began = site.requests(LISTING), time.monotonic()
        site.new_jobs(), site.new_jobs(), site.new_jobs()
        assert site.requests(LISTING) - before <= time.monotonic() - began + 2

        def double_click(number):
            route = f"jobs/{ids[number]['id']}/extend"
            site.submit()  # so that the polls have something to write
            return site.client.post(route, json={"minutes": 10}, headers={"Idempotency-Key": f"key-{number}"})

        ids = site.jobs()
        replies = list(people.map(double_click, sorted(numbers * 3)))
        assert {reply.status_code for reply in replies} == {202}
        asked = {reply.json()["id"] for reply in replies}
        assert [site.outcome(action) for action in asked] == ["confirmed"] * 12
    assert [site.times_sent(number) for number in numbers] == [1] * 12
    logged = (site.folder / "more.log").read_text()
    assert "Traceback" not in logged and "database is locked" not in logged


@pytest.mark.scaled
def test_redis_restarted_empty(site):
    late, timely = site.new_jobs(2)
    workers = site.pid(POLLS), site.pid(ACTIONS)
    site.redis.stop()
    try:
        site.end_a_job()
        old = site.extend(late)
        site.age(301)
        assert site.outcome(old) == "failed"
        new = site.extend(timely)
        site.assert_stale_after(20, NOT_FINISHING)
    finally:
        site.redis.start()
    assert site.outcome(new) == "confirmed"
    assert (site.times_sent(late), site.times_sent(timely)) == (0, 1)
    assert (site.pid(POLLS), site.pid(ACTIONS)) == workers


@pytest.mark.scaled
def test_postgresql_restarted_under_a_poll_and_an_action(site):
    [number] = site.new_jobs()
    with (
        site.holding(LISTING, {"jobs": list(site.slurm.jobs)}) as polling,
        site.holding(f"POST slurm/job/{number}", {}) as sending,
    ):
        action = site.extend(number)
        polling(), sending()
        site.slurm.act(f"POST slurm/job/{number}", {"time_limit": 130})
        site.postgres.stop()
        site.end_a_job()
    try:
        wait_for(lambda: "The database is not answering" in site.output, "beat to notice")
        for reply in (*map(site.browser.get, PAGES), site.client.get("jobs")):  # never an empty fleet
            assert reply.status_code == 503 and "database is not answering" in reply.text
    finally:
        site.postgres.start()
    # No lease is aged here: the workers themselves must hand theirs back.
    wait_for(lambda: site.get(f"actions/{action}")["state"] == "confirmed", "the answer to be stored", seconds=30)
    assert site.times_sent(number) == 1


def test_a_full_disk(site):
    refused, under_way = site.new_jobs(2)
    with ExitStack() as disk:
        with (  # it fills while the provider holds back both answers
            site.holding(f"POST slurm/job/{under_way}", {}) as sending,
            site.holding(LISTING, {"jobs": list(site.slurm.jobs)}) as polling,
        ):
            action = site.extend(under_way)
            sending(), polling()
            site.slurm.act(f"POST slurm/job/{under_way}", {"time_limit": 130})
            site.age(14)  # nearly stale: on a full disk nothing can be aged
            disk.enter_context(site.full_disk())
        site.end_a_job()
        reply = site.click(refused)
        assert reply.status_code == 503 and "disk is full" in reply.text
        wait_for(lambda: site.provider()["stale"], "the data to go stale")
        site.assert_stale(NOT_FINISHING)
    assert site.outcome(action) == "confirmed"
    assert (site.times_sent(refused), site.times_sent(under_way)) == (0, 1)
    assert site.postgres or site.sql("PRAGMA integrity_check") == [("ok",)]


def pour(start, piece, pause):
    def respond(handler, over):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + start)
        while not over.wait(pause):
            handler.wfile.write(piece)

    return respond


@pytest.mark.embedded
@pytest.mark.parametrize("respond", [lambda handler, over: over.wait(120), pour(b'{"jobs": [', b" ", 0.1)])
def test_a_provider_that_hangs_or_drips(site, respond):
    """tests/fleet/providers/utils/test_http.py has the deadline that ends such a poll."""
    [number] = site.new_jobs()
    with site.answering(LISTING, respond) as reached:
        reached()
        site.end_a_job()
        site.age(30)
        site.assert_stale(NOT_FINISHING)
        assert site.outcome(site.extend(number)) == "confirmed"


@pytest.mark.embedded
@pytest.mark.parametrize("said", ["redirect", "larger than", "unexpected"])
def test_a_reply_that_leads_elsewhere_never_ends_or_nests_deeply(site, said):
    worker = site.pid(POLLS)
    with closing(FakeSlurm()) as elsewhere:
        respond = {
            "redirect": lambda handler, _: send(handler, 307, b"", {"Location": elsewhere.url + handler.path}),
            "larger than": pour(b'{"jobs": [', b" " * 2**20, 0),
            "unexpected": lambda handler, _: send(handler, 200, b'{"jobs": ' + b"[" * 10**6 + b"]" * 10**6 + b"}"),
        }[said]
        with site.answering(LISTING, respond):
            wait_for(lambda: said in (site.provider()["error"] or "") and site.provider()["stale"], "the poll to fail")
            site.assert_stale(said)
        assert elsewhere.requests == []
    site.age(10)  # its back-off
    assert site.pid(POLLS) == worker
