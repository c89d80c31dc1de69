"""Against a real API server, Job controller and scheduler, with the service account of deploy/."""

import base64
import shutil
from contextlib import closing
from datetime import timedelta

import msgspec
import pytest
import yaml
from django.utils import timezone

from dashboard.alerts.evaluation import evaluate
from fleet import config
from fleet.actions import engine
from fleet.models import Action, ProjectSource
from fleet.providers.kubernetes.adapter import KubernetesAdapter
from fleet.providers.kubernetes.jobs.indexes import INDEX
from fleet.providers.kubernetes.nodes import CORDON_REASON
from jobs.models import Job
from tests.dashboard.reservations.helpers import window
from tests.fleet.providers.kubernetes.helpers import assert_nothing_planted_is_kept
from tests.standins.kubernetes import Kubernetes
from tests.support.kube_lab import KubeLab, jobs_in, pod_spec, pods_in
from tests.support.reruns import rerun_failed, rerun_preview
from tests.support.tools import wait_for
from tests.support.web import words

JOBS, PODS = jobs_in("vision"), pods_in("vision")
ENDS_NOW = {"lab/run-seconds": "0"}
UNRELATED_WRITE = {"metadata": {"annotations": {"seen": "yes"}}}  # raises the version, as each status update does


@pytest.fixture(scope="module")
def control_plane():
    with closing(KubeLab()) as cluster:
        cluster.up()
        yield cluster


@pytest.fixture
def lab(control_plane, add_provider):
    control_plane.provider = add_provider(control_plane.settings(), "k8s", "kubernetes")
    yield control_plane
    control_plane.tidy()


@pytest.fixture
def kube():
    with closing(Kubernetes()) as server:
        yield server


@pytest.fixture
def named(api):
    return lambda name: next(item for item in api.items("jobs?limit=1000") if item["name"] == name)


@pytest.fixture(autouse=True)
def nothing_planted_is_kept(db, caplog):
    yield
    assert_nothing_planted_is_kept(caplog)


def findings(settings):
    return [(item.level, item.text) for item in config.test_connection(KubernetesAdapter, settings)]


def test_a_nodes_rack_is_a_label(lab, poll, add_provider):
    def racks(provider):
        poll("nodes")
        return {node.name: node.rack for node in provider.nodes.all()}

    labels = {"gpu01": "topology.kubernetes.io/rack", "gpu02": "example.org/rack"}
    try:
        for node, label in labels.items():
            lab.patch(f"/api/v1/nodes/{node}", {"metadata": {"labels": {label: f"of-{node}"}}})
        assert racks(lab.provider) == {"gpu01": "of-gpu01", "gpu02": "", "gpu03": ""}
        named = add_provider(lab.settings(rack_label="example.org/rack"), "k8s", "kubernetes")
        assert racks(named) == {"gpu01": "", "gpu02": "of-gpu02", "gpu03": ""}
    finally:
        for node, label in labels.items():
            lab.patch(f"/api/v1/nodes/{node}", {"metadata": {"labels": {label: None}}})


