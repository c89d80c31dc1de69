import pytest

from fleet.providers.reports import JobKind, JobReport, JobState
from jobs.models import Allocation, GpuUse, Job
from jobs.sync.ingest import store_jobs
from tests.fleet.providers.kubernetes.helpers import job
from tests.standins.kubernetes import refusal
from tests.support import kube_objects as make
from tests.support.kube_objects import GPU, ago
from tests.support.readings import card
from tests.support.web import words


def attempts(name="train"):
    return list(job(name).attempts.order_by("pk").values_list("started_at", "ended_at", "outcome"))


def test_pods_are_shown_under_their_controllers_name(kube, connect, api):
    kube.add_pod("llm-5d8-x", labels={"pod-template-hash": "5d8"}, ownerReferences=make.owner("ReplicaSet", "llm-5d8"))
    worker = kube.add_pod("ddp-worker-0", ownerReferences=make.owner("Job", "ddp", "batch.volcano.sh/v1alpha1"))
    worker["spec"]["restartPolicy"] = "Never"
    kube.add_pod("web", {"cpu": "1"})
    kube.run("cpu-only", gpus=0)
    connect()
    assert {(item["name"], item["kind"], tuple(item["actions"])) for item in api.items("jobs")} == {
        ("train", "batch", ("extend", "shorten", "rerun", "stop")),
        ("shell", "batch", ("stop",)),
        ("llm", "service", ()),
        ("ddp", "batch", ()),
    }
    assert "Deployment llm would replace" in api.job(job("llm").native_id)["blocked_actions"]["stop"]


def test_gpu_time_comes_from_pods(kube, connect):
    kube.jobs.append(make.job("late", age=9000, parallelism=2, completions=2))
    kube.pods += [make.pod_of(kube.jobs[-1], suffix, age=100, node=f"gpu0{suffix}") for suffix in "12"]
    kube.jobs.append(make.job("never", age=9000, parallelism=3, completions=5, gpus=2))
    kube.jobs[-1]["status"]["conditions"] = [make.condition("Failed", age=50, reason="DeadlineExceeded")]
    kube.jobs.append(make.job("ancient", age=90 * 86400))
    kube.jobs[-1]["status"]["conditions"] = [make.condition("Complete", age=80 * 86400)]
    connect()
    assert (job("late").started_at, job("late").gpus, job("late").nodes) == (ago(100), 2, ["gpu01", "gpu02"])
    assert (job("never").started_at, job("never").gpus, job("never").reason) == (None, 6, "It ran past its deadline")
    assert (job().deadline, job().time_limit) == (ago(600 - 7200), 120)
    assert not Job.objects.filter(name="ancient").exists()


@pytest.mark.parametrize("watched", [True, False])
def test_a_retry_is_another_attempt_and_the_pause_holds_no_gpu(kube, connect, poll, watched):
    look = (lambda: poll("jobs")) if watched else (lambda: None)
    if watched:
        connect()
    make.finish(kube.train_pod, 137, age=400, reason="OOMKilled")
    look()
    if watched:
        assert (job().state, job().reason) == ("queued", "A pod failed, and the next comes after a pause")
    kube.pods.append(make.pod_of(kube.train, "b", age=300))
    look()
    make.finish(kube.pods[-1], 0, age=100)
    look()
    kube.train["status"] |= {"succeeded": 1, "conditions": [make.condition("Complete", age=98)]}
    connect()
    kube.drop_pods_of(kube.train)
    poll("jobs")
    assert attempts() == [(ago(600), ago(400), "failed"), (ago(300), ago(100), "succeeded")]
    held = Allocation.objects.filter(attempt__job=job()).order_by("started_at")
    assert list(held.values_list("started_at", "ended_at", "gpus")) == [
        (ago(600), ago(400), 2),
        (ago(300), ago(100), 2),
    ]
    assert (job().attempts.earliest("pk").reason, job().exit_code) == ("It ran out of memory", 0)


def test_an_evicted_pods_replacement_is_another_attempt(kube, connect, poll, api, work):
    connect()
    asked = api.ask(job().native_id, "stop")
    kube.drop_pods_of(kube.train)
    kube.pods.append(make.pod_of(kube.train, "b", age=30))
    assert (work(asked).state, kube.writes) == ("failed", [])
    poll("jobs")
    poll("jobs")
    assert attempts() == [(ago(600), ago(30), "stopped"), (ago(30), None, "")]


