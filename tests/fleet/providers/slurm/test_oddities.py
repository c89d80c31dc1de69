"""Things that real clusters send, and that have tripped other tools."""

import json
import time

import pytest

from fleet.models import Feed
from jobs.models import Allocation
from tests.support.fake_slurm import NOW, boxed, job, node, partition


@pytest.fixture
def read_job(slurm, provider, poll, api):
    def read(state="RUNNING", **fields):
        slurm.jobs = [job(2, state, **{"gres_detail": [], "tres_req_str": "", **fields})]
        poll("jobs")
        return api.job(2)

    return read


@pytest.fixture
def read_node(slurm, provider, poll, api):
    def read(state="MIXED", **fields):
        slurm.nodes = [node("n1", state, **fields)]
        poll("nodes")
        return api.node("n1")

    return read


def counts(found):
    return found["gpus_total"], found["gpus_allocated"], found["gpus_free"]


def test_1_several_gpu_types_with_suffixes(read_node):
    found = read_node(gres="gpu:a100:4(S:0-1),gpu:v100:2(S:1)", used="gpu:a100:3(IDX:0,2-3),gpu:v100:0(IDX:N/A)")
    assert counts(found) == (6, 3, 3)
    assert [gpu["index"] for gpu in found["gpus"] if gpu["state"] == "allocated"] == [0, 2, 3]


@pytest.mark.parametrize(
    ("tres", "gpus"),
    [
        ("cpu=8,gres/gpu=2,gres/gpu:a100=2", 2),
        ("cpu=8,gres/gpu:a100=1,gres/gpu:v100=2", 3),
        ("cpu=8,gres/gpu=1,gres/gpumem=80G,gres/gpuutil=97,gres/shard=4", 1),
        ("cpu=8,gres/mps=50", 0),
    ],
)
def test_2_typed_and_untyped_counts(read_job, tres, gpus):
    assert read_job(tres_alloc_str=tres, tres_per_node="")["gpus"] == gpus


def test_3_waiting_array_tasks_are_one_record(read_job, browse):
    found = read_job("PENDING", array_job_id=2, array_task_string="3,5-9%2", tres_per_job="gres/gpu:2")
    assert (found["tasks"], found["gpus"], found["label"]) == (6, 2, "2_[3,5-9]")
    assert "asking for 12 GPUs" in browse("viewer").get("/").text


def test_4_compressed_node_lists(read_job):
    found = read_job(nodes="login,r1-[08-10,12],g[9-10]")
    assert found["nodes"] == ["login", "r1-08", "r1-09", "r1-10", "r1-12", "g9", "g10"]


@pytest.mark.parametrize("status", [511, 200])
def test_5_a_refused_token_is_not_an_empty_queue(status, slurm, provider, poll, api, browse):
    slurm.jobs = [job(number) for number in range(1, 6)]
    poll("jobs")
    refusal = {"jobs": [], "errors": [{"error_number": 1007, "error": "Protocol authentication error"}]}
    slurm.overrides["GET slurm/jobs"] = (status, refusal)
    poll("jobs")
    [seen] = api.items("providers")
    assert seen["stale"] and "authentication" in seen["error"]
    assert [(item["state"], item["stale"]) for item in api.items("jobs")] == [("running", True)] * 5
    assert "hpc is stale" in browse("viewer").get("/jobs/").text


