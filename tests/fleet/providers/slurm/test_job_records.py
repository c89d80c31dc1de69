"""Heterogeneous jobs, jobs in several partitions, and the reasons for waiting."""

import time

import pytest

from fleet.providers.slurm.reasons import why_waiting
from jobs.models import Job
from tests.support.fake_slurm import boxed, job, past_job
from tests.support.web import words


def parts(state="RUNNING"):
    return [job(500 + part, state, het_job_id=boxed(500), het_job_offset=boxed(part)) for part in (0, 1)]


def labels(api, query):
    return sorted(item["label"] for item in api.items(f"jobs?{query}"))


def test_parts_go_by_their_leader_and_offset(slurm, provider, poll, api, browse):
    slurm.jobs, slurm.history = (
        parts(),
        [past_job(401, end=int(time.time()), het={"job_id": 400, "job_offset": boxed(1)})],
    )
    poll()
    assert labels(api, "q=500") == ["500+0", "500+1"]
    assert labels(api, "q=500%2B1") == labels(api, "q=501") == ["500+1"]
    assert labels(api, "q=400%2B1") == ["400+1"]
    assert "500+1" in words(browse("operator").get("/jobs/", {"q": "500+1"}))
    assert [item["native_id"] for item in api.items("jobs/preview?verb=stop&job=500%2B1")] == ["501"]


@pytest.mark.parametrize(
    ("state", "verb", "part", "field", "said"),
    [
        ("RUNNING", "stop", 500, "consequence", "Every other part of this heterogeneous job is stopped with it"),
        ("RUNNING", "stop", 501, "consequence", "carry on without it"),
        ("PENDING", "stop", 501, "blocked", "To stop the whole job, stop 500+0"),
        ("RUNNING", "extend", 501, "consequence", "Every part ends when 500+0"),
        ("RUNNING", "rerun", 500, "consequence", "So does every other part"),
        ("RUNNING", "rerun", 501, "blocked", "Rerun 500+0"),
        ("FAILED", "rerun", 501, "blocked", "Rerun 500+0"),
    ],
)
def test_what_an_action_does_to_the_other_parts(state, verb, part, field, said, slurm, provider, poll, api):
    slurm.jobs = parts(state)
    poll("jobs")
    [preview] = api.items(f"jobs/preview?verb={verb}&job={part}")
    assert said in preview[field] and bool(preview["blocked"]) == (field == "blocked")


def test_a_job_is_found_under_each_partition_that_it_waits_in(slurm, provider, poll, api, browse):
    named = {80: "short,long", 81: "short-low", 82: "short", 83: "long,short-low", 84: "short,with a T4"}
    slurm.jobs = [job(number, "PENDING", partition=names) for number, names in named.items()]
    poll("jobs")
    Job.objects.filter(native_id="84").update(kind="server")
    assert labels(api, "partition=short") == ["80", "82"]
    assert labels(api, "partition=long") == ["80", "83"]
    assert labels(api, "partition=short,long") == ["80"]
    assert labels(api, "partition=short,with a T4") == ["84"]
    assert labels(api, "partition=sho") == []
    assert "train-80" in words(browse("operator").get("/jobs/?partition=long"))


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("MaxMemPerLimit", "It asks for more memory for each CPU or node than its partition allows"),
        ("MaxPoweredUpNodes", "The cluster has as many nodes powered up as it allows"),
        ("QOSUsageThreshold", "Its account's fair-share is too low for its QOS"),
        ("MaxGRESPerAccount", "Its account is at its quota of GPUs"),
        ("MaxGRESRunMinsPerUser", "Its owner is at their quota of GPU time"),
        ("AssocMaxJobsLimit", "Its owner is at their quota of jobs"),
        ("AssocGrpNodeMinutes", "Its account is at its quota of node time"),
        ("QOSMaxLicensePerJob", "It asks for more licences than its QOS allows one job"),
        ("AssocMaxBillingPerNode", "It asks for more billing units than its account allows one job on one node"),
        ("QOSMaxWallDurationPerJobLimit", "It asks for more run time than its QOS allows one job"),
        ("QOSMinMemory", "It asks for less memory than its QOS requires"),
        ("MaxSomethingNew", "Slurm says: MaxSomethingNew"),
        ("QOSSomethingNew", "Slurm says: QOSSomethingNew"),
    ],
)
def test_a_reason_names_whose_limit_it_is(code, said):
    assert why_waiting(code, "") == said
