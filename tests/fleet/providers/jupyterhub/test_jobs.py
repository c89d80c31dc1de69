import json
from contextlib import closing
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from fleet.polling.engine import online_adapter
from fleet.providers.jupyterhub import jobs
from jobs.models import Attempt, Job
from tests.fleet.providers.jupyterhub.helpers import states
from tests.support.loopback import LoopbackServer, send

BATCH_JOB = {"job_id": "1", "job_status": "RUNNING gpu01"}
REPLIES = json.loads(Path(__file__).with_name("wrapspawner.json").read_text())


def wrapped(state):
    """As wrapspawner's ProfilesSpawner stores it."""
    return {"child_conf": {"req_keepvars": "PLANTED-conf"}, "child_state": state, "profile": "gpu"}


def test_default_and_named_servers(hub, poll, api):
    poll()
    assert states() == {"alice/": "running", "bob/train": "running"}
    alice, bob = api.job("alice/"), api.job("bob/train")
    assert [alice[key] for key in ("kind", "owner", "project", "partition", "gpus")] == [
        "server",
        "alice",
        "vision",
        "small",
        1,
    ]
    assert (bob["name"], bob["gpus"], bob["url"], bob["project"]) == ("train", 2, f"{hub.url}/user/bob/train/", None)
    assert bob["last_activity"][:19] == bob["submitted_at"][:19] == hub.bob.started[:19]
    assert dict(Job.objects.values_list("owner", "runs_as")) == {
        "alice": ["hub/jupyter-alice"],
        "bob": ["77"],
    }
    assert "PLANTED" not in str(list(Job.objects.values()))


@pytest.mark.parametrize("state", [BATCH_JOB, wrapped(BATCH_JOB), wrapped(wrapped(BATCH_JOB))])
def test_a_batchspawner_server_and_its_slurm_job_are_one_workload(hub, provider, add_provider, poll, state):
    hub.bob.state = state
    add_provider(hub.settings(site="hpc"), "hub", "jupyterhub")
    poll()
    assert provider.jobs.get(native_id="1").front.native_id == "bob/train"
    assert "PLANTED" not in str(list(Job.objects.values()))


@pytest.mark.parametrize(
    ("state", "runs_as"),
    [
        ({"pod_name": "jupyter-bob", "namespace": "hub"}, "hub/jupyter-bob"),
        ({}, "jupyterhub:bob/train"),  # not submitted yet
        (None, "jupyterhub:bob/train"),
    ],
)
def test_other_states_of_a_wrapped_spawner(hub, poll, state, runs_as):
    hub.bob.state = wrapped(state)
    poll("jobs")
    assert Job.objects.get(owner="bob").runs_as == [runs_as]


@pytest.mark.parametrize("bare_lists", [False, True])
def test_the_only_running_server_belongs_to_the_last_of_450_users(hub, poll, bare_lists):
    hub.clear()
    hub.bare_lists = bare_lists
    for number in range(449):
        hub.add(f"user{number}")
    last = hub.add("last", "", {"gpus": 1}).begin().finish()
    poll("jobs")
    assert states() == {"last/": "running"}

    # The filter by state puts that user on the first page, so now let all the others precede it.
    for servers in hub.users.values():
        if servers[""] is not last:
            servers[""].begin().finish()
    hub.add("last", "second").begin().finish()
    poll("jobs")
    assert list(states().values()) == ["running"] * 451


def test_a_user_who_slips_between_pages_is_asked_for_by_name(hub, poll):
    poll()
    hub.fault = lambda request: (200, []) if request.path.endswith("/users") else None
    poll()
    assert list(Job.objects.values_list("state", "missing_since")) == [("running", None)] * 2


def test_long_idle_users_are_not_paged_through(hub, poll):
    for number in range(450):
        hub.add(f"user{number}").end(days=8)
    hub.add("recent").end(days=6)
    poll("jobs")
    assert states() == {"alice/": "running", "bob/train": "running", "recent/": "stopped"}
    assert not any(map(hub.is_later_page, hub.requests))


@pytest.mark.parametrize(
    ("options", "gpus", "model"),
    [
        ({"profile": "large"}, 4, "a100"),
        ({"profile": ["large"], "gpus": ["2"]}, 2, "a100"),
        ({"profile": "large", "gpus": 0}, 0, None),
        ({"profile": "large", "gpus": "many"}, None, None),
        ({"profile": "unheard-of"}, None, None),
        ({"gpus": -1}, None, None),
        ({"gpus": 0.5}, None, None),
        ({"gpus": True}, None, None),
        ({"gpus": 2**40}, None, None),
        ({"profile": {"token": "PLANTED-nested"}}, None, None),
        (["not", "a", "table"], None, None),
        (None, None, None),
    ],
)
def test_gpus(hub, poll, api, options, gpus, model):
    hub.alice.options = options
    poll()
    job = api.job("alice/")
    assert (job["gpus"], job["gpu_model"]) == (gpus, model)
    assert "PLANTED" not in str(job)