def test_the_seeded_cluster_is_shown_and_its_waits_explained(lab, poll, api, named, browse, monkeypatch):
    monkeypatch.setattr("fleet.providers.kubernetes.client.PAGE_SIZE", 4)
    poll()
    assert [(feed.error, feed.notices) for feed in lab.provider.feeds.all() if feed.error or feed.notices] == []
    assert {job["name"]: (job["state"], job["owner"], job["gpus"]) for job in api.items("jobs")} == {
        "done-ok": ("succeeded", "alice", 1),
        "crashed": ("failed", "carol", 1),
        "train-resnet": ("running", "alice", 2),
        "too-big": ("queued", "carol", 8),
        "finetune-llm": ("running", "bob", 2),
        "over-quota": ("queued", "bob", 1),
    }
    assert named("crashed")["reason"] == "It exited with code 3"
    assert named("too-big")["reason"] == "Too big for any node: a pod asks for 8 GPUs, and the largest node has 4"
    waiting, too_big = (Job.objects.get(name=name) for name in ("over-quota", "too-big"))
    assert [(job.wait.cause, job.wait.never) for job in (waiting, too_big)] == [("quota", False), ("request", True)]
    assert waiting.reason == "Over quota: nlp has 2 of its 2 GPUs taken, and a pod needs 1 more"
    assert waiting.started_at is None
    assert any("exceeded quota: gpus" in event.message for event in waiting.provider_events)
    assert (api.quota(waiting.waits_on)["limit"], api.quota(waiting.waits_on)["used"]) == (2, 2)
    nodes = api.items("nodes")
    assert [sum(node[key] for node in nodes) for key in ("gpus_total", "gpus_allocated", "gpus_free")] == [10, 4, 6]
    client = browse("operator")
    assert "2 of 2 GPUs are used" in words(client.get(f"/jobs/{waiting.pk}/"))
    assert "nlp" in words(client.get("/quotas/"))
    log = words(client.get(f"/jobs/{named('train-resnet')['id']}/log/"))
    assert f"vision/{lab.pods('train-resnet')[0]['metadata']['name']}/main step 100" in log


def test_extend_then_stop_then_rerun(lab, poll, api, work, finish, named):
    uid = lab.submit("cycle", activeDeadlineSeconds=600)
    poll()
    assert finish(api.ask(uid, "extend", {"minutes": 30})).state == "confirmed"
    assert lab.get(f"{JOBS}/cycle")["spec"]["activeDeadlineSeconds"] == 2400

    pod = f"{PODS}/{lab.pods('cycle')[0]['metadata']['name']}"
    lab.patch(pod, {"metadata": {"annotations": {"lab/linger": "1"}}})
    asked = api.ask(uid, "stop")
    assert work(asked).state == "sent"
    wait_for(lambda: "deletionTimestamp" in lab.get(pod)["metadata"], "the pod to be told to stop")
    assert (work(asked).state, api.job(uid)["state"]) == ("sent", "stopping")
    lab.patch(pod, {"metadata": {"annotations": {"lab/linger": "0"}}})
    assert finish(asked).state == "confirmed"
    assert "Running" not in lab.phases("cycle")
    poll()
    assert api.job(uid)["state"] == "stopped"
    assert sum(node["gpus_allocated"] for node in api.items("nodes")) == 4

    rerun, name = finish(api.ask(uid, "rerun")), f"cycle-{uid[:5]}-r1"
    assert (rerun.state, rerun.new_job_id) == ("confirmed", named(name)["id"])
    wait_for(lambda: lab.phases(name) == ["Running"], "the copy to run")
    spec = lab.get(f"{JOBS}/{name}")["spec"]
    assert (spec["activeDeadlineSeconds"], spec["suspend"]) == (600, False)
    assert spec["template"]["spec"]["containers"][0]["env"] == pod_spec()["containers"][0]["env"]
    again = finish(api.ask(uid, "rerun"))
    assert (again.state, again.message) == ("failed", f"Its copy {name} has not ended. Nothing was sent.")

    poll()
    assert named(name)["owner"] == "alice"
    assert finish(api.ask(named(name)["native_id"], "rerun")).message == f"Created the Job cycle-{uid[:5]}-r2."
    assert "Running" not in lab.phases(name)