def test_a_job_is_not_over_while_a_pod_holds_a_gpu(kube, connect, poll):
    kube.train["status"]["conditions"] = [
        make.condition(name, reason="DeadlineExceeded") for name in ("FailureTarget", "Failed")
    ]
    connect()
    assert job().state == "stopping"
    make.finish(kube.train_pod, 143, age=5)
    poll("jobs")
    assert (job().state, job().ended_at, job().reason) == ("failed", ago(5), "It ran past its deadline")


def test_a_suspended_job_waits_and_a_resumed_one_runs(kube, connect, poll):
    kube.drop_pods_of(kube.train)
    kube.train["spec"]["suspend"] = True
    connect()
    assert (job().state, job().native_state, job().deadline) == ("queued", "Suspended", None)
    kube.train["spec"]["suspend"] = False
    kube.train["status"]["conditions"] = [make.condition("Suspended", "False")]
    kube.pods.append(make.pod_of(kube.train, age=30))
    poll("jobs")
    assert (job().state, attempts()) == ("running", [(ago(30), None, "")])


def test_what_became_of_deleted_jobs(kube, connect, poll):
    tidied, _ = kube.run("tidied")
    connect()
    kube.jobs = []
    kube.drop_pods_of(tidied)
    kube.pods.remove(kube.shell)
    kube.events.append(make.event(tidied, "Completed", "Job completed", age=20))
    poll("jobs")
    assert (job().state, job().owner, job("shell").state) == ("stopping", "alice", "lost")
    assert (job("tidied").state, job("tidied").ended_at) == ("succeeded", ago(20))
    kube.clear()
    kube.run("train", age=10)
    poll("jobs")
    assert list(Job.objects.filter(name="train").order_by("pk").values_list("state", flat=True)) == [
        "stopped",
        "running",
    ]


def test_a_deleted_pod_that_exits_cleanly_was_stopped(kube, connect, poll):
    done = make.finish(kube.add_pod("done"), 0, age=50)
    connect()
    for pod in (done, make.finish(kube.shell, 0, age=1)):
        pod["metadata"]["deletionTimestamp"] = make.stamp(0)
    poll("jobs")
    assert (job("shell").state, job("done").state) == ("stopped", "succeeded")


def test_an_expired_page_starts_the_list_over(kube, connect, poll, monkeypatch):
    monkeypatch.setattr("fleet.providers.kubernetes.client.PAGE_SIZE", 1)
    expired = [refusal(410, "Expired", "too old")]
    kube.fault = lambda request: expired.pop() if expired and kube.is_later_page(request) else None
    provider = connect()
    assert (expired, provider.nodes.get().gpus_allocated) == ([], 3)
    expired += [refusal(410, "Expired", "too old")] * 3
    poll("jobs")
    assert "expired each time" in provider.feeds.get(name="jobs").error


def test_start_steps_come_from_events_and_replays_add_none(kube, connect, poll, browse):
    pod = kube.add_pod("jupyter-dana", node=None, age=60, annotations={"hub.jupyter.org/username": "dana"})
    message = "0/1 nodes are available: 1 Insufficient nvidia.com/gpu. preemption: none"
    pod["status"]["conditions"] = [make.condition("PodScheduled", "False", 60, reason="Unschedulable", message=message)]
    connect()
    assert job("jupyter-dana").reason == f"Waiting for 1 GPU on one node ({message.removesuffix('. preemption: none')})"
    pod["spec"]["nodeName"] = "gpu01"
    pod["status"]["conditions"] = [make.condition("PodScheduled", age=30)]
    make.set_state(pod, "Pending", waiting={"reason": "ContainerCreating"})
    kube.events += [
        make.event(pod, "Pulling", 'Pulling image "lab:1"', 30),
        make.event(pod, "Scheduled", "Successfully assigned it to gpu01", 30),
        make.event(pod, "FailedScheduling", message) | {"firstTimestamp": None, "lastTimestamp": None},
    ]
    kube.events[-1]["eventTime"] = make.stamp(60).replace("Z", ".250000Z")
    poll("progress")
    poll("progress")
    server = job("jupyter-dana")
    assert [event.stage for event in server.provider_events] == ["requested", "waiting", "assigned", "pulling"]
    assert (server.state, server.progress, server.owner) == ("starting", None, "dana")
    assert "Pulling the image" in words(browse("operator").get("/servers/"))


