"""Job reports to store, and short ways to read the usage report."""

from datetime import UTC, date, datetime
from types import SimpleNamespace

import pytest
from django.utils import timezone

from dashboard.wall import panels
from dashboard.wall.panels import Scope
from fleet.polling.freshness import freshness
from fleet.providers.reports import JobReport, JobState
from jobs.usage.reports import report
from jobs.usage.selections import Selection
from tests.support import fake_slurm as fake
from tests.support import kube_objects as make

HOUR = 3600


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def past(name="1", start="2024-03-10 10:00", end="2024-03-10 12:00", state="succeeded", queued=None, **fields):
    """A record of a provider's history, with its times in UTC."""
    times = {"submitted_at": at(queued or start), "started_at": start and at(start), "ended_at": end and at(end)}
    usual = {"owner": "alice", "name": name, "gpus": 1, "gpu_model": "a100", "listed": False}
    return JobReport(native_id=name, state=JobState(state), **usual | times | fields)


def running(name="1", start="2024-03-10 10:00", **fields):
    return past(name, start, None, "running", listed=True, **fields)


def usage(by="owner", first="2024-01-01", last="2999-01-01", **names):
    found = report(Selection(date.fromisoformat(first), date.fromisoformat(last), **names), by)
    return {line.key: line for line in found.lines[by]}


def hours(*arguments, **names):
    return {key: line.gpu_hours for key, line in usage(*arguments, **names).items()}


def total():
    [line] = usage("provider").values()
    return line


def epoch(hours_ago):
    return int(make.ago(hours_ago * HOUR).timestamp())


def about(value):
    return pytest.approx(value, abs=0.3)


def on_the_wall(*hours_ago):
    """The GPUs that the wall's chart draws as held, so many whole hours ago."""
    now = int(timezone.now().timestamp())
    window = SimpleNamespace(start=now - 60 * HOUR, step=HOUR, count=61)
    points = panels._gpus_held(Scope(freshness(), True, False), window, now)
    return [points[60 - number] for number in hours_ago]


def billed_and_uncertain(by="provider"):
    return {key: (line.billed_gpu_hours, line.uncertain_gpu_hours) for key, line in usage(by).items()}


def slurm_job(number, since, queued=None, state="RUNNING", **fields):
    """As the controller lists it, with its times in hours ago. It has 2 A100 unless the fields say otherwise."""
    times = {"submit_time": fake.boxed(epoch(queued or since)), "start_time": fake.boxed(epoch(since))}
    return fake.job(number, state, limit=9000, **times | fields)


def slurm_record(number, since, until, queued=None, **fields):
    """As accounting has it. It had 2 GPUs of no stated model."""
    return fake.past_job(number, submitted=epoch(queued or since), start=epoch(since), end=epoch(until), **fields)


def start_server(hub, since, user="alice", **state):
    """Of 4 GPUs, on the stand-in hub."""
    server = hub.add(user, "", {"profile": "large"}, state).finish()
    server.started = server.last_activity = make.stamp(since * HOUR)
    return server


def stop_server(server, when):
    server.end().last_activity = make.stamp(when * HOUR)
