"""Job records as real clusters send them, arrays and heterogeneous jobs among them."""

import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet.models import Feed
from fleet.providers.reports import JobReport, JobState
from fleet.providers.slurm.jobs.addresses import job_address, task_count, task_ranges
from fleet.providers.slurm.jobs.reasons import why_waiting
from fleet.providers.slurm.schemas import gpu_entries, sum_gpus
from jobs.models import Allocation, Job
from tests.support.fake_slurm import NOW, boxed, job, past_job
from tests.support.web import words

seeded = settings(derandomize=True, database=None, deadline=None)
spans = st.lists(st.tuples(st.integers(0, 999), st.integers(0, 12)), min_size=1, max_size=4)


@pytest.fixture
def read_job(slurm, unpolled, poll, api):
    def read(state="RUNNING", **fields):
        slurm.jobs = [job(2, state, **{"gres_detail": [], "tres_req_str": "", **fields})]
        poll("jobs")
        return api.job(2)

    return read


@pytest.mark.parametrize(
    ("tres", "gpus"),
    [
        ("cpu=8,gres/gpu=2,gres/gpu:a100=2", 2),
        ("cpu=8,gres/gpu:a100=1,gres/gpu:v100=2", 3),
        ("cpu=8,gres/gpu=1,gres/gpumem=80G,gres/gpuutil=97,gres/shard=4", 1),
        ("cpu=8,gres/mps=50", None),
    ],
)
def test_typed_and_untyped_counts(read_job, tres, gpus):
    assert read_job(tres_alloc_str=tres, tres_per_node="")["gpus"] == gpus


def test_waiting_array_tasks_are_one_record(read_job, browse):
    found = read_job("PENDING", array_job_id=2, array_task_string="3,5-9%2", tres_per_job="gres/gpu:2")
    assert (found["tasks"], found["gpus"], found["label"]) == (6, 2, "2_[3,5-9]")
    assert "asking for 12 GPUs" in browse("viewer").get("/").text


def test_compressed_node_lists(read_job):
    found = read_job(nodes="login,r1-[08-10,12],g[9-10]")
    assert found["nodes"] == ["login", "r1-08", "r1-09", "r1-10", "r1-12", "g9", "g10"]


def test_a_clock_that_runs_ahead(read_job, browse):
    found = read_job(start_time=boxed(int(time.time()) + 90), tres_alloc_str="gres/gpu=4")
    assert (found["run_seconds"], found["gpu_hours"]) == (0, 0)
    assert 'data-style="since">0 s<' in browse("viewer").get(f"/jobs/{found['id']}/").text


def test_gpu_indices_go_to_their_nodes(read_job):
    read_job(nodes="g[1-2]", gres_detail=["gpu:h100:2(IDX:0,3),gpu:t4:0(IDX:)", "gpu:t4:1(IDX:2),shard:4(0/4)"])
    held = Allocation.objects.filter(attempt__job__native_id="2").values_list("node", "gpu_index", "gpu_model")
    assert sorted(held) == [("g1", 0, "h100"), ("g1", 3, "h100"), ("g2", 2, "t4")]


@pytest.mark.parametrize(
    ("state", "fields", "reason", "code"),
    [
        ("FAILED", {"exit_code": 768}, "Exit code 3", 3),
        ("FAILED", {"exit_code": boxed(768)}, "Exit code 3", 3),
        ("FAILED", {"exit_code": {"status": ["ERROR"], "return_code": boxed(3)}}, "Exit code 3", 3),
        ("FAILED", {"exit_code": 15}, "Killed by signal 15 (SIGTERM)", None),
        ("FAILED", {"exit_code": {"status": "SUCCESS", "return_code": 0}}, "Failed; Slurm gives no exit code", None),
        ("OUT_OF_MEMORY", {}, "Ran out of memory", None),
        ("TIMEOUT", {}, "Reached its time limit", None),
        ("COMPLETED", {"exit_code": 0}, None, 0),
        ("PENDING", {"state_reason": "AssocGrpGRES"}, "Its account is at its quota of GPUs", None),
        ("PENDING", {"state_reason": "AssocGrpGRESMinutes"}, "Its account is at its quota of GPU time", None),
        ("PENDING", {"state_reason": "QOSMaxGRESPerUser"}, "Its owner is at their quota of GPUs", None),
        ("PENDING", {"state_reason": "BrandNew"}, "Slurm says: BrandNew", None),
    ],
)
def test_reasons_in_plain_words(read_job, state, fields, reason, code):
    found = read_job(state, **fields)
    assert (found["reason"], found["exit_code"]) == (reason, code)


