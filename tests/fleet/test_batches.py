from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.db import connection, transaction
from django.utils import timezone

from fleet import batches
from fleet.db import dialect, new_row, save_all
from fleet.models import Action, ChangeCounter, Provider
from jobs.models import Attempt, Job
from tests.support.tools import wait_for


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(batches, "time", clock)
    return clock


@pytest.mark.parametrize(("each", "size"), [(0.00001, batches.LARGEST), (0.0013, 153), (5, batches.SMALLEST)])
def test_batches_take_the_size_that_fits_their_time(db, clock, each, size):
    stored = []
    assert batches.in_batches(range(2000), lambda some: (stored.append(some), clock.sleep(each * len(some))))
    assert [item for some in stored for item in some] == list(range(2000))
    assert {len(some) for some in stored[1:-1]} == {size}


@pytest.mark.parametrize(("each", "size"), [(0.00001, 2500), (0.0013, 153)])
def test_light_items_share_larger_batches_while_the_time_allows(db, clock, each, size):
    sizes = []
    batches.in_batches(range(9000), lambda some: (sizes.append(len(some)), clock.sleep(each * len(some))), light=True)
    assert (sum(sizes), max(sizes[1:])) == (9000, size)


def test_work_stops_when_its_time_is_over(db, clock):
    assert not batches.in_batches(range(2000), lambda some: clock.sleep(3), stop_at=5)
    assert clock.now == 6


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_writer_that_waits_for_sqlite_goes_before_the_next_batch(monkeypatch, in_transaction):
    monkeypatch.setattr(batches, "LARGEST", 1)
    monkeypatch.setattr(batches, "GIVE_WAY", timedelta(seconds=30))
    ChangeCounter.objects.create(topic="other")
    others, seen = ChangeCounter.objects.filter(topic="other"), []

    def write():
        with closing(connection):
            (transaction.atomic(others.update) if in_transaction else others.update)(value=1)

    def store(some):
        seen.append(others.get().value)
        if len(seen) == 1:
            assert not dialect().writer_waits()
            pool.submit(write)
            wait_for(dialect().writer_waits, "the other writer")

    with ThreadPoolExecutor(1) as pool:
        batches.in_batches([1, 2], store)
    assert seen == [0, 1]


@pytest.mark.django_db(transaction=True)
def test_batches_pause_for_a_new_action_but_not_for_ever(provider, api, clock, monkeypatch):
    monkeypatch.setattr(batches, "LOOK_EVERY", 0.25)
    api.ask(1, "stop")
    requested_at = Action.objects.get().requested_at
    monkeypatch.setattr(timezone, "now", lambda: requested_at)
    batches.give_way()
    assert clock.now == 1
    Action.objects.update(state="sent")
    batches.give_way()
    assert clock.now == 1


@pytest.mark.both_databases
@pytest.mark.parametrize("odd", ["", "null", "NULL", ' a,"b" {c} ', "\\", "\\n", "tab\there\n\x01", "%s é 🙂"])
def test_any_text_is_stored_as_it_is(db, odd):
    provider, now = Provider.objects.create(name="hpc"), timezone.now()
    values = {"provider": provider, "observed_at": now, "reason": odd, "ref": {odd: [odd, None]}, "progress": 1e-7}
    jobs = [new_row(Job, **values), new_row(Job, provider=provider, observed_at=now)]
    attempt = new_row(Attempt, job=jobs[0])
    save_all(Job, jobs)
    save_all(Attempt, [attempt])
    Job.objects.bulk_create([Job(**values), Job(provider=provider, observed_at=now)])
    rows = [row[1:] for row in Job.objects.order_by("pk").values_list()]
    assert (rows[:2], Attempt.objects.get().job) == (rows[2:], jobs[0])
    assert Job.objects.filter(reason__among={odd, "other"}, pk__among={jobs[0].pk, 0}).get() == jobs[0]
    assert jobs[0].nodes is not jobs[1].nodes and Job.objects.filter(recorded_outcome__isnull=True).count() == 4
