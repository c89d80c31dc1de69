"""Every public Slurm capture, served over HTTP and read back through the API."""

import json
import re
from collections import Counter

import pytest

from fleet.models import Feed
from tests.support.tools import SAMPLES

ANSWERS = json.loads((SAMPLES / "expected.json").read_text()) if SAMPLES.is_dir() else {}
STATES = {"PENDING": "queued", "RUNNING": "running", "COMPLETED": "succeeded", "CANCELLED": "stopped"}


def captures(*kinds):
    names = [name for name, answer in ANSWERS.items() if answer["kind"] in kinds]
    return pytest.mark.parametrize("name", names or ["absent"])


@pytest.fixture
def serve(samples, slurm, add_provider, poll):
    def run(name, route, feed, status=200):
        body = (samples / name).read_bytes()
        if "unwrapped" in name:
            body = b'{"nodes": [' + body + b"]}"
        version = re.search(r"v0\.0\.(\d+)", name)
        slurm.version = int(version[1]) if version else 41
        slurm.overrides[route] = (status, body)
        add_provider(slurm.settings())
        poll(feed)
        return Feed.objects.get(name=feed)

    return run


@captures("slurm_jobs")
def test_live_jobs(name, serve, api):
    feed = serve(name, "GET slurm/jobs", "jobs")
    answer, jobs = ANSWERS[name], api.items("jobs")
    assert (feed.error, feed.notices, len(jobs)) == ("", [], answer["job_count"])
    by_id = {int(job["native_id"]): job for job in jobs}
    for wanted in answer["jobs"]:
        job = by_id[wanted["id"]]
        assert (job["native_state"], job["state"]) == (wanted["state"], STATES.get(wanted["state"], "failed"))
        assert (job["tasks"], job["nodes"], job["gpus"]) == (wanted["tasks"], wanted["nodes"], wanted["gpus"])
    queued = [job for job in jobs if job["state"] == "queued"]
    assert Counter(job["native_state"] for job in jobs) == answer["jobs_by_state"]
    assert sum(job["tasks"] for job in queued) == answer["pending_tasks"]
    assert sum(job["tasks"] * job["gpus"] for job in queued) == answer["gpus_pending"]
    assert sum(job["gpus"] for job in jobs if job["state"] == "running") == answer["gpus_allocated"]


@captures("slurmdb_jobs")
def test_accounting(name, serve, api):
    serve(name, "GET slurmdb/jobs", "history")
    found = [
        {"id": int(job["native_id"]), "state": job["native_state"], "nodes": job["nodes"], "gpus": job["gpus"]}
        for job in reversed(api.items("jobs"))
    ]
    assert found == ANSWERS[name]["jobs"]


@captures("slurm_nodes")
def test_nodes(name, serve, api):
    serve(name, "GET slurm/nodes", "nodes")
    answer, nodes = ANSWERS[name], api.items("nodes?limit=1000")
    assert [(node["name"], node["native_state"], node["gpus_total"], node["gpus_allocated"]) for node in nodes] == [
        (node["name"], "+".join([node["state"], *node["flags"]]), node["gpus_total"], node["gpus_allocated"])
        for node in answer["nodes"]
    ]
    for total in ("gpus_total", "gpus_allocated", "gpus_free"):
        assert sum(node[total] for node in nodes) == answer[total]
    assert Counter(gpu["model"] or "untyped" for node in nodes for gpu in node["gpus"]) == answer["gpus_by_type"]


@captures("slurm_error")
def test_errors(name, serve):
    answer = ANSWERS.get(name, {})
    route, feed = ("GET slurmdb/jobs", "history") if "slurmdb" in name else ("GET slurm/jobs", "jobs")
    assert bool(serve(name, route, feed, answer.get("http_status")).failures) == answer["is_error"]


def test_limits_are_read_from_real_partitions_qos_and_associations(samples, slurm, add_provider, poll):
    for route in ("slurm/partitions", "slurmdb/qos", "slurmdb/associations"):
        capture = samples / f"slurm/25.11-v0.0.44-{route.partition('/')[2]}.json"
        slurm.overrides[f"GET {route}"] = (200, capture.read_bytes())
    provider = add_provider(slurm.settings())
    poll("quotas")
    provider.refresh_from_db()
    assert provider.feeds.values_list("error", "notices").get(name="quotas") == ("", [])
    assert not provider.quotas.filter(unlimited=False)  # they limit CPUs, memory and nodes only
    assert provider.facts["limits"]["partitions"] == {"normal": [120, ""], "gpu": [120, ""]}
    assert "normal" in provider.facts["limits"]["qos"]
    assert "root" in provider.facts["limits"]["parents"].values()
