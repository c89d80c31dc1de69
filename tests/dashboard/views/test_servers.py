import pytest
from msgspec.structs import replace

from fleet.models import Feed
from fleet.providers.reports import Event, Holding, JobState, LogTail, Stage
from fleet.providers.utils.progress import stage_of
from jobs.models import Attempt, Job
from jobs.timeline import steps_of
from tests.support.scripted import ago, batch, server
from tests.support.web import words

EVENTS = (
    Event("Server requested", stage=Stage.REQUESTED),
    Event("0/3 nodes are available", stage=Stage.WAITING),
    Event("<b>scale-up</b> under way"),
    Event("Pulling cuda:12", stage=Stage.PULLING),
)


@pytest.fixture
def servers(browse):
    return lambda: browse("viewer").get("/servers/")


def test_steps_in_plain_words_and_no_invented_percentage(script, poll, servers):
    script.jobs = [server(events=EVENTS)]
    poll()
    poll()
    steps = "Requested Server requested Waiting for a GPU 0/3 nodes are available <b>scale-up</b> under way Pulling the"
    assert steps in words(servers())
    assert '<progress max="100" aria' in servers().text
    script.jobs = [replace(script.jobs[0], progress=60)]
    poll("progress")
    script.jobs = [replace(script.jobs[0], progress=None, events=None)]  # as a listing has it
    poll("jobs")
    assert 'value="60"' in servers().text
    assert steps in words(servers())


def test_steps_do_not_go_back_and_forth():
    said = {
        "Requested": ["Server requested"],
        "Waiting for a GPU": ["0/3 nodes are available: 3 Insufficient nvidia.com/gpu"],
        "Placed on a node": ["Successfully assigned hub/jupyter-alice to gpu01", "AttachVolume.Attach succeeded"],
        "Pulling the image": ['Pulling image "init:1"', "Started container init", 'Pulling image "lab:1"'],
        "Starting": ['Successfully pulled image "lab:1"', "Started container notebook"],
    }
    steps = steps_of(Job(gpus=1), [Event(text, stage=stage_of(text)) for texts in said.values() for text in texts])
    assert [(step.words, [event.message for event in step.events]) for step in steps] == list(said.items())


def test_progress_is_polled_only_while_something_starts(script, poll):
    def feeds():
        return {feed.name: (feed.interval, feed.status) for feed in Feed.objects.filter(name__in=["jobs", "progress"])}

    poll()
    assert feeds() == {"jobs": (100, "current"), "progress": (2, "resting")}
    script.jobs = [server()]
    poll("jobs")
    assert feeds() == {"jobs": (100, "current"), "progress": (2, "current")}
    script.jobs = [replace(script.jobs[0], state=JobState.RUNNING)]
    poll("progress")
    assert feeds()["progress"] == (2, "resting")
    attempt = Attempt.objects.get()
    assert attempt.queued_at < attempt.started_at == attempt.ready_at


def test_a_start_is_compared_with_those_like_it(script, poll, servers):
    past = [("small", 30), ("small", 40), ("small", 900), ("large", 5000)]
    script.jobs = [server("new", submitted_at=ago(100))]
    poll()
    assert "Too few such starts" in words(servers())
    script.jobs += [
        server(f"old{seconds}", "running", partition=profile, submitted_at=ago(9000), ready_at=ago(9000 - seconds))
        for profile, seconds in past
    ]
    script.jobs.append(server("running before we looked", "running"))
    poll()
    assert "usually takes 40 s here" in words(servers())
    assert "far longer" not in words(servers())
    Job.objects.filter(native_id="new").update(queued_at=ago(125))
    assert "far longer than usual" in words(servers())


def test_only_a_web_address_becomes_the_open_link(script, poll, api):
    addresses = [
        "https://hub.example.org/user/a%20b/",
        "javascript:alert(1)",
        "//example.org",
        "https://a:b@example.org/",
    ]
    script.jobs = [server(str(number), "running", url=url) for number, url in enumerate(addresses)]
    poll()
    assert [api.job(number)["url"] for number in range(4)] == [addresses[0], None, None, None]


@pytest.mark.parametrize("pod_first", [True, False])
def test_a_server_and_its_pod_are_one_workload(add_script, poll, api, browse, pod_first):
    hub, cluster = add_script("hub"), add_script("cluster")
    elsewhere = add_script("elsewhere", site="other")
    pod = batch("uid-1", gpus=2, owner="jupyter", aliases=("hub/jupyter-alice",), holdings=(Holding("gpu07", 2),))
    elsewhere.jobs = [replace(pod, native_id="uid-2", gpus=4)]
    arrivals = [(cluster, pod), (hub, server(state="running", gpus=None, runs_as=("hub/jupyter-alice",)))]
    for script, job in arrivals if pod_first else reversed(arrivals):
        script.jobs = [job]
        poll()
    assert {job["native_id"] for job in api.items("jobs")} == {"alice/", "uid-2"}
    assert api.items("jobs?provider=cluster")[0]["front_id"] == api.job("alice/")["id"]
    alice = browse("researcher", "alice")
    assert alice.get("/").context["running"] == {"count": 2, "gpu_count": 6, "unsized": 0}
    assert "gpu07" in words(alice.get("/servers/"))
    assert list(Attempt.objects.filter(covered=True).values_list("job__native_id", flat=True)) == ["alice/"]
    cluster.log = LogTail(text="from the pod")
    assert "from the pod" in words(alice.get(f"/jobs/{api.job('alice/')['id']}/log/"))


def test_a_job_that_was_once_reported_without_a_date_is_still_followed(script, poll, api):
    dated = batch()
    for report in (dated, batch(submitted_at=None), replace(dated, state=JobState.SUCCEEDED, ended_at=ago(1))):
        script.jobs = [report]
        poll()
    assert api.job("b1")["state"] == "succeeded"


@pytest.mark.both_databases
def test_the_servers_that_ended_last_are_listed_whatever_order_they_were_stored_in(script, poll, browse, monkeypatch):
    monkeypatch.setattr("dashboard.views.servers.RECENT_SERVERS", 3)
    script.jobs = [server()]
    poll()
    same = {"provider": Job.objects.get().provider, "kind": "server", "state": "stopped", "observed_at": ago(0)}
    for native_id, name, minutes in (("a", "newest", 1), ("a", "replaced", 2), ("b", "third", 3), ("c", "oldest", 4)):
        Job.objects.create(native_id=native_id, name=name, ended_at=ago(minutes), **same)
    listed = browse("operator").get("/servers/?state=stopped").context["page"].rows
    assert [job.name for job in listed] == ["newest", "third"]