def test_an_unlimited_job_has_no_deadline(read_job):
    found = read_job(time_limit={"set": False, "infinite": True, "number": 0}, end_time=boxed(NOW + 365 * 86400))
    assert found["deadline"] is None and "extend" not in found["actions"]


def test_a_waiting_jobs_start_time_is_only_an_estimate(read_job):
    found = read_job("PENDING", start_time=boxed(NOW + 600))
    assert found["started_at"] is None and found["estimated_start"]


@pytest.mark.parametrize(
    "damage",
    [
        {"time_limit": "soon"},
        {"job_state": []},
        {"nodes": "n[1-99999999]"},
        {"gres_detail": ["gpu:2(IDX:0-999999)"]},
        {"array_job_id": 1, "array_task_string": "0-9999999"},
        {"job_id": None},
    ],
)
def test_an_unreadable_record_is_skipped_and_ends_nothing(damage, slurm, provider, poll, api):
    slurm.jobs = [job(1) | damage, job(2)]
    poll("jobs")
    feed = Feed.objects.get(name="jobs")
    assert feed.error == "" and feed.notices[0].startswith("Skipped")
    assert [item["state"] for item in api.items("jobs")] == ["running", "running"]


@pytest.mark.both_databases
def test_hostile_text_is_stored_and_shown_safely(slurm, provider, poll, api, browse):
    body = json.dumps({"jobs": [job(1, name="<script>\0\u202eBAD" + "x" * 10**6, priority=float("nan"))]})
    slurm.overrides["GET slurm/jobs"] = (200, body.encode().replace(b"BAD", b"\xff"))
    poll("jobs")
    name = api.job(1)["name"]
    assert name.startswith("<script> \ufffdxx") and len(name) <= 255
    assert "&lt;script&gt;" in browse("viewer").get("/jobs/").text


@seeded
@given(spans, st.integers(1, 3))
def test_an_array_row_is_addressed_by_exactly_its_tasks(ranges, step):
    text = ",".join(f"{first}-{first + more}:{step}" for first, more in ranges)
    row = JobReport(native_id="7", state=JobState.QUEUED, ref={"array": 7, "waiting": text})
    named = job_address(row).removeprefix("7_[").removesuffix("]")
    wanted = [task for first, more in ranges for task in range(first, first + more + 1, step)]
    assert ":" not in named
    assert [task for span in task_ranges(named) for task in span] == wanted


@pytest.mark.parametrize(("text", "count"), [("0x2C", 3), ("1,3,5,7,1...%4", None), ("0-20:5", 5)])
def test_task_counts(text, count):
    assert task_count(text) == count


@seeded
@given(st.text("gpu:=/(),-0123456789IDXKs ", max_size=40))
def test_any_gres_text_gives_a_count_or_a_value_error(text):
    try:
        assert sum_gpus(gpu_entries(text)).total >= 0
    except ValueError as error:
        assert "impossible" in str(error)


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
def test_what_an_action_does_to_the_other_parts(state, verb, part, field, said, slurm, unpolled, poll, api):
    slurm.jobs = parts(state)
    poll("jobs")
    [preview] = api.items(f"jobs/preview?verb={verb}&job={part}")
    assert said in preview[field] and bool(preview["blocked"]) == (field == "blocked")


@pytest.mark.both_databases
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
