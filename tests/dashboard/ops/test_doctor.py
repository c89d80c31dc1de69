import os
import time
from datetime import timedelta

import pytest
from django.db import connection
from django.db.models import F
from django.utils import timezone

from dashboard.accounts.models import ApiToken, User
from dashboard.ops.doctor import run_checks
from dashboard.ops.models import Heartbeat
from dashboard.runtime import processes
from fleet.models import Feed
from jobs.models import Job
from tests.dashboard.ops.fixtures import silence
from tests.support.ports import free_port


def problems():
    return {check.subject: f"{check.level}: {check.text} {check.fix}" for check in run_checks() if check.level != "ok"}


@pytest.mark.both_databases
def test_doctor_says_what_to_fix(home, alive, provider, slurm, poll, person, settings, monkeypatch):
    monkeypatch.setattr("dashboard.ops.doctor.LOW_DISK", 0)
    person("admin")
    assert problems() == {}

    silence("actions")
    slurm.overrides["GET slurm/nodes"] = (502, b"")
    poll("nodes")
    slurm.overrides.clear()
    Job.objects.update(submitted_at=F("observed_at") + timedelta(hours=2))
    settings.REDIS_URL = f"redis://:hunter2@127.0.0.1:{free_port()}/0"
    found = problems()
    assert "gpudeck worker --queue actions" in found["worker for actions"]
    assert "feed 'nodes' fails" in found["provider hpc"]
    assert "hpc is 2 h or more ahead" in found["clock"]
    assert "Check REDIS_URL" in found["broker"] and "hunter2" not in found["broker"]

    slurm.token = "renewed"
    assert "refused the token" in problems()["provider hpc"]
    settings.ENCRYPTION_KEY = "another"
    assert "error: It does not open the credentials of: provider hpc" in problems()["key"]


def test_doctor_names_those_whose_tokens_would_lapse_unannounced(home, alive, settings):
    settings.EMAIL_HOST = "127.0.0.1"
    for name, email, days in [("due", "", 20), ("mailed", "m@example.org", 20), ("recent", "", 1), ("gone", "", 40)]:
        signed_in = timezone.now() - timedelta(days=days)
        ApiToken.issue(User.objects.create_user(name, email, uses_sso=True, last_login=signed_in))
    assert "lapse within 14 days: due." in problems()["tokens"]


@pytest.mark.both_databases
def test_doctor_compares_clocks(home, alive, provider):
    if connection.vendor == "postgresql":
        Heartbeat.objects.filter(process="polls").update(host="far", own_clock=F("at") - timedelta(minutes=3))
        assert "far is 3 min behind the database's" in problems()["clock"]
    Feed.objects.update(succeeded_at=timezone.now() + timedelta(hours=1, seconds=50))
    assert "1 h in the future" in problems()["clock"]


@pytest.fixture
def die(db, home):
    def run(error=None, seconds_ago=0):
        with processes.locked_record(home, "beat") as record:
            if error:
                record.failed(error)
        os.utime(record.path, (time.time() - seconds_ago,) * 2)

    return run


def beat_checks():
    return [f"{check.level}: {check.text}" for check in run_checks() if check.subject == "beat"]


def test_what_doctor_makes_of_deaths(die, home):
    die("long ago", seconds_ago=700)
    assert beat_checks() == [
        "error: Never heard from. Nothing is polled. It died on this host. Its last error: long ago"
    ]
    die("cannot use\nredis://:planted@host/0", seconds_ago=30)
    die("cannot use\nredis://:planted@host/0", seconds_ago=20)
    assert len(processes.runs(home)) == 2
    assert beat_checks()[0].endswith("It died on this host. Its last error: cannot use redis://:[hidden]@host/0")
    die(seconds_ago=10)
    killed = "3 times in the last 10 min. It left no error, as when it is killed for lack of memory."
    assert beat_checks() == [f"error: It keeps dying: {killed}"]
    with processes.locked_record(home, "beat") as record:
        assert beat_checks() == [f"error: It keeps dying: {killed}"]
        record.ready()
        assert beat_checks()[0] == f"warning: It runs now, but has died {killed}"
