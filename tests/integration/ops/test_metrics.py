"""/metrics, with its format checked by Prometheus's promtool."""

import subprocess
from datetime import timedelta

import pytest
from django.db.models import F

from fleet.models import Feed
from tests.support.fake_slurm import job
from tests.support.tools import program

pytestmark = pytest.mark.both_databases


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