def test_13_a_clock_that_runs_ahead(read_job, browse):
    found = read_job(start_time=boxed(int(time.time()) + 90), tres_alloc_str="gres/gpu=4")
    assert (found["run_seconds"], found["gpu_hours"]) == (0, 0)
    assert 'data-style="since">0 s<' in browse("viewer").get(f"/jobs/{found['id']}/").text


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"gres": "gpu:a100:4,shard:a100:32,gpu_mem:no_consume:40G,mps:400"}, (4, 0, 4)),
        ({"gres": "gpu:4", "used": "gpu:(null):2(IDX:1,3)"}, (4, 2, 2)),
        ({"gres": "gpu:a100:4", "used": "gpu:3"}, (4, 3, 1)),
        ({"gres": "gpu:a100:2(S:0),gpu:a100:2(S:1)", "used": "gpu:a100:1(IDX:3)"}, (4, 1, 3)),
        ({"gres": "gpu:1g.10gb:7", "used": "gpu:1g.10gb:2(IDX:0-1)"}, (7, 2, 5)),
        ({"used": "gpu:a100:1(IDX:0),shard:a100:3(0/8,2/8,1/8,0/8)"}, (4, 1, 1)),
        ({"used": ""}, (4, None, None)),
        ({"alloc_memory": 511_994}, (4, 0, 0)),
        ({"alloc_cpus": 64}, (4, 0, 0)),
        ({"alloc_cpus": 62, "effective_cpus": 62}, (4, 0, 0)),
        ({"alloc_memory": 500_000, "specialized_memory": 12_000}, (4, 0, 0)),
    ],
)
def test_counting_a_nodes_gpus(read_node, fields, expected):
    assert counts(read_node(**fields)) == expected


@pytest.mark.parametrize(
    ("native", "state"),
    [
        ("MIXED+DRAIN", "draining"),
        ("IDLE+DRAIN", "drained"),
        ("DOWN", "down"),
        ("IDLE+NOT_RESPONDING", "down"),
        ("IDLE+RESERVED", "reserved"),
        ("IDLE+MAINTENANCE+RESERVED", "maintenance"),
        ("IDLE+REBOOT_REQUESTED", "maintenance"),
        ("ALLOCATED", "allocated"),
        ("SOMETHING_NEW", "unknown"),
    ],
)
def test_no_gpu_is_free_on_a_node_that_takes_no_job(read_node, native, state):
    found = read_node(native)
    assert (found["state"], found["gpus_free"]) == (state, 0)


@pytest.mark.parametrize(("starts", "free"), [(-60, 0), (3600, 4)])
def test_a_reservation_takes_gpus_only_while_it_lasts(slurm, read_node, browse, starts, free):
    times = {"start_time": boxed(NOW + starts), "end_time": boxed(NOW + 7200)}
    slurm.reservations = [{"name": "firmware", "node_list": "n[1-2]", "flags": ["MAINT"], **times}]
    assert read_node("IDLE")["gpus_free"] == free
    assert "Maintenance: firmware" in browse("viewer").get("/").text


def test_gpus_of_a_closed_partition_are_not_free(slurm, read_node):
    slurm.partitions = [partition("gpu", state="DOWN"), partition("other")]
    assert read_node("IDLE")["gpus_free"] == 0
    assert read_node("IDLE", partitions=["gpu", "other"])["gpus_free"] == 4


def test_indices_in_use_decide_which_slot_is_which_model(read_node):
    found = read_node(gres="gpu:t4:2,gpu:h100:2", used="gpu:t4:0(IDX:N/A),gpu:h100:2(IDX:0-1)")
    assert [(gpu["model"], gpu["state"]) for gpu in found["gpus"]] == [("h100", "allocated")] * 2 + [("t4", "free")] * 2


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


def test_a_waiting_jobs_start_time_is_only_an_estimate(read_job, browse):
    found = read_job("PENDING", start_time=boxed(NOW + 600))
    assert found["started_at"] is None and found["estimated_start"]
    assert "only an estimate" in browse("viewer").get(f"/jobs/{found['id']}/").text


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


def test_hostile_text_is_stored_and_shown_safely(slurm, provider, poll, api, browse):
    body = json.dumps({"jobs": [job(1, name="<script>\0\u202eBAD" + "x" * 10**6, priority=float("nan"))]})
    slurm.overrides["GET slurm/jobs"] = (200, body.encode().replace(b"BAD", b"\xff"))
    poll("jobs")
    name = api.job(1)["name"]
    assert name.startswith("<script> \ufffdxx") and len(name) <= 255
    assert "&lt;script&gt;" in browse("viewer").get("/jobs/").text
