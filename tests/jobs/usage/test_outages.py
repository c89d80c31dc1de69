"""What is billed when a hub or its scheduler was away. The hub's reports are the real adapter's."""

from functools import partial

import pytest
from msgspec.structs import replace

from fleet import config
from fleet.models import Action, Feed, Provider
from fleet.polling import engine
from fleet.providers.base import Ability, Evidence
from fleet.providers.jupyterhub.client import UserServer
from fleet.providers.jupyterhub.jobs import ended_report, live_report, removed_report
from fleet.providers.jupyterhub.schemas import Server
from fleet.providers.reports import Holding, JobKind, JobListing, JobState
from jobs.models import Job
from jobs.sync.change_detection import DatabaseJobs
from tests.jobs.usage.helpers import at, billed_and_uncertain, hours, past, running, total, usage
from tests.jobs.usage.hub import ALIASES, CONFIG, POD, raw
from tests.support import scripted


def that_day(time):
    return f"2024-03-10 {time}"


class Source:
    def __init__(self, name, script, clock):
        self.name, self.script, self.clock = name, script, clock

    def lists(self, now, *reports):
        self.clock(now if " " in now else that_day(now))
        self.script.jobs = list(reports)
        feed = Provider.objects.get(name=self.name).feeds.get(name="jobs")
        engine.poll(feed.pk, force=True)
        feed.refresh_from_db()
        assert not feed.error

    def known(self):
        return DatabaseJobs(Provider.objects.get(name=self.name)).jobs(["alice/"]).get("alice/")

    def ready(self, now, started, profile="small", groups=(), state=None):
        server = Server(
            True, False, started=at(that_day(started)), user_options=raw({"profile": profile}), state=raw(state or {})
        )
        self.lists(now, live_report(UserServer("alice", "", list(groups), server), self.known(), CONFIG))

    def ready_since(self, now, started, **more):
        """It was seen at its start too."""
        self.ready(started, started, **more)
        self.ready(now, started, **more)

    def stopped(self, now, ended, groups=()):
        server = Server(False, True, last_activity=at(that_day(ended)), user_options=raw({"profile": "small"}))
        self.lists(now, ended_report(UserServer("alice", "", list(groups), server), self.known(), CONFIG, None))


@pytest.fixture
def source(add_script, clock):
    clock(that_day("09:00"))
    return lambda name: Source(name, add_script(name), clock)


def pod(uid, start, end=None):
    state = "stopped" if end else "running"
    return past(uid, that_day(start), end and that_day(end), state, kind=JobKind.SERVER, aliases=ALIASES, listed=True)


def archive(name, archived=True):
    config.set_archived(Provider.objects.get(name=name), archived=archived)


def test_archiving_a_dead_provider_adds_no_hours(source, clock):
    cluster = source("cluster")
    cluster.lists("12:00", running(gpus=8))
    clock("2024-03-20 12:00")
    assert hours() == {"alice": 16}
    archive("cluster")
    clock("2024-03-30 12:00")
    assert billed_and_uncertain() == {"cluster": (16, 8 * 240)}


def test_a_restart_with_another_profile_during_an_outage_overlaps_nothing(source):
    hub = source("hub")
    hub.ready_since("10:30", "10:00")
    hub.ready("18:00", "11:00", profile="other")
    assert billed_and_uncertain("model") == {"A100": (0.5, 0.5), "H100": (0, 7)}


def test_a_run_that_was_restarted_during_an_outage_counts_up_to_when_it_was_last_seen(source):
    hub = source("hub")
    hub.ready_since("10:30", "10:00")
    hub.ready("18:00", "17:00")
    assert billed_and_uncertain() == {"hub": (0.5, 7.5)}


def test_a_server_that_is_first_seen_ready_may_have_waited_until_then(source):
    hub = source("hub")
    hub.ready("10:30", "10:00")
    hub.ready("12:30", "10:00")
    assert billed_and_uncertain() == {"hub": (2, 0.5)}


def test_a_server_removed_during_an_outage_counts_up_to_when_it_was_last_seen(source):
    hub = source("hub")
    hub.ready_since("10:30", "10:00")
    hub.lists("18:00", removed_report(hub.known()))
    assert billed_and_uncertain() == {"hub": (0.5, 7.5)}


def test_a_change_of_group_after_the_stop_moves_no_hours(source):
    hub = source("hub")
    hub.ready_since("10:30", "10:00", groups=["vision"])
    hub.stopped("12:01", "12:00", groups=["vision"])
    assert billed_and_uncertain("project") == {"vision": (0.5, 1.5)}
    hub.stopped("2024-03-15 09:00", "12:00", groups=["speech"])
    assert billed_and_uncertain("project") == {"vision": (0.5, 1.5)}


