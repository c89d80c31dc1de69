"""What holds a waiting workload, and holding and shortening a Job."""

import pytest

from fleet.polling.engine import online_adapter
from fleet.providers.base import Order
from fleet.providers.errors import ProviderError
from tests.fleet.providers.kubernetes.helpers import SLICE, job
from tests.support import kube_objects as make
from tests.support.kube_objects import GPU

QUEUE = {"kueue.x-k8s.io/queue-name": "gpus"}


def unplaced(kube, name="next", reason="Unschedulable", verdict=f"0/1 nodes: 1 Insufficient {GPU}.", **spec):
    kube.jobs.append(its_job := make.job(name, **spec))
    kube.pods.append(pod := make.pod_of(its_job, node=None))
    pod["status"]["conditions"] = [make.condition("PodScheduled", "False", reason=reason, message=verdict)]
    return its_job, pod


def plan(provider, name, verb, privileged=True, **params):
    adapter = online_adapter(provider, 10)
    return adapter.plan_job(Order(verb, params, "", privileged), adapter.read_job(job(name).as_report()))


def test_causes(kube, connect):
    unplaced(kube, "full")
    unplaced(kube, "cordoned", verdict="0/1 nodes: 1 node(s) were unschedulable.")
    unplaced(kube, "tainted", verdict="0/1 nodes: 1 node(s) had untolerated taint.")
    unplaced(kube, "huge", gpus=5)
    kube.events.append(make.event(unplaced(kube, "awaited", gpus=5)[1], "TriggeredScaleUp", "pod triggered scale-up"))
    unplaced(kube, "no-pool")[1]["spec"]["containers"] = [make.container({SLICE: "1"})]
    unplaced(kube, "gated", "SchedulingGated")
    unplaced(kube, "admitted", "SchedulingGated")[0]["metadata"]["labels"] |= QUEUE
    kube.jobs += [make.job("paused", suspend=True), make.job("over", 6), make.job("far-over", 9)]
    kube.jobs.append(make.job("queued", suspend=True))
    kube.jobs[-1]["metadata"]["labels"] |= QUEUE
    connect()
    expected = {
        **dict.fromkeys(("full", "awaited"), ("resources", False, "")),
        **dict.fromkeys(("cordoned", "no-pool"), ("nodes", False, "")),
        **dict.fromkeys(("tainted", "admitted", "queued"), ("other", False, "")),
        **dict.fromkeys(("gated", "paused"), ("held", False, "operator")),
        "huge": ("request", True, ""),
        "over": ("quota", False, ""),
        "far-over": ("quota", True, ""),
    }
    assert {name: (job(name).wait.cause, job(name).wait.never, job(name).wait.held_by) for name in expected} == expected
    assert [name for name in expected if job(name).wait.node_coming] == ["awaited"]
    assert job().wait is None


def test_the_request(kube, connect):
    _, pod = unplaced(kube, gpus=2, parallelism=3, completions=3)
    pod["spec"] |= {"priority": -10, "affinity": {}, "volumes": [{"emptyDir": {}}]}
    pod["spec"]["containers"][0]["resources"]["requests"] = {"cpu": "1500m", "memory": "2Gi"}
    unplaced(kube, "apart")[1]["spec"]["affinity"] = {"podAntiAffinity": {}}
    connect()
    wait = job("next").wait
    assert (wait.gpus_per_node, wait.max_nodes, wait.cpus, wait.mem_mib, wait.priority) == (2, 3, 5, 6144, -10)
    assert (wait.constrained, job("apart").wait.constrained) == (False, True)
    assert (wait.in_parts, job("apart").wait.in_parts) == (True, False)


def test_a_pod_waits_for_the_model_of_the_nodes_that_it_selects(kube, connect, api, work):
    for name, model in (("l4", "NVIDIA-L4"), ("h200", "NVIDIA-H200")):
        kube.nodes.append(make.node(name, {GPU: "4"}, {"gpu.product": model, "gpu.count": "4", "new": "yes"}))
    selectors = {"picky": {f"{GPU}.product": "NVIDIA-H200"}, "either": {"nvidia.com/new": "yes"}, "lost": {"a": "b"}}
    for name, selector in selectors.items():
        its_job, pod = unplaced(kube, name)
        pod["spec"]["nodeSelector"] = its_job["spec"]["template"]["spec"]["nodeSelector"] = selector
    connect()
    assert work(api.ask(job("picky").native_id, "hold")).state == "confirmed"  # which reads no node
    assert [job(name).gpu_model for name in selectors] == ["NVIDIA-H200", "", ""]


def test_only_a_waiting_job_that_nothing_else_steers_can_be_held_or_released(kube, connect, api):
    unplaced(kube)
    unplaced(kube, "gated", "SchedulingGated")
    kube.jobs += [make.job("paused", suspend=True), make.job("queued", suspend=True)]
    kube.jobs[-1]["metadata"]["labels"] |= QUEUE
    connect()
    offered = {item["name"]: {"hold", "unhold"} & set(item["actions"]) for item in api.items("jobs")}
    assert {name: verbs for name, verbs in offered.items() if verbs} == {"next": {"hold"}, "paused": {"unhold"}}


def test_an_operator_takes_a_hold_over_and_the_owner_cannot_take_it_back(kube, connect, api, api_of, work):
    uid = unplaced(kube)[0]["metadata"]["uid"]
    provider = connect()
    assert work(api_of("researcher", "alice").ask(uid, "hold")).state == "confirmed"
    assert job("next").wait.held_by == "owner"
    assert work(api.ask(uid, "hold")).state == "confirmed"
    for verb in ("hold", "unhold"):
        with pytest.raises(ProviderError, match="Only an operator"):
            plan(provider, "next", verb, privileged=False)
    assert work(api.ask(uid, "unhold")).state == "confirmed"
    assert (job("next").state, job("next").wait.held_by) == ("queued", "")


def test_a_hold_is_not_offered_again_once_a_pod_has_a_node(kube, connect):
    its_job, pod = unplaced(kube)
    ready = plan(connect(), "next", "hold")
    pod["spec"]["nodeName"], its_job["metadata"]["resourceVersion"] = "gpu01", "2"
    with pytest.raises(ProviderError, match="changed"):
        ready.send()
    assert pod in kube.pods and "suspend" not in its_job["spec"]


@pytest.mark.parametrize("outcome", ["succeeded", "failed"])
def test_an_owner_gains_no_time_by_holding_a_job_that_has_run(outcome, kube, connect):
    unplaced(kube, completions=5, activeDeadlineSeconds=7200)[0]["status"][outcome] = 1
    provider = connect()
    with pytest.raises(ProviderError, match="start its time limit afresh"):
        plan(provider, "next", "hold", privileged=False)
    plan(provider, "next", "hold").send()
    assert kube.jobs[-1]["spec"]["suspend"]


def test_a_job_keeps_a_minute_of_the_time_that_its_wait_has_not_used(kube, connect):
    its_job, _ = unplaced(kube, age=3000, activeDeadlineSeconds=7200)
    provider = connect()
    with pytest.raises(ProviderError, match="must keep a minute"):
        plan(provider, "next", "shorten", minutes=70)
    plan(provider, "next", "shorten", minutes=10).send()
    assert its_job["spec"]["activeDeadlineSeconds"] == 6600
