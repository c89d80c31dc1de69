"""A list that lacks jobs which have not ended."""

from contextlib import closing
from datetime import timedelta

import pytest
from django.utils import timezone

from fleet.models import Feed
from jobs.models import Job
from tests.standins.kubernetes import Kubernetes
from tests.support.fake_slurm import job, past_job


def states():
    return set(Job.objects.values_list("state", "missing_since"))


def jobs_feed():
    return Feed.objects.get(name="jobs")


@pytest.fixture
def fifty(slurm, provider, poll):
    slurm.jobs = [job(number) for number in range(1, 51)]
    slurm.history = [past_job(number, "RUNNING", end=0) for number in range(1, 51)]
    poll("jobs")
    return slurm


def test_an_empty_list_is_stale_while_accounting_has_the_jobs_running(fifty, poll, api):
    listed, fifty.jobs = fifty.jobs, []
    poll("jobs")
    assert states() == {("running", None)}
    assert "has not ended" in jobs_feed().error and api.items("providers")[0]["stale"]
    fifty.jobs = listed
    poll("jobs")
    assert (states(), jobs_feed().error) == ({("running", None)}, "")


def test_an_empty_list_is_stale_while_the_controller_has_a_job(fifty, poll, api):
    fifty.accounting = False
    fifty.overrides["GET slurm/jobs"] = (200, {"jobs": [], "errors": []})
    poll("jobs")
    assert states() == {("running", None)}
    assert api.items("providers")[0]["stale"]


def test_an_empty_list_is_believed_once_the_jobs_have_ended(fifty, poll):
    fifty.jobs, fifty.history = [], [past_job(number) for number in range(1, 51)]
    poll("jobs")
    assert (states(), jobs_feed().error) == ({("succeeded", None)}, "")


def test_an_older_record_under_its_id_does_not_keep_a_job(slurm, provider, poll, api):
    slurm.jobs, slurm.history = [], [past_job(1, "RUNNING", submitted=10**9, start=10**9, end=0)]
    poll("jobs")
    assert api.job(1)["state"] == "lost"


def test_a_runaway_job_is_marked_then_lost_and_never_holds_up_the_others(fifty, poll, api):
    """Accounting never learns of the end of a job that the controller forgot."""
    del fifty.jobs[0]
    poll("jobs")
    assert (api.job(1)["state"], api.job(1)["stale"], api.job(2)["stale"]) == ("running", True, False)
    assert (jobs_feed().error, len(jobs_feed().notices)) == ("", 1)
    Job.objects.filter(native_id="1").update(missing_since=timezone.now() - timedelta(hours=2))
    poll("jobs")
    assert (api.job(1)["state"], jobs_feed().failures) == ("lost", 0)


@pytest.fixture
def kube(add_provider, poll):
    with closing(Kubernetes()) as server:
        add_provider(server.settings(), "k8s", "kubernetes")
        poll("jobs")
        yield server


def test_empty_kubernetes_lists_are_stale_while_the_objects_exist(kube, poll):
    kube.fault = lambda request: (200, {"items": []}) if request.path.endswith(("/jobs", "/pods")) else None
    poll("jobs")
    assert {state for state, _ in states()} == {"running"}
    assert "has not ended" in jobs_feed().error


@pytest.mark.parametrize("narrowed", [{"namespaces": "other"}, {"gpu_resources": "example.org/gpu"}])
def test_what_new_settings_leave_out_is_let_go(narrowed, kube, add_provider, poll):
    add_provider(kube.settings(**narrowed), "k8s", "kubernetes")
    poll("jobs")
    assert (states(), jobs_feed().error) == ({("lost", None)}, "")


def test_the_error_names_no_job(kube, poll, api_of):
    kube.fault = lambda request: (200, {"items": []}) if request.path.endswith(("/jobs", "/pods")) else None
    poll("jobs")
    error = api_of("admin").items("providers")[0]["error"]
    assert "has not ended" in error
    assert [job.label for job in Job.objects.all() if job.label in error] == []