def test_a_run_with_no_project_does_not_take_the_next_one_s(source):
    hub = source("hub")
    hub.ready_since("10:30", "10:00")
    hub.stopped("12:01", "12:00")
    hub.ready_since("13:00", "12:30", groups=["speech"])
    assert billed_and_uncertain("project") == {"": (0.5, 1.5), "speech": (0.5, 0)}


def test_another_hub_s_pod_does_not_cover_a_namesake(source):
    box, hub, k8s = source("box"), source("hub"), source("k8s")
    box.ready_since("08:01", "08:00")  # a hub with its own GPUs and no scheduler
    hub.ready("10:01", "10:00", state=POD)
    k8s.lists("10:01", pod("uid-1", "10:00"))
    k8s.lists("11:00", pod("uid-1", "10:00", "11:00"))
    hub.stopped("11:00", "11:00")
    box.ready("12:00", "08:00")
    assert hours("provider") == {"box": 4, "k8s": 1}
    box.stopped("12:00", "12:00")
    assert hours("provider") == {"box": 4, "k8s": 1}


def test_the_next_run_s_pod_does_not_cover_the_run_before(source):
    hub, k8s = source("hub"), source("k8s")
    hub.ready_since("14:00", "10:00", state=POD)  # Kubernetes has been unreachable since before 10:00
    k8s.lists("14:05", pod("uid-2", "14:01"))  # it answers first; the first pod is deleted
    hub.ready("14:05", "14:01", state=POD)
    assert billed_and_uncertain() == {"hub": (4, 1 / 60), "k8s": (4 / 60, 0)}


def test_a_stale_pod_that_was_never_linked_does_not_cover_a_later_run(source):
    hub, k8s = source("hub"), source("k8s")
    k8s.lists("10:30", pod("uid-1", "10:00"))  # the hub is away; then Kubernetes is
    hub.ready_since("12:01", "12:00", state=POD)
    hub.ready("15:30", "12:00", state=POD)
    hub.stopped("16:00", "16:00")
    k8s.lists("17:00")
    assert billed_and_uncertain() == {"k8s": (0.5, 6.5), "hub": (3.5, 0.5)}


def test_a_pod_deleted_during_a_kubernetes_outage_is_not_extended_by_its_hub(source):
    hub, k8s = source("hub"), source("k8s")
    hub.ready("10:01", "10:00", state=POD)
    k8s.lists("10:30", pod("uid-1", "10:00"))
    hub.ready("17:59", "10:00", state=POD)
    hub.stopped("18:00", "18:00")
    k8s.lists("19:00", running("another", that_day("18:30"), owner="bob"))
    assert billed_and_uncertain("owner")["alice"] == (0.5, 8.5)


def test_a_run_within_a_hub_outage_is_one_job(source):
    hub, k8s = source("hub"), source("k8s")
    k8s.lists("10:30", pod("uid-1", "10:00"))
    k8s.lists("11:00", pod("uid-1", "10:00", "11:00"))
    hub.stopped("12:00", "11:00")
    line = usage()["alice"]
    assert (line.gpu_hours, line.jobs, line.never_started) == (1, 1, 0)


def test_a_job_that_is_first_seen_after_its_server_ended_counts_once(source):
    hub, slurm = source("hub"), source("slurm")
    hub.ready("10:01", "10:00", state={"job_id": "7"})
    hub.stopped("12:00", "12:00")
    slurm.lists("13:00", running("7"))
    assert hours() == {"alice": 3}


def test_a_server_that_did_not_change_for_hours_is_not_ended_hours_ago(source):
    hub = source("hub")
    hub.ready_since("10:30", "10:00")
    hub.ready("17:59", "10:00")
    hub.lists("18:00", removed_report(hub.known()))
    assert billed_and_uncertain() == {"hub": (479 / 60, 1 / 60)}


def test_a_run_of_which_the_hub_kept_only_the_end_is_of_unknown_length(source):
    source("hub").stopped("12:00", "11:00")
    line = usage()["alice"]
    assert (line.gpu_hours, line.untimed, line.never_started, line.wait_p50_seconds) == (None, 1, 0, None)


