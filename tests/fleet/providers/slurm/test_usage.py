"""What reports tell the ledger. The records follow those of real Slurm 22.05, 24.11 and 26.05."""

from datetime import UTC, datetime

import pytest

from fleet.providers.reports import Holding
from fleet.providers.slurm.adapter import SlurmAdapter
from fleet.providers.utils.deadline import Deadline
from tests.support.fake_slurm import NOW, boxed, job, node, past_job

SUBMITTED, START = NOW - 700, NOW - 600
SHARDED = {"gres": "gpu:a100:2,shard:a100:8", "used": "gpu:a100:0(IDX:N/A),shard:a100:0(0/4,0/4)"}
UNEVEN = SHARDED | {"used": "shard:a100:0(0/2,0/6)"}
OF_2205 = SHARDED | {"used": "shard:a100:1(IDX:0)"}


def at(epoch):
    return epoch and datetime.fromtimestamp(epoch, UTC)


def tres(**counts):
    named = [(name.replace("__", ":"), count) for name, count in counts.items()]
    return {"allocated": [{"type": "gres", "name": name, "count": count} for name, count in named]}


@pytest.fixture
def read(slurm):
    def run(record, *nodes):
        slurm.nodes = [node(f"gpu0{number}", **fields) for number, fields in enumerate(nodes or [{}], 1)]
        adapter = SlurmAdapter(slurm.settings(history_days=1), {}, Deadline(30))
        if "time" in record:
            slurm.history = [record]
            return adapter.fetch("history").jobs[0]
        slurm.jobs = [record]
        adapter.fetch("nodes")
        return adapter.fetch("jobs").jobs[0]

    return run


@pytest.mark.parametrize(
    ("state", "switched", "ran", "resized", "changed", "suspended"),
    [
        pytest.param("RUNNING", 0, 0, 0, None, 0, id="never"),
        pytest.param("SUSPENDED", START + 8, 8, 0, START + 8, 0, id="suspended"),
        pytest.param("RUNNING", START + 12, 8, 0, START + 12, 4, id="resumed"),
        pytest.param("SUSPENDED", START + 14, 10, 0, START + 14, 4, id="again"),
        pytest.param("RUNNING", START + 12, 8, START + 14, START + 14, 4, id="resumed, then resized"),
        pytest.param("SUSPENDED", START + 8, 8, START + 11, START + 11, 3, id="resized while suspended"),
        pytest.param("RUNNING", 0, 0, START - 50, None, 0, id="resized before a requeue"),
        pytest.param("CANCELLED", START + 17, 10, 0, START + 17, 7, id="ended"),
        pytest.param("PENDING+COMPLETING", 0, 0, 0, None, None, id="being requeued"),
        pytest.param("RUNNING+STOPPED", START + 12, 8, 0, None, None, id="SIGSTOP"),
    ],
)
def test_suspensions_and_resizes_are_dated(read, state, switched, ran, resized, changed, suspended):
    report = read(job(1, state, suspend_time=boxed(switched), pre_sus_time=boxed(ran), resize_time=boxed(resized)))
    assert (report.changed_at, report.suspended_seconds, report.accounted) == (at(changed), suspended, False)


@pytest.mark.parametrize(("stored", "suspended"), [(0, 0), (7, 7), pytest.param(START + 8, 540, id="a date")])
def test_accounting_gives_the_time_suspended(read, stored, suspended):
    report = read(past_job(1, suspended=stored))
    assert (report.accounted, report.suspended_seconds, report.qos) == (True, suspended, "normal")


@pytest.mark.parametrize(
    ("state", "reason", "eligible", "blocked"),
    [
        ("PENDING", "Priority", NOW - 50, False),
        ("PENDING", "JobHeldUser", 0, True),
        ("PENDING", "Dependency", 0, True),
        ("PENDING", "BeginTime", NOW + 600, True),
        ("PENDING", "JobHeldAdmin", NOW - 50, True),
        ("RUNNING", "None", START - 60, False),
    ],
)
def test_a_wait_counts_from_eligibility(read, state, reason, eligible, blocked):
    report = read(job(1, state, state_reason=reason, eligible_time=boxed(eligible)))
    assert (report.blocked, report.eligible_at, report.qos) == (blocked, None if blocked else at(eligible), "normal")


@pytest.mark.parametrize(("eligible", "blocked"), [(0, True), (NOW + 600, True), (2**32 - 1, True), (START, False)])
def test_a_job_cancelled_in_the_queue(read, eligible, blocked):
    report = read(past_job(1, "CANCELLED", start=2**32 - 2, eligible=eligible, nodes="None assigned"))
    assert (report.blocked, report.eligible_at, report.accounted) == (blocked, None if blocked else at(START), False)


def test_an_eligible_time_from_before_the_requeue_is_dropped(read):
    report = read(past_job(1, eligible=SUBMITTED - 6))
    assert (report.blocked, report.eligible_at) == (False, None)


@pytest.mark.parametrize(
    ("detail", "its_node", "gpus", "cards"),
    [
        ("shard:3(3/4,0/4)", SHARDED, 1, 0.75),
        ("shard:3(0/2,3/6)", UNEVEN, 1, 0.5),
        ("shard:6(4/4,2/4)", SHARDED, 2, 1.5),
        ("mps:30(30/100,0/100)", {}, 1, 0.3),
        ("shard:3(IDX:0)", OF_2205, 1, 0.75),
        ("shard:3(IDX:0)", OF_2205 | {"gres": "gpu:a100:2,shard:a100:7"}, None, None),
        ("shard:3(IDX:0)", {}, None, None),
    ],
)
def test_a_running_share(read, detail, its_node, gpus, cards):
    report = read(job(1, gres_detail=[detail], tres_req_str="cpu=1"), its_node)
    assert (report.gpus, report.cards) == (gpus, cards)
    assert [(held.gpus, held.cards) for held in report.holdings] == [(gpus, cards)]


@pytest.mark.parametrize(
    ("names", "nodes", "gpus", "cards"),
    [
        ("gpu01", [SHARDED], 1, 0.5),
        ("gpu[01-02]", [SHARDED, SHARDED], 2, 0.5),
        ("gpu01", [UNEVEN], None, None),
        ("gpu[01-02]", [SHARDED, {}], None, None),
        ("gone", [SHARDED], None, None),
    ],
)
def test_a_share_in_accounting(read, names, nodes, gpus, cards):
    report = read(past_job(1, nodes=names, tres=tres(shard=2)), *nodes)
    assert (report.gpus, report.cards) == (gpus, cards)


@pytest.mark.parametrize(
    ("gres", "size"),
    [("gpu:1g.10gb:7", (1, "1g.10gb")), ("gpu:a100:1,gpu:1g.10gb:7", (None, "")), ("gpu:a100:4", (1, ""))],
)
def test_an_untyped_record_is_no_whole_card_on_a_node_with_slices(read, gres, size):
    report = read(past_job(1, tres=tres(gpu=1)), {"gres": gres})
    assert (report.gpus, report.gpu_model) == size


def test_accounting_keeps_models_apart(read):
    mixed = tres(gpu=3, gpu__a100=2, gpu__t4=1)
    assert read(past_job(1, tres=mixed)).holdings == (
        Holding("gpu01", 2, None, "a100"),
        Holding("gpu01", 1, None, "t4"),
    )
    report = read(past_job(1, tres=mixed, nodes="gpu[01-02]"))
    assert [(stint.holding.model, stint.holding.gpus) for stint in report.stints] == [("a100", 2), ("t4", 1)]
    assert {(stint.start, stint.end) for stint in report.stints} == {(report.started_at, report.ended_at)}
