"""The worker's side, with short programs in place of the replay's process. tests/integration runs the real one."""

import os
import sys
import threading
from datetime import timedelta

import pytest
from django.db import IntegrityError
from django.utils import timezone

from dashboard.capacity.replay import tasks, worker
from dashboard.tasks import prune
from fleet import leases
from jobs.capacity.replay.models import Replay, State
from tests.support.replays import FIRST, LAST, Past

pytestmark = [pytest.mark.django_db, pytest.mark.both_databases]
DONE = """print('{"result": "%s"}' % sys.argv[1])"""
HALFWAY = """print('{"progress": 0.5}'); print('{"progr', end='', flush=True); sys.stdin.read()"""


@pytest.fixture
def queue(monkeypatch, tmp_path):
    provider, pid_file = Past().provider, tmp_path / "pid"
    monkeypatch.setattr(worker, "REPORT_SECONDS", 0.02)
    monkeypatch.setattr(worker, "stopping", threading.Event())

    def add(program=DONE, **fields):
        noting = f"import os, sys; open({str(pid_file)!r}, 'w').write(str(os.getpid())); "
        monkeypatch.setattr(worker, "COMMAND", (sys.executable, "-I", "-S", "-c", noting + program))
        return Replay.objects.create(provider=provider, first_day=FIRST, last_day=LAST, **fields)

    yield add
    if pid_file.exists():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid_file.read_text()), 0)


@pytest.fixture
def halfway(monkeypatch):
    """Calls a function once half the progress is stored."""

    def then(step, renew=leases.renew):
        def renew_and_step(*arguments, **values):
            held = renew(*arguments, **values)
            if Replay.objects.filter(state=State.RUNNING, progress=0.5).exists():
                step()
            return held

        monkeypatch.setattr(leases, "renew", renew_and_step)

    return then


def after_work(*fields):
    tasks.replay()
    return list(Replay.objects.order_by("pk").values_list(*fields))


def test_it_does_all_that_wait_in_their_order(queue):
    first, second = queue(), queue()
    assert after_work("state", "progress", "stored_result") == [("done", 1, str(it.pk)) for it in (first, second)]
    assert Replay.objects.latest("ended_at") == second


def test_with_nothing_to_do_it_asks_once(django_assert_num_queries):
    with django_assert_num_queries(1):
        tasks.replay()


def test_only_one_runs_at_a_time(queue):
    queue(state=State.RUNNING, leased_until=timezone.now() + timedelta(hours=1))
    queue()
    assert worker._claim() is None
    assert after_work("state") == [("running",), ("queued",)]
    with pytest.raises(IntegrityError):
        queue(state=State.RUNNING)


@pytest.mark.parametrize(("deaths", "outcome"), [(0, ("done", "")), (1, ("failed", worker.DIED))])
def test_that_of_a_dead_worker_is_tried_once_more(queue, deaths, outcome):
    queue(state=State.RUNNING, leased_until=timezone.now(), deaths=deaths)
    assert after_work("state", "error") == [outcome]


@pytest.mark.parametrize(
    ("program", "error"),
    [
        ("os.kill(os.getpid(), 9)", worker.DIED),
        ("sys.exit(1)", worker.BROKE),
        ("""print('{"error": "Too many."}')""", "Too many."),
    ],
)
def test_a_process_that_fails_leaves_the_reason(queue, program, error):
    queue(program)
    assert after_work("state", "error") == [("failed", error)]


def test_a_process_that_cannot_start_fails_the_replay(queue, monkeypatch, tmp_path):
    queue()
    monkeypatch.setattr(worker, "COMMAND", (str(tmp_path / "missing"),))
    assert after_work("state", "error") == [("failed", worker.BROKE)]


def test_cancelling_ends_the_process(queue, halfway, api):
    replay = queue(HALFWAY)
    halfway(lambda: api.post(f"capacity/replays/{replay.pk}/cancel"))
    assert after_work("state", "stored_result") == [("cancelled", "")]


def test_a_worker_that_is_stopped_hands_it_back(queue, halfway):
    queue(HALFWAY)
    halfway(tasks.hand_back)
    assert after_work("state", "progress", "deaths") == [("queued", 0, 0)]


def test_a_worker_that_has_lost_its_lease_writes_nothing(queue, halfway):
    queue(HALFWAY)
    halfway(lambda: Replay.objects.update(lease="another", progress=0.1, leased_until=timezone.now() + timedelta(1)))
    assert after_work("state", "progress") == [("running", 0.1)]


def test_one_that_takes_too_long_is_ended(queue, monkeypatch):
    queue(HALFWAY)
    monkeypatch.setattr(worker, "LONGEST_SECONDS", 0)
    monkeypatch.setattr(worker, "COMMAND", (sys.executable, "-c", "input()"))
    assert after_work("state", "error") == [("failed", worker.TOO_SLOW)]


def test_old_ones_are_pruned(queue, settings):
    queue(asked_at=timezone.now() - timedelta(days=settings.RETENTION_DAYS + 1))
    kept = queue()
    prune()
    assert list(Replay.objects.all()) == [kept]