@pytest.mark.parametrize(
    ("public", "given", "link"),
    [
        ("https://hub.example.org/jupyter", {"url": "/jupyter/user/a/"}, "https://hub.example.org/jupyter/user/a/"),
        ("", {"full_url": "https://a.example.org/user/a/"}, "https://a.example.org/user/a/"),
        ("", {"url": "javascript:alert(1)"}, None),
    ],
)
def test_the_open_link(hub, add_provider, poll, api, public, given, link):
    add_provider(hub.settings(public_url=public), "hub", "jupyterhub")
    hub.alice.overrides = given
    poll()
    assert api.job("alice/")["url"] == link


def test_a_malformed_user_keeps_their_servers(hub, poll):
    poll()
    hub.groups["bob"] = 7
    poll()
    assert "bob" in hub.provider.feeds.get(name="jobs").notices[0]
    assert list(Job.objects.values_list("state", "missing_since")) == [("running", None)] * 2


def test_a_stop_a_removal_and_a_deleted_user(hub, poll, api):
    hub.add("carol").begin().finish()
    poll()
    hub.alice.end(minutes=10)
    del hub.users["bob"]["train"], hub.users["carol"]
    poll()
    assert states() == {"alice/": "stopped", "bob/train": "stopped", "carol/": "lost"}
    assert api.job("alice/")["ended_at"][:19] == hub.alice.last_activity[:19]
    assert [api.job(name)["actions"] for name in states()] == [["rerun"], [], []]


def test_each_run_is_an_attempt_and_another_profile_is_another_job(hub, poll):
    poll()
    hub.alice.end().begin().finish()
    poll()
    attempts = Attempt.objects.filter(job__owner="alice").order_by("pk")
    assert list(attempts.values_list("outcome", "reason")) == [("stopped", "Restarted"), ("", "")]
    hub.alice.end().options = {"profile": "large"}
    poll()
    hub.alice.begin().finish()
    poll()
    jobs = Job.objects.filter(owner="alice").order_by("pk")
    assert list(jobs.values_list("state", "partition", "gpus")) == [("stopped", "small", 1), ("running", "large", 4)]


def test_many_stopped_servers_are_asked_about_in_batches_and_only_once(hub, poll, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_EXTRA_CALLS", 3)
    for number in range(5):
        hub.add(f"user{number}").end("no room" if number == 4 else "", hours=number)
    poll("jobs")
    assert len(hub.progress_requests()) == 3
    poll("jobs")
    poll()
    stored = list(Job.objects.values())
    poll()
    assert list(Job.objects.values()) == stored
    assert len(hub.progress_requests()) == 5
    assert [states()[f"user{number}/"] for number in range(5)] == ["stopped"] * 4 + ["failed"]


def respond(handler):
    path = urlsplit(handler.path).path
    reply = REPLIES.get(path) or REPLIES.get(path.rstrip("/"))
    send(handler, 200 if reply else 404, reply or b"")


def test_a_wrapped_server_and_its_job_count_once_like_a_plain_one(add_provider, poll, api, monkeypatch):
    """ann's is wrapped, and bo's is not. Each has held one GPU for an hour."""
    monkeypatch.setattr("django.utils.timezone.now", lambda: datetime.fromisoformat(REPLIES["now"]))
    with closing(LoopbackServer(respond)) as site:
        add_provider({"url": site.url, "user": "gpudeck", "token": "abc"})
        add_provider({"url": site.url, "token": "abc", "profiles": "gpu=1", "site": "hpc"}, "hub", "jupyterhub")
        poll("nodes", "jobs")
    hours = {row["key"]: row["gpu_hours"] for row in api.items("usage?by=owner&from=2026-12-01&to=2026-12-02")}
    assert hours == {"ann": pytest.approx(1, abs=0.01), "bo": pytest.approx(1, abs=0.01)}


def test_a_live_server_is_unbroken_and_its_end_is_a_guess(hub, poll):
    def bob():
        return next(job for job in online_adapter(hub.provider, 10).fetch("jobs").jobs if job.owner == "bob")

    assert bob().unbroken and not bob().started_at
    poll()
    hub.bob.end()
    assert bob().ended_at and bob().end_is_guessed and not bob().unbroken