def test_a_job_that_outlives_its_server_is_listed_and_still_counts_once(source, api):
    hub, slurm = source("hub"), source("slurm")
    hub.ready("10:01", "10:00", state={"job_id": "7"})
    slurm.lists("10:01", running("7"))
    hub.stopped("12:00", "12:00")
    assert api.items("jobs?state=running") == []
    slurm.lists("13:00", running("7"), running("8", that_day("13:00"), owner="bob"))
    assert [job["native_id"] for job in api.items("jobs?state=running&owner=alice")] == ["7"]
    assert hours()["alice"] == 3


def test_a_pod_that_cannot_be_seen_is_not_taken_to_outlive_its_server(source):
    hub, k8s, other = source("hub"), source("k8s"), source("other")
    hub.ready("10:01", "10:00", state=POD)
    k8s.lists("10:30", pod("uid-1", "10:00"))
    hub.stopped("18:00", "18:00")
    other.lists("18:05", running("x", that_day("18:04"), owner="bob"))
    assert Job.objects.get(native_id="uid-1").front_id


def test_a_pod_that_was_last_seen_waiting_is_not_billed_on_its_hub_s_word(source):
    hub, k8s = source("hub"), source("k8s")
    k8s.lists("10:00:05", replace(pod("uid-1", "10:00"), state=JobState.QUEUED, started_at=None, gpu_model=""))
    hub.ready("10:01", "10:00", state=POD)
    hub.ready("17:59", "10:00", state=POD)
    hub.stopped("18:00", "18:00")
    k8s.lists("19:00")
    assert (hours("provider"), usage()["alice"].outcomes) == ({"k8s": 0}, {"lost": 1})
    assert total().uncertain_gpu_hours == pytest.approx(9, abs=0.01)


@pytest.mark.parametrize("hub_knew", [True, False], ids=["joined before", "first seen after"])
@pytest.mark.both_databases
def test_a_server_of_an_archived_scheduler_is_billed_by_its_hub_from_its_next_run(source, clock, hub_knew):
    hub, k8s = source("hub"), source("k8s")
    k8s.lists("10:30", replace(pod("uid-1", "10:00"), gpus=4))  # the hub's own figure is 1
    if hub_knew:
        hub.ready("11:45", "10:00", state=POD)
    clock(that_day("12:00"))
    archive("k8s")
    hub.ready("15:00", "10:00", state=POD)
    assert billed_and_uncertain() == {"k8s": (2, 6)}
    hub.stopped("18:01", "18:00")
    assert (billed_and_uncertain(), usage()["alice"].jobs) == ({"k8s": (2, 6)}, 1)
    hub.ready_since("20:00", "18:30", state=POD)
    assert billed_and_uncertain() == {"k8s": (2, 6), "hub": (1.5, 0)}


def test_a_restored_scheduler_overrules_the_hub(source, clock):
    hub, k8s = source("hub"), source("k8s")
    hub.ready("10:01", "10:00", state=POD)
    k8s.lists("10:30", pod("uid-1", "10:00"))
    archive("k8s")
    hub.ready("12:00", "10:00", state=POD)
    archive("k8s", archived=False)
    k8s.lists("13:00")
    hub.ready("18:00", "10:00", state=POD)  # the hub has not noticed that the pod is gone
    assert billed_and_uncertain() == {"k8s": (0.5, 0)}


@pytest.mark.parametrize("first", ["hub", "k8s"])
def test_after_an_outage_of_both_it_does_not_matter_which_answers_first(source, first):
    hub, k8s = source("hub"), source("k8s")
    hub.ready("10:30", "10:00", state=POD)
    k8s.lists("10:30", pod("uid-1", "10:00"))
    polls = [partial(hub.stopped, "19:00", "18:00"), partial(k8s.lists, "19:00")]
    for poll in polls if first == "hub" else reversed(polls):
        poll()
    assert billed_and_uncertain() == {"k8s": (0.5, 8.5)}


def test_the_end_of_a_later_run_does_not_extend_a_pod_that_was_gone_by_then(source):
    hub, k8s = source("hub"), source("k8s")
    hub.ready("10:30", "10:00", state=POD)
    k8s.lists("10:30", pod("uid-1", "10:00"))
    k8s.lists("17:30", pod("uid-2", "17:00"))
    k8s.lists("18:00", pod("uid-2", "17:00", "18:00"))
    hub.stopped("19:00", "18:00")
    assert hours() == {"alice": 1.5}


@pytest.fixture
def unpolled_for_a_week(source, clock):
    """A deployment whose platform, like Hydra, does not say when it stopped."""
    cloud, live = source("cloud"), running("s", kind=JobKind.SERVICE, gpus=8)
    cloud.script.abilities = {"stop": Ability()}
    cloud.lists("12:00", live)
    clock("2024-03-17 12:00")
    return cloud.script, replace(live, state=JobState.STOPPED)