def test_a_pod_and_a_queued_job_are_stopped_by_deletion(lab, poll, api, finish):
    pod = lab.call("POST", PODS, {"metadata": {"name": "shell", "labels": {"test": "yes"}}, "spec": pod_spec()})
    uid = lab.submit("queued")
    lab.patch(f"{JOBS}/queued", {"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "main"}}})
    poll()
    for native_id in (uid, pod["metadata"]["uid"]):
        assert finish(api.ask(native_id, "stop")).state == "confirmed"
        assert api.job(native_id)["state"] == "stopped"
    assert not {"Running", "Pending"} & set(lab.phases("queued"))
    poll()
    assert (api.job(uid)["state"], api.job(uid)["actions"]) == ("stopped", [])


@pytest.fixture
def just_before_sending(monkeypatch):
    def arrange(interfere):
        plan = engine.Run._plan

        def plan_then_interfere(run):
            planned = plan(run)
            interfere()
            return planned

        monkeypatch.setattr(engine.Run, "_plan", plan_then_interfere)

    return arrange


@pytest.mark.parametrize("verb", ["stop", "extend"])
def test_a_job_of_the_same_name_made_at_the_last_moment_is_not_hit(lab, poll, api, work, just_before_sending, verb):
    uid = lab.submit("twice", activeDeadlineSeconds=600)
    poll()

    @just_before_sending
    def replace():
        lab.call("DELETE", f"{JOBS}/twice", {"propagationPolicy": "Background"})
        lab.submit("twice", until=None, activeDeadlineSeconds=600)

    action = work(api.ask(uid, verb, {"minutes": 5} if verb == "extend" else ""))
    assert action.state == "failed"
    assert "changed or replaced" in action.message
    spec = lab.get(f"{JOBS}/twice")["spec"]
    assert (spec["suspend"], spec["activeDeadlineSeconds"]) == (False, 600)


@pytest.mark.parametrize(
    ("write", "outcome"),
    [(UNRELATED_WRITE, ("confirmed", 900)), ({"spec": {"activeDeadlineSeconds": 7200}}, ("failed", 7200))],
)
def test_only_a_write_to_its_deadline_holds_up_an_extension(lab, poll, api, work, just_before_sending, write, outcome):
    uid = lab.submit("busy", activeDeadlineSeconds=600)
    poll()
    just_before_sending(lambda: lab.patch(f"{JOBS}/busy", write))
    action = work(api.ask(uid, "extend", {"minutes": 5}))
    assert (action.state, lab.get(f"{JOBS}/busy")["spec"]["activeDeadlineSeconds"]) == outcome


@pytest.mark.parametrize(
    ("write", "outcome"),
    [(UNRELATED_WRITE, ("confirmed", "Fan")), ({"spec": {"unschedulable": True}}, ("failed", None))],
)
def test_only_another_cordon_holds_up_a_cordon(lab, poll, api, work, just_before_sending, write, outcome):
    poll()
    node = "/api/v1/nodes/gpu02"
    just_before_sending(lambda: lab.patch(node, write))
    action = work(api.ask_node("gpu02", "drain", {"reason": "Fan"}))
    reason = lab.get(node)["metadata"].get("annotations", {}).get(CORDON_REASON)
    lab.patch(node, {"metadata": {"annotations": {CORDON_REASON: None}}, "spec": {"unschedulable": False}})
    assert (action.state, reason) == outcome


def test_cordon_and_uncordon(lab, poll, api, work):
    poll()
    action = work(api.ask_node("gpu02", "drain", {"reason": "ECC errors"}))
    assert (action.state, action.verb_label) == ("confirmed", "Cordon")
    assert lab.get("/api/v1/nodes/gpu02")["spec"]["unschedulable"]
    assert (api.node("gpu02")["reason"], api.node("gpu02")["gpus_free"]) == ("ECC errors", 0)
    poll("nodes")
    assert api.node("gpu02")["reason_by"] == "operator"
    for cordoned in (False, True):
        lab.patch("/api/v1/nodes/gpu02", {"spec": {"unschedulable": cordoned}})
    poll("nodes")
    assert api.node("gpu02")["reason"] == "Cordoned"  # by someone else, for a reason of their own
    assert api.node("gpu02")["reason_by"] != "operator"
    action = work(api.ask_node("gpu02", "resume"))
    assert (action.state, action.verb_label) == ("confirmed", "Uncordon")
    assert "unschedulable" not in lab.get("/api/v1/nodes/gpu02")["spec"]


def test_a_node_is_cordoned_ahead_of_maintenance_and_left_so(lab, poll, api, work):
    poll()
    planned = api.post("reservations", window(nodes=["gpu02"], cordon_minutes=90, reason="PSU")).json()
    evaluate(everything=True)
    engine.advance(Action.objects.get(verb="drain").pk)
    assert api.post(f"reservations/{planned['target_id']}/cancel").json()["state"] == "confirmed"
    poll("nodes")
    evaluate(everything=True)
    seen, shown = lab.get("/api/v1/nodes/gpu02"), api.node("gpu02")
    assert work(api.ask_node("gpu02", "resume")).state == "confirmed"
    assert seen["spec"]["unschedulable"] and seen["metadata"]["annotations"][CORDON_REASON] == "Maintenance fix: PSU"
    assert shown["reason_by"] == "Maintenance plan"


def test_gpus_are_counted_as_the_quota_controller_counts_them(lab, poll, api):
    def asking(name, gpus, **more):
        return {**pod_spec(gpus)["containers"][0], "name": name, **more}

    first = [asking("early", 2), asking("sidecar", 1, restartPolicy="Always"), asking("late", 2)]
    uid = lab.submit("sidecars", pod=pod_spec(initContainers=first), until=None)
    wait_for(lambda: lab.pods("sidecars"), "its pod")
    poll()
    assert api.job(uid)["gpus"] == 3

    def agrees():
        poll("quotas")
        return api.quota("vision/gpus/requests.nvidia.com/gpu")["used"] == 2 + 8 + 3

    wait_for(agrees, "the quota to count it")


def test_a_start_is_followed_step_by_step(lab, poll):
    uid = lab.submit("slow", {"lab/start-seconds": "900", "lab/waiting": "ImagePullBackOff"}, until=None)
    wait_for(lambda: any("containerStatuses" in pod["status"] for pod in lab.pods("slow")), "the pull")
    poll("jobs")
    job = Job.objects.get(native_id=uid)
    assert (job.state, job.reason, job.progress) == ("starting", "Its image cannot be pulled", None)
    assert [event.stage for event in job.provider_events if event.stage] == ["requested", "assigned", "pulling"]
    lab.patch(
        f"{PODS}/{lab.pods('slow')[0]['metadata']['name']}", {"metadata": {"annotations": {"lab/start-seconds": "0"}}}
    )
    wait_for(lambda: lab.phases("slow") == ["Running"], "the start")
    poll("progress")
    job.refresh_from_db()
    assert (job.state, job.reason, job.provider_events[-1].stage) == ("running", "", "ready")


def test_the_manifest_grants_no_more_than_is_needed(lab, poll, named):
    assert [text for level, text in findings(lab.settings()) if level != "ok"] == [
        "The token may not create jobs in all namespaces: where it may not, Jobs cannot be rerun.",
        "The token may not patch jobs/status in all namespaces: "
        "where it may not, an indexed Job can be rerun only as a whole.",
    ]
    assert {level for level, _ in findings(lab.settings(namespaces="vision"))} == {"ok"}
    poll()
    assert named("train-resnet")["actions"] == ["extend", "shorten", "rerun", "stop"]
    assert named("finetune-llm")["blocked_actions"]["rerun"] == (
        "gpudeck may not do this here. Use kubectl, or ask an admin to grant it the right."
    )
    reply = lab.root.get("/api/v1/secrets", headers={"Authorization": f"Bearer {lab.token}"})
    assert reply.status_code == 403


def test_a_token_for_some_namespaces(lab, add_provider, poll, api, named):
    token = lab.account("team", {"vision": ["gpudeck-read", "gpudeck-act"], "nlp": ["gpudeck-read"]})
    assert any(level == "error" and "set namespaces" in text for level, text in findings(lab.settings(token=token)))
    provider = add_provider(lab.settings(token=token, namespaces="vision, nlp"), "k8s", "kubernetes")
    poll()
    assert not api.items("providers")[0]["stale"]
    assert not provider.feeds.get(name="nodes").offered
    assert (named("train-resnet")["actions"], named("finetune-llm")["actions"]) == (["extend", "shorten", "stop"], [])
    assert named("too-big")["reason"].startswith("Waiting for 8 GPUs on one node (0/3 nodes are available")


def test_the_account_of_a_pod(lab, add_provider, poll, api, tmp_path, monkeypatch):
    monkeypatch.setattr("fleet.providers.kubernetes.client.ACCOUNT_FOLDER", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(lab.port))
    shutil.copy(lab.env["CA_FILE"], tmp_path / "ca.crt")
    (tmp_path / "token").write_text("expired")
    feed = add_provider({"in_cluster": True}, "k8s", "kubernetes").feeds.filter(name="jobs")
    poll("jobs")
    assert "refused the token" in feed.get().error
    (tmp_path / "token").write_text(lab.token)
    poll("jobs")
    assert len(api.items("jobs")) == 6


def test_which_token_files_expire(lab, add_provider, poll, tmp_path):
    def expiry(token):
        (tmp_path / "token").write_text(token)
        provider = add_provider(lab.settings(token={"file": str(tmp_path / "token")}), "k8s", "kubernetes")
        poll("jobs")
        assert provider.feeds.get(name="jobs").error == ""
        provider.refresh_from_db()
        return provider.token_expires_at

    def issue(**spec):
        request = {"spec": {"expirationSeconds": 86_400, **spec}}
        return lab.call("POST", f"{ours}/serviceaccounts/gpudeck/token", request)["status"]["token"]

    ours = "/api/v1/namespaces/gpudeck"
    assert timedelta(hours=23) < expiry(issue()) - timezone.now() <= timedelta(hours=24)

    pod = {"serviceAccountName": "gpudeck", "schedulerName": "none", "containers": [{"name": "main", "image": "x"}]}
    lab.call("POST", f"{ours}/pods", {"metadata": {"name": "gpudeck"}, "spec": pod})
    assert expiry(issue(boundObjectRef={"apiVersion": "v1", "kind": "Pod", "name": "gpudeck"})) is None  # a kubelet's

    lab.apply("kubernetes-token.yaml")
    lasting = wait_for(lambda: lab.get(f"{ours}/secrets/gpudeck-token").get("data"), "the Secret to be filled")
    assert expiry(base64.b64decode(lasting["token"]).decode()) is None


def test_public_captures(lab, samples, kube, add_provider, poll, api):
    """The real server turns their YAML into its JSON, without storing them. The stand-in then serves that."""

    def as_json(name, path):
        lines = (samples / "kubernetes" / name).read_text().splitlines()
        kept = [line for line in lines if not line.startswith(("  resourceVersion:", "  namespace:"))]
        text = "\n".join(line for line in kept if not line.startswith(("  serviceAccount", "  preemptionPolicy")))
        return lab.call("POST", path, text, "application/yaml", dryRun="All")

    kube.clear()
    kube.nodes = [as_json(f"node-{name}.yaml", "/api/v1/nodes") for name in ("a100-mig-mixed", "t4x2")]
    kube.pods = [as_json(f"pod-{name}.yaml", pods_in("gpudeck")) for name in ("one-gpu", "runai-fraction")]
    add_provider(kube.settings(), "k8s", "kubernetes")
    poll()
    expected = msgspec.json.decode((samples / "expected.json").read_bytes())
    for name in ("a100-mig-mixed", "t4x2"):
        wanted = expected[f"kubernetes/node-{name}.yaml"]
        node = lab.provider.nodes.get(name=wanted["name"])
        assert (node.gpus_total, node.gpu_models[0].removesuffix(" MIG")) == (wanted["gpu_count"], wanted["model"])
    assert [(job["name"], job["gpus"]) for job in api.items("jobs")] == [
        (expected["kubernetes/pod-one-gpu.yaml"]["name"], 1)
    ]


def test_a_token_for_one_namespace_at_another_address_is_the_same_cluster(lab, add_provider, poll, monkeypatch):
    monkeypatch.setattr("fleet.providers.kubernetes.adapter.normal_url", str)  # so that localhost is another address
    token = lab.account("twin", {"vision": ["gpudeck-read"]})
    settings = lab.settings(url=lab.env["URL"].replace("127.0.0.1", "localhost"), token=token, namespaces="vision")
    twin = add_provider(settings, "twin", "kubernetes")
    assert twin.cluster != lab.provider.cluster
    poll("nodes", "jobs")
    twin.refresh_from_db()
    assert twin.cluster == lab.provider.cluster


def test_the_finders_resources_start_on_the_model_that_it_names(lab, poll, api):
    poll("jobs", "nodes")
    place = api.items("free?minutes=30")[0]
    lab.submit("copied", pod=yaml.safe_load(place["snippet"]["text"]) | {"restartPolicy": "Never"})
    assert lab.pods("copied")[0]["spec"]["nodeName"] in place["free_on"]


def test_a_hold_is_the_askers_own_until_someone_else_suspends_the_job(lab, add_provider, poll, api, api_of, finish):
    add_provider(lab.settings(same_usernames=True), "k8s", "kubernetes")
    alice, path = api_of("researcher", "alice"), f"{JOBS}/picky"
    pod = pod_spec(2, nodeSelector={"disk": "fast"})
    uid = lab.submit("picky", until="Pending", pod=pod, activeDeadlineSeconds=3600)

    def wait():
        return Job.objects.get(native_id=uid).wait

    poll("jobs")
    assert (wait().gpus_per_node, wait().priority, wait().constrained, wait().held_by) == (2, 0, True, "")
    assert finish(alice.ask(uid, "hold")).state == "confirmed"
    assert (lab.pods("picky"), api.job(uid)["state"], wait().held_by) == ([], "queued", "owner")
    assert finish(alice.ask(uid, "shorten", {"minutes": 20})).state == "confirmed"
    assert finish(alice.ask(uid, "unhold")).state == "confirmed"
    wait_for(lambda: lab.phases("picky") == ["Pending"], "a new pod")
    assert finish(alice.ask(uid, "hold")).state == "confirmed"

    for suspend in (False, True):
        lab.patch(path, {"spec": {"suspend": suspend}})
    assert finish(alice.ask(uid, "unhold")).state == "failed"
    assert (lab.get(path)["spec"]["suspend"], wait().held_by) == (True, "operator")

    nodes = "/api/v1/nodes/" + lab.get("/api/v1/nodes")["items"][1]["metadata"]["name"]
    lab.patch(nodes, {"metadata": {"labels": {"disk": "fast"}}})
    try:
        assert finish(api.ask(uid, "unhold")).state == "confirmed"
        wait_for(lambda: "Running" in lab.phases("picky"), "the Job to run")
    finally:
        lab.patch(nodes, {"metadata": {"labels": {"disk": None}}})
    poll("jobs")
    assert "would delete its pods" in api.ask(uid, "hold").json()["detail"]
    assert finish(api.ask(uid, "shorten", {"minutes": 30})).state == "confirmed"
    job = lab.get(path)
    assert (job["spec"]["activeDeadlineSeconds"], job["status"].get("failed")) == (600, None)
    assert (lab.phases("picky"), Job.objects.get(native_id=uid).attempts.count()) == (["Running"], 1)


def test_an_indexed_job_is_a_sweep_of_its_indexes(lab, poll, api, named):
    def sweep():
        poll("jobs")
        return api.get(f"sweeps/{Job.objects.get(name='grid').sweep_id}")

    def end(index, code):
        def running():
            pods = (pod for pod in lab.pods("grid") if pod["status"]["phase"] == "Running")
            return next((pod for pod in pods if pod["metadata"]["name"].startswith(f"grid-{index}-")), None)

        wait_for(running, f"index {index} to run")
        pod, notes = running(), ENDS_NOW | {"lab/exit-code": str(code)}
        lab.patch(f"{PODS}/{pod['metadata']['name']}", {"metadata": {"annotations": notes}})
        return pod

    lab.submit("grid", completionMode="Indexed", completions=4, parallelism=1, backoffLimit=9, backoffLimitPerIndex=0)
    assert sweep()["counts"] == {"running": 1, "queued": 3}
    end(0, 0)
    failed = end(1, 3)
    end(2, 0)
    wait_for(lambda: sweep()["counts"] == {"succeeded": 2, "failed": 1, "running": 1}, "the last index")
    lab.call("DELETE", f"{PODS}/{failed['metadata']['name']}")
    end(3, 0)
    wait_for(lambda: sweep()["ended_at"], "the Job to end")
    found = sweep()
    assert (found["state"], found["counts"], found["failed_indexes"]) == ("failed", {"succeeded": 3, "failed": 1}, "1")
    assert [(it["exit_code"], it["nodes"]) for it in found["failures"]] == [(3, [failed["spec"]["nodeName"]])]
    assert (found["owner"], found["run_seconds"]["count"], named("grid")["state"]) == ("alice", 3, "failed")


def test_only_the_failed_indexes_are_rerun_and_not_on_the_bad_node(lab, poll, api, finish):
    def indexes(job):
        pods = [
            (pod["metadata"]["labels"][INDEX], pod["spec"]["nodeName"], pod["status"]["phase"]) for pod in lab.pods(job)
        ]
        return sorted(pods)

    def ends_as(job):
        """Its pods run until they are ended here."""

        def outcomes():
            for pod in lab.pods(job):
                if pod["status"]["phase"] == "Running":
                    lab.patch(f"{PODS}/{pod['metadata']['name']}", {"metadata": {"annotations": ENDS_NOW}})
            conditions = lab.get(f"{JOBS}/{job}")["status"].get("conditions", [])
            return [it["type"] for it in conditions if it["type"] in ("Complete", "Failed")]

        return wait_for(outcomes, job)[0]

    own = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["gpu03"]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [own]}}}
    spec = {
        "completionMode": "Indexed",
        "completions": 8,
        "parallelism": 4,
        "backoffLimit": 9,
        "backoffLimitPerIndex": 0,
    }
    bad, good = "gpu01", "gpu02"
    poll("nodes")
    lab.submit("scan", {"lab/bad-node": bad}, None, pod_spec(affinity=affinity), **spec)
    wait_for(lambda: lab.phases("scan") == ["Running"] * 4, "the first pods to fill both nodes")
    assert ends_as("scan") == "Failed"
    failed = [index for index, _, phase in indexes("scan") if phase == "Failed"]
    assert 2 <= len(failed) <= 6
    poll("jobs")
    sweep = Job.objects.get(name="scan").sweep
    assert rerun_preview(api, sweep)["tasks"] == len(failed)

    action = finish(rerun_failed(api, sweep, exclude_nodes=[bad]))
    assert action.state == "confirmed", action.message
    copy = Job.objects.get(pk=action.new_job_id).name
    assert ends_as(copy) == "Complete"
    assert indexes(copy) == [(index, good, "Succeeded") for index in failed]
    poll("jobs")
    made = api.get(f"actions/{action.pk}")["new_sweep_id"]
    assert api.get(f"sweeps/{made}")["counts"] == {"succeeded": len(failed)}
    assert rerun_failed(api, sweep).status_code == 409


def test_the_namespaces_with_gpus_are_projects(lab, poll, add_provider):
    def describe(text):
        lab.patch("/api/v1/namespaces/nlp", {"metadata": {"annotations": {"kubernetes.io/description": text}}})

    def listed(provider):
        assert provider.feeds.values_list("error", "notices").get(name="projects") == ("", [])
        return dict(ProjectSource.objects.filter(provider=provider, listed=True).values_list("name", "description"))

    token = lab.account("of-nlp", {"nlp": ["gpudeck-read"]})
    confined = add_provider(lab.settings(token=token, namespaces="nlp"), "confined", "kubernetes")
    describe("Language")
    try:
        poll("jobs", "projects")
    finally:
        describe(None)
    assert (listed(lab.provider), listed(confined)) == ({"vision": "", "nlp": "Language"}, {"nlp": ""})
