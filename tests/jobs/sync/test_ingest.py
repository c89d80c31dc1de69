from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from django.utils import timezone

from dashboard.tasks import prune
from fleet.models import Feed
from jobs.models import Allocation, Job
from jobs.sync.merge import MISDATED
from tests.support.fake_slurm import NOW, boxed, job, past_job


def at(offset):
    return datetime.fromtimestamp(NOW + offset, UTC)


def attempts(native_id=1):
    found = Job.objects.get(native_id=native_id).attempts.order_by("queued_at")
    return list(found.values_list("started_at", "ended_at", "outcome"))


@pytest.fixture(autouse=True)
def accounting_at_now(monkeypatch):
    """The stand-in's records are dated from its import, and history reads back only 15 minutes."""
    monkeypatch.setattr("fleet.providers.slurm.jobs.history.time", SimpleNamespace(time=lambda: NOW))


@pytest.fixture
def listed(provider, slurm, poll):
    def show(*jobs):
        slurm.jobs = list(jobs)
        poll("jobs")

    return show


@pytest.mark.both_databases
def test_a_vanished_job_gets_its_true_outcome(listed, slurm, api):
    slurm.history = [past_job(1, "FAILED", code=3)]
    listed()
    assert (api.job(1)["state"], api.job(1)["reason"]) == ("failed", "Exit code 3")
    assert sorted(Allocation.objects.values_list("gpu_index", "ended_at")) == [(0, at(-60)), (1, at(-60))]


def test_with_no_record_it_is_lost_until_history_knows_better(listed, slurm, poll, api):
    listed()
    assert api.job(1)["state"] == "lost"
    slurm.history = [past_job(1)]
    poll("history")
    assert attempts() == [(at(-600), at(-60), "succeeded")]
    assert set(Allocation.objects.values_list("ended_at", flat=True)) == {at(-60)}


def test_a_lost_job_that_reappears_runs_on(listed, api):
    listed()
    listed(job(1))
    assert (api.job(1)["state"], api.job(1)["ended_at"]) == ("running", None)
    assert list(Allocation.objects.values_list("started_at", "ended_at")) == [(at(-600), None)] * 2


def test_it_is_not_ended_while_asking_for_its_outcome_fails(listed, slurm, api):
    slurm.overrides["GET slurmdb/.*"] = (500, {"errors": [{"error_number": 7000, "error": "No database"}]})
    listed()
    assert (api.job(1)["state"], api.job(1)["stale"], api.job(1)["actions"]) == ("running", True, [])
    assert "No database" in Feed.objects.get(name="jobs").notices[0]
    Job.objects.update(missing_since=timezone.now() - timedelta(hours=2))
    listed()
    assert api.job(1)["state"] == "lost"


@pytest.mark.both_databases
def test_history_alone_never_ends_a_listed_job(listed, slurm, poll, api):
    slurm.history = [past_job(1, "TIMEOUT")]
    poll("history")
    assert api.job(1)["state"] == "running"
    slurm.requests.clear()
    listed()
    assert api.job(1)["reason"] == "Reached its time limit"
    assert [route for route, _ in slurm.requests] == ["GET slurm/jobs"]


def test_history_does_not_erase_what_the_controller_knew(listed, slurm, poll, api):
    listed(job(1, "FAILED", exit_code=768, tres_req_str="gres/gpu=1"))
    listed()
    slurm.history = [past_job(1, "FAILED", tres={})]
    poll("history")
    found = api.job(1)
    assert (found["exit_code"], found["gpus"], found["gpu_model"], found["nodes"]) == (3, 2, "a100", ["gpu01"])


@pytest.mark.both_databases
def test_a_requeue_as_the_controller_shows_it(listed, slurm, poll):
    listed(job(1, "PENDING+COMPLETING", restart_cnt=1, start_time=boxed(NOW - 100)))
    listed(job(1, "PENDING", restart_cnt=1, submit_time=boxed(NOW - 100)))
    listed(job(1, node="gpu02", restart_cnt=1, submit_time=boxed(NOW - 100), start_time=boxed(NOW - 50)))
    expected = [(at(-600), at(-100), "stopped"), (at(-50), None, "")]
    assert attempts() == expected
    assert set(Allocation.objects.values_list("node", "ended_at")) == {("gpu01", at(-100)), ("gpu02", None)}
    slurm.history = [past_job(1, "REQUEUED", end=NOW - 100)]
    poll("history")
    assert attempts() == expected and Job.objects.get().submitted_at == at(-700)