def test_messages_that_may_quote_an_environment_are_cut(kube, connect):
    make.set_state(kube.shell, "Pending", waiting={"reason": "CreateContainerError", "message": "setenv K=PLANTED-a"})
    kube.drop_pods_of(kube.train)
    denial = 'Error creating: admission webhook "policy.example" denied the request: env PLANTED-b is not allowed'
    kube.events += [make.event(kube.train, "FailedCreate", denial), make.event(kube.shell, "Failed", "K=PLANTED-c")]
    connect()
    assert job("shell").reason == "CreateContainerError"
    assert (
        job().reason == 'Kubernetes refuses to create its pods: admission webhook "policy.example" denied the request'
    )


def test_a_wait_on_a_quota_is_explained_without_events_too(kube, connect, poll, api):
    kube.jobs.append(make.job("large", gpus=6))
    kube.denied.add(("list events", "*"))
    connect()
    assert job("large").reason == "Over quota: vision has 3 of its 8 GPUs taken, and a pod needs 6 more"
    assert api.quota(job("large").waits_on)["limit"] == 8
    kube.denied.clear()
    kube.train["spec"] |= {"parallelism": 2, "completions": 2}
    figures = "requested: requests.cpu=4, used: requests.cpu=8, limited: requests.cpu=10"
    message = f'Error creating: pods "train-b" is forbidden: exceeded quota: cpus, {figures}'
    kube.events.append(make.event(kube.train, "FailedCreate", message))
    poll("jobs")
    assert (job().state, job().waits_on) == ("running", "vision/cpus/requests.cpu")
    assert job().reason.startswith("Not all of its pods are running. Over quota: vision has 8 of its 10 requests.cpu")


def test_exporter_readings_join_by_pod(kube, connect, measure):
    connect()
    cards = [card(0, workloads=("vision/shell",)), *(card(index, workloads=("vision/train-a",)) for index in (1, 3))]
    measure({"gpu01": [*cards, card(2, workloads=("nlp/train-a",))]})
    joined = {use.attempt.job.name: sorted(summary.index for summary in use.summaries) for use in GpuUse.objects.all()}
    assert joined == {"shell": [0], "train": [1, 3]}


@pytest.mark.parametrize("server", ["", "train"])
def test_a_hubs_server_and_its_pod_are_one_workload(kube, connect, add_provider, api, server):
    annotations = {"hub.jupyter.org/username": "dana@example.org"} | (
        {"hub.jupyter.org/servername": server} if server else {}
    )
    kube.add_pod("jupyter-dana", annotations=annotations)
    kube.add_pod("jupyter-dana-other", annotations=annotations | {"hub.jupyter.org/servername": "other"})
    connect()
    hub = add_provider(kube.settings(site="hpc"), "hub", "kubernetes")  # any other provider of the site will do
    runs_as = (f"jupyterhub:dana@example.org/{server}",)
    report = JobReport(native_id="s", name="lab", kind=JobKind.SERVER, state=JobState.RUNNING, runs_as=runs_as)
    store_jobs(hub, [report], ago(0))
    assert (job("jupyter-dana").front, job("jupyter-dana").owner) == (job("lab"), "dana@example.org")
    assert {item["name"] for item in api.items("jobs")} == {"train", "shell", "lab", "jupyter-dana-other"}


def test_a_poll_with_no_change_writes_nothing_and_reads_no_events(kube, connect, poll):
    connect()
    poll("jobs")
    before, kube.requests = list(Job.objects.values()), []
    poll("jobs")
    assert list(Job.objects.values()) == before
    assert [request.path for request in kube.requests] == ["/api/v1/pods", "/apis/batch/v1/jobs", "/api/v1/nodes"]


@pytest.mark.parametrize("amount", ["-1", "1e99", "two"])
def test_an_absurd_request_costs_only_its_own_record(kube, connect, amount):
    kube.add_pod("absurd", {GPU: amount}, node=None)
    assert connect().feeds.get(name="jobs").notices
    assert Job.objects.count() == 2
