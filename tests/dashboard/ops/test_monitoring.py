import subprocess
from datetime import timedelta

import pytest
from django.db import OperationalError, connection
from django.db.models import F
from django.utils import timezone

from dashboard.accounts.models import ApiToken, User
from dashboard.ops import heartbeats
from dashboard.ops.doctor import run_checks
from dashboard.ops.models import Heartbeat
from fleet.models import Feed
from jobs.models import Job
from tests.support.fake_slurm import job
from tests.support.ports import free_port
from tests.support.tools import program


@pytest.fixture
def alive(db, enqueued):
    heartbeats.send()
    assert [queue for queue, _ in enqueued[-2:]] == ["polls", "actions"]
    for _, number in enqueued[-2:]:
        heartbeats.answer(number)


def silence(*processes):
    long_ago = timezone.now() - heartbeats.DEAD_AFTER - timedelta(seconds=1)
    Heartbeat.objects.filter(process__in=processes).update(at=long_ago, own_clock=long_ago)


@pytest.mark.parametrize(
    ("dead", "words"),
    [
        ([], ["ok", "ok", "ok"]),
        (["polls"], ["ok", "not answering", "ok"]),
        (["actions"], ["ok", "ok", "not answering"]),
        (["beat", "polls", "actions"], ["not answering", "unknown", "unknown"]),
    ],
)
def test_readiness_names_what_is_dead(alive, client, dead, words, django_assert_num_queries):
    silence(*dead)
    with django_assert_num_queries(1):
        reply = client.get("/readyz")
    assert reply.status_code == (503 if dead else 200)
    assert [line.partition(": ")[2] for line in reply.text.splitlines()] == ["ok", *words]


def test_without_its_database_it_is_alive_and_not_ready(db, client):
    def refuse(*call):
        raise OperationalError("a password")

    with connection.execute_wrapper(refuse):
        assert (client.get("/healthz").status_code, client.get("/readyz").text) == (200, "database: not answering\n")
    assert client.get("/readyz").status_code == 503  # nothing has been heard from yet


def samples(api):
    text = api.client.get("/metrics").text
    linted = subprocess.run([program("promtool"), "check", "metrics"], input=text, text=True, capture_output=True)
    assert (linted.returncode, linted.stderr) == (0, "")
    pairs = (line.removeprefix("gpudeck_").rpartition(" ") for line in text.splitlines() if line[0] != "#")
    return {name: float(value) for name, _, value in pairs}


def test_metrics_of_a_fleet(alive, provider, slurm, poll, api, work):
    slurm.jobs.append(job(7, "PENDING", gpus=2, array_job_id=7, array_task_string="0-4"))
    poll()
    work(api.ask(1, "extend", {"minutes": 5}))
    provider.nodes.filter(name="gpu02").update(gpus=[{"index": 0, "model": 'a"b\\c', "state": "free"}])
    found = samples(api)
    assert (
        found.items()
        >= {
            'gpus{site="hpc",model="a100",state="free"}': 2,
            'gpus{site="hpc",model="a100",state="allocated"}': 2,
            r'gpus{site="hpc",model="a\"b\\c",state="free"}': 1,
            'nodes{site="hpc",state="mixed"}': 1,
            'jobs{provider="hpc",state="queued"}': 5,
            'job_gpus{provider="hpc",state="queued"}': 10,
            'actions{verb="extend",state="confirmed"}': 1,
            'actions{verb="stop",state="failed"}': 0,
            'feed_failures{provider="hpc",feed="jobs"}': 0,
            'process_up{process="actions"}': 1,
        }.items()
    )
    assert 0 < found['feed_duration_seconds{provider="hpc",feed="jobs"}'] < 60
    Feed.objects.update(succeeded_at=F("succeeded_at") - timedelta(hours=1))
    found = samples(api)
    assert 3600 <= found['feed_age_seconds{provider="hpc",feed="jobs"}'] < 3700
    assert [found[f'gpus{{site="hpc",model="a100",state="{state}"}}'] for state in ("free", "unknown")] == [0, 2]


def test_what_was_never_read_has_no_sample(add_provider, slurm, api):
    add_provider(slurm.settings())
    found = samples(api)
    assert found['provider_stale{provider="hpc"}'] == 1
    assert not [name for name in found if name.startswith(("jobs", "gpu", "feed_age", "feed_duration", "heartbeat"))]


def test_metrics_take_any_ordinary_token(client, person):
    ordinary, reporting = (ApiToken.issue(person("viewer"), report_only=only) for only in (False, True))
    tried = [
        client.get("/metrics", headers={"Authorization": f"Bearer {token}"}) for token in (ordinary, reporting, "x")
    ]
    assert [reply.status_code for reply in (*tried, client.get("/metrics"))] == [200, 401, 401, 401]


def problems():
    return {check.subject: f"{check.level}: {check.text} {check.fix}" for check in run_checks() if check.level != "ok"}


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


def test_doctor_compares_clocks(home, alive, provider):
    if connection.vendor == "postgresql":
        Heartbeat.objects.filter(process="polls").update(host="far", own_clock=F("at") - timedelta(minutes=3))
        assert "far is 3 min behind the database's" in problems()["clock"]
    Feed.objects.update(succeeded_at=timezone.now() + timedelta(hours=1, seconds=50))
    assert "1 h in the future" in problems()["clock"]