@pytest.mark.parametrize("history_first", [True, False])
def test_attempts_from_before_we_looked_are_filled_in(history_first, slurm, add_provider, poll, api):
    slurm.jobs = [job(1, restart_cnt=2)]
    slurm.history = [
        past_job(1, "NODE_FAIL", submitted=NOW - 5000, start=NOW - 4900, end=NOW - 3000),
        past_job(1, "REQUEUED", submitted=NOW - 3000, start=NOW - 2900, end=NOW - 700),
    ]
    add_provider(slurm.settings())
    for name in ["history", "jobs", "history"][not history_first :]:
        poll(name)
    assert [outcome for _, _, outcome in attempts()] == ["failed", "stopped", ""]
    assert api.job(1)["state"] == "running"


def test_a_reused_id_is_another_job(listed, api):
    listed(job(1, submit_time=boxed(NOW - 5), user_name="bob"))
    assert [(item["owner"], item["state"]) for item in api.items("jobs")] == [("bob", "running"), ("alice", "lost")]


def test_history_is_imported_in_windows_and_only_once(slurm, add_provider, poll):
    ends = [NOW - day * 86_400 - 60 for day in range(40)]
    slurm.history = [past_job(100 + n, submitted=end - 99, start=end - 90, end=end) for n, end in enumerate(ends)]
    add_provider(slurm.settings(history_days=35))
    poll("history")
    poll("history")
    assert Job.objects.count() == 36
    assert 2 < sum(route == "GET slurmdb/jobs" for route, _ in slurm.requests) < 10


def test_the_timeline_shows_when_a_held_job_became_eligible(listed, api, browse):
    times = {"submit_time": boxed(NOW - 9000), "start_time": boxed(NOW - 60)}
    listed(job(1, **times, eligible_time=boxed(NOW - 120)), job(2, **times, eligible_time=boxed(NOW - 9000)))
    viewer = browse("viewer")
    held, plain = (viewer.get(f"/jobs/{api.job(number)['id']}/").context["timeline"] for number in (1, 2))
    assert (held[1].at, held[1].text[:8], len(held), len(plain)) == (at(-120), "Eligible", 3, 2)


def test_the_timeline_shows_each_change(listed, api, browse):
    listed(job(1, "SUSPENDED"))
    listed(job(1, limit=180))
    listed(job(1, "OUT_OF_MEMORY", limit=180, end_time=boxed(NOW + 9000)))
    timeline = browse("viewer").get(f"/jobs/{api.job(1)['id']}/").context["timeline"]
    assert sorted(moment.state or moment.text for moment in timeline[2:-1]) == [
        MISDATED,
        "Time limit changed from 2 h to 3 h",
        "running",
        "suspended",
    ]
    assert [moment.text for moment in (*timeline[:2], timeline[-1])] == [
        "Submitted",
        "Started on gpu01",
        "Ran out of memory",
    ]


@pytest.mark.both_databases
def test_pruning_removes_only_what_is_past_its_retention(listed, settings):
    listed(job(1), job(2, "COMPLETED"), job(3, "COMPLETED"))
    listed(job(1))
    Job.objects.filter(native_id="2").update(ended_at=timezone.now() - timedelta(days=settings.RETENTION_DAYS + 1))
    prune()
    assert sorted(Job.objects.values_list("native_id", flat=True)) == ["1", "3"]


def test_a_rerun_of_an_ended_job_does_not_move_its_end(listed, slurm, poll):
    listed(job(1, "FAILED", end_time=boxed(NOW - 500)))
    listed(job(1, "PENDING", restart_cnt=1, submit_time=boxed(NOW - 300)))
    slurm.history = [past_job(1, "REQUEUED", end=NOW - 300)]
    poll("history")
    assert attempts()[0] == (at(-600), at(-500), "failed")


def test_history_under_a_reused_id_of_another_array_is_another_job(listed, slurm, poll):
    listed(job(1, "CANCELLED", end_time=boxed(NOW - 500)))
    listed()
    slurm.history = [past_job(1, submitted=NOW - 200, start=NOW - 190, array={"job_id": 9, "task_id": 0})]
    poll("history")
    assert sorted(Job.objects.values_list("label", "state")) == [("1", "stopped"), ("9_0", "succeeded")]