def test_an_action_that_finds_an_undated_end_adds_no_hours(unpolled_for_a_week, api, work):
    script, stopped = unpolled_for_a_week
    script.jobs = [stopped]
    work(api.ask("s", "stop"))
    assert "has ended since you looked" in Action.objects.get().message
    assert hours() == {"alice": 16}


@pytest.mark.both_databases
def test_a_job_that_an_action_ends_counts_up_to_the_action(unpolled_for_a_week, api, work):
    script, stopped = unpolled_for_a_week
    script.evidence = lambda expect: Evidence(True, "Stopped.", [stopped])
    work(api.ask("s", "stop"))
    assert (Action.objects.get().state, hours()) == ("confirmed", {"alice": 8 * (7 * 24 + 2)})


@pytest.mark.parametrize("how", ["unreached", "unreadable"])
@pytest.mark.both_databases
def test_a_job_on_a_host_that_is_away_counts_up_to_when_it_was_last_seen(source, monkeypatch, how):
    box = source("box")
    job = running("gpu1:42", gpus=8, holdings=(Holding("gpu1", 8),))
    box.lists("11:00", job)
    away = {"unreached": {"gpu1"}} if how == "unreached" else {"unreadable": {"gpu1:42"}}
    monkeypatch.setattr(scripted, "JobListing", partial(JobListing, **away))
    box.lists("11:01")
    box.lists("12:00", job)  # it is back, and has not changed
    assert hours() == {"alice": 16}
    box.lists("12:01")
    box.lists("2024-03-17 12:00")
    assert (hours(), Job.objects.get().state) == ({"alice": 16}, "running")
    monkeypatch.setattr(scripted, "JobListing", JobListing)
    box.lists("2024-03-17 12:01")
    assert Job.objects.get().state == "lost"
    assert hours() == {"alice": 16}


def test_a_stuck_pod_does_not_join_the_next_server(source):
    hub, k8s = source("hub"), source("k8s")
    old = pod("uid-1", "10:00")
    hub.ready("10:01", "10:00")
    k8s.lists("10:01", old)
    hub.stopped("12:00", "12:00")
    k8s.lists("12:00:10", replace(old, state=JobState.STOPPING))
    hub.ready("15:00:05", "15:00", profile="other")
    k8s.lists("15:00:10", replace(old, state=JobState.STOPPING), pod("uid-2", "15:00"))
    new = Job.objects.get(partition="other")
    assert [job.native_id for job in new.backing.order_by("pk")] == ["uid-2"]


def test_a_scheduler_that_is_added_again_takes_over_from_the_archived_one(source):
    hub, old = source("hub"), source("old")
    hub.ready("10:01", "10:00", state=POD)
    old.lists("11:00", pod("uid-1", "10:00"))
    archive("old")
    new = source("new")
    for now in ("11:05", "15:00", "20:00"):
        new.lists(now, pod("uid-1", "10:00"))
        hub.ready(now, "10:00", state=POD)
    assert hours("provider") == {"old": 1, "new": 10}


@pytest.mark.parametrize("state", [JobState.QUEUED, JobState.STARTING])
@pytest.mark.parametrize(("then", "more"), [("running", 2), ("stopped", 0), ("gone", 0)])
def test_a_deployment_that_waits_again_keeps_its_hours(source, state, then, more):
    cloud = source("cloud")
    live = replace(running("s", kind=JobKind.SERVICE, gpus=8), started_at=None)  # as on Hydra: no times, and no nodes
    waiting = replace(live, state=state)
    Feed.objects.update(interval=2 * 3600)
    for now, report in (("10:00", waiting), ("10:00", live), ("12:00", live), ("12:30", waiting), ("16:00", waiting)):
        cloud.lists(now, report)
    assert billed_and_uncertain("model") == {"A100": (16, 4)}
    for now in ("16:00", "18:00"):
        cloud.lists(now, *([] if then == "gone" else [replace(live, state=JobState(then))]))
    assert billed_and_uncertain("model") == {"A100": (16 + 8 * more, 4)}


@pytest.mark.parametrize(("before", "after", "expected"), [(8, 1, 8 * 2 + 6), (1, 8, 1 * 8)])
def test_a_change_of_size_during_an_outage_counts_at_the_smaller_one(source, before, after, expected):
    cloud = source("cloud")
    cloud.lists("12:00", running(gpus=before))
    cloud.lists("18:00", running(gpus=after))
    assert billed_and_uncertain() == {"cloud": (expected, 7 * 6)}
