"""What a queued job asks for, and what holds it."""

import msgspec
import pytest

from fleet.providers.reports import Dependency
from fleet.providers.slurm import schemas
from fleet.providers.slurm.jobs.reports import live_report
from tests.support.fake_slurm import NOW, boxed, job

DOWN = "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions"


def report(reason="None", state="PENDING", **fields):
    return live_report(msgspec.convert(job(1, state, state_reason=reason, **fields), schemas.Job))


@pytest.mark.parametrize(
    ("cause", "reasons"),
    [
        ("unknown", "None SchedDefer"),
        ("held", "JobHeldUser JobHeldAdmin JobHoldMaxRequeue ReservationDeleted"),
        ("dependency", "Dependency"),
        ("begin_time", "BeginTime"),
        ("array_limit", "JobArrayTaskLimit"),
        ("quota", "AssocGrpGRES QOSGrpGRESMinutes QOSMaxGRESPerUser MaxGRESRunMinsPerAccount AssocMaxJobsLimit"),
        ("quota", "QOSJobLimit AssociationTimeLimit QOSMaxJobsPerUserLimit AssocGrpWallLimit QOSUsageThreshold"),
        ("nodes", "Reservation ReqNodeNotAvail ReqNodeNotAvail,_Reserved_for_maintenance"),
        ("priority", "Priority"),
        ("resources", "Resources"),
        ("request", "PartitionTimeLimit PartitionConfig BadConstraints InvalidAccount QOSNotAllowed MaxMemPerLimit"),
        ("request", "QOSMaxWallDurationPerJobLimit AssocMaxGRESPerJob QOSMaxGRESPerNode QOSMinGRES"),
        ("other", "Licenses PartitionDown PartitionNodeLimit BurstBufferStageIn SomethingNew"),
    ],
)
def test_causes(cause, reasons):
    for reason in reasons.split():
        wait = report(reason).waiting
        assert (reason, wait.cause, wait.never) == (reason, cause, cause == "request")


def test_only_a_job_that_names_a_reservation_waits_for_its_own():
    assert report("Reservation", resv_name="paper").waiting.cause == "reservation"


def test_the_description_overrides_the_reason():
    found = report("Resources", state_description=DOWN)
    assert found.waiting.cause == "nodes" and "down" in found.reason


@pytest.mark.parametrize(
    ("reason", "fields"),
    [
        ("PartitionTimeLimit", {"partition": "short,long"}),
        ("QOSMaxGRESPerJob", {"qos": "normal,large"}),
        ("PartitionTimeLimit", {"time_minimum": boxed(10)}),
        ("AssocMaxGRESMinutesPerJob", {"time_minimum": boxed(10)}),
        ("QOSMaxCpuPerJobLimit", {"shared": ["none"]}),
    ],
)
def test_a_limit_that_the_job_may_yet_get_round_is_not_final(reason, fields):
    assert report(reason).waiting.never and not report(reason, **fields).waiting.never


@pytest.mark.parametrize(
    ("reason", "description", "held_by", "cause"),
    [
        ("JobHeldUser", "", "owner", "held"),
        ("JobHeldUser", "launch failed requeued held", "operator", "held"),
        ("JobHeldAdmin", "", "operator", "held"),
        ("Priority", "", "operator", "held"),
        ("BadConstraints", "", "operator", "request"),
    ],
)
def test_a_priority_of_zero_is_a_hold(reason, description, held_by, cause):
    found = report(reason, state_description=description, priority=boxed(0))
    assert (found.waiting.held_by, found.waiting.cause, found.blocked) == (held_by, cause, True)
    assert found.reason.startswith("Held") == (cause == "held")
    assert ("owner" in found.reason) == (held_by == "owner")


def test_a_suspended_job_is_not_held():
    assert report(state="SUSPENDED", priority=boxed(0)).waiting is None


@pytest.mark.parametrize(
    ("text", "jobs", "never"),
    [
        ("afterok:1(unfulfilled),afterany:2_*(unfulfilled)", [("1", "succeeds"), ("2", "ends")], False),
        ("after:7_3+5(unfulfilled),afternotok:8(failed)", [("7_3", "starts"), ("8", "fails", True)], True),
        ("afterok:1(failed)?aftercorr:2_*(unfulfilled)", [("1", "succeeds", True), ("2", "succeeds")], False),
        ("afterok:1(failed)?afterok:2(failed)", [("1", "succeeds", True), ("2", "succeeds", True)], True),
        ("afterok:1(failed)?singleton(unfulfilled)", [("1", "succeeds", True)], False),
        ("singleton(unfulfilled)", [], False),
        ("afterok:1:2", [("1", "succeeds"), ("2", "succeeds")], False),
    ],
)
def test_dependencies_count_before_the_scheduler_names_them(text, jobs, never):
    wait = report(dependency=text).waiting
    assert (wait.cause, wait.never, wait.any_dependency) == ("dependency", never, "?" in text)
    assert wait.dependencies == tuple(Dependency(*item) for item in jobs)


def test_the_request():
    fields = {"node_count": boxed(2), "max_nodes": boxed(0), "tres_per_node": "gres/gpu:a100:2", "resv_name": "ours"}
    wait = report(gpus=4, eligible_time=boxed(NOW + 60), tres_per_task="cpu=4", **fields).waiting
    assert (wait.min_nodes, wait.max_nodes, wait.gpus_per_node, wait.cpus, wait.mem_mib) == (2, None, 2, 8, 65_536)
    assert (wait.reservation, wait.not_before.timestamp(), wait.constrained) == ("ours", NOW + 60, False)
    wait = report(gpus=4, cpus_per_tres="gres:gpu:6", memory_per_tres="gres:gpu:1000").waiting
    assert (wait.cpus, wait.mem_mib, wait.gpus_per_node, wait.not_before) == (24, 4000, None, None)


@pytest.mark.parametrize(
    "fields",
    [
        {"features": "ib&(fast|new)"},
        {"licenses": "matlab:1"},
        {"shared": "user"},
        {"tres_per_node": "gres/gpu:1,gres/nvme:1"},
        {"tres_per_node": "gres/gpu:a100:1,gres/gpu:t4:1"},
        {"excluded_nodes": "gpu[1-999999]"},
        {"required_nodes": "gpu[2-"},
    ],
)
def test_what_cannot_be_stated_is_a_constraint(fields):
    assert report(**fields).waiting.constrained


def test_a_range_of_nodes_and_of_time_needs_only_the_least():
    ranges = {"node_count": boxed(3), "max_nodes": boxed(3), "time_minimum": boxed(90)}
    wait = report(tres_req_str="cpu=1,mem=1G,node=1,gres/gpu=4", **ranges).waiting
    assert (wait.min_nodes, wait.max_nodes, wait.min_minutes) == (1, 3, 90)
