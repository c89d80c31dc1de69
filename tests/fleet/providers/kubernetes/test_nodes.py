import pytest

from fleet.models import Node
from fleet.polling import rounds
from fleet.providers.kubernetes.schemas import quantity
from jobs.models import Job
from tests.fleet.providers.kubernetes.helpers import SLICE
from tests.support import kube_objects as make
from tests.support.kube_objects import GPU


def states(name="gpu01"):
    return [gpu["state"] for gpu in Node.objects.get(name=name).gpus]


def tainted(key, effect="NoSchedule"):
    return lambda kube: kube.nodes[0]["spec"].update(taints=[{"key": key, "effect": effect}])


def reporting(*conditions):
    return lambda kube: kube.nodes[0]["status"].update(conditions=list(conditions))


def test_suffixes_on_any_resource(kube, connect):
    odd = {GPU: "2k", "cpu": "7500m", "memory": "1073741824000m"}
    assert [quantity(text) for text in (*odd.values(), "12e2", "1E", "1.5Gi")] == [
        2000,
        7.5,
        2**30,
        1200,
        10**18,
        3 * 2**29,
    ]
    kube.nodes.append(make.node("odd", odd))
    kube.add_pod("greedy", odd, node=None)
    provider = connect()
    node = Node.objects.get(name="odd")
    assert (node.mem_total_mib, node.cpus_total, node.gpus_total) == (1024, 8, None)
    assert node.details[GPU] == "0 of 2,000 units in use, on an unknown number of GPUs"
    assert "odd offers more units" in provider.feeds.get(name="nodes").notices[0]
    assert Job.objects.get(name="greedy").gpus == 2000


@pytest.mark.parametrize(
    ("taken", "expected"),
    [(0, ["idle", 2, 0, 2]), (1, ["mixed", 2, 1, 1]), (3, ["mixed", 2, 2, 0]), (8, ["allocated", 2, 2, 0])],
)
def test_shares_are_not_cards(kube, connect, api, taken, expected):
    kube.nodes.append(make.node("sliced", {GPU: "8"}, {"gpu.count": "2", "gpu.replicas": "4"}))
    kube.add_pod("sharer", {GPU: str(taken)}, node="sliced")
    connect()
    node = api.node("sliced")
    assert [node[name] for name in ("state", "gpus_total", "gpus_allocated", "gpus_free")] == expected
    assert Node.objects.get(name="sliced").details[GPU] == f"{taken} of 8 shares in use, on 2 GPUs"
    assert [job.gpus for job in Job.objects.filter(name="sharer")] == [min(taken, 2)] * bool(taken)


@pytest.mark.parametrize(
    ("resources", "labels", "models"),
    [
        ({GPU: "2", SLICE: "14"}, {"gpu.count": "4", "gpu.product": "A100"}, ["A100"] * 2 + ["A100 MIG"] * 2),
        ({SLICE: "7", "nvidia.com/mig-3g.20gb": "2"}, {}, ["MIG"] * 2),
        ({GPU: "14"}, {"gpu.count": "14", "gpu.product": "A100-40GB-MIG-1g.5gb"}, ["A100-40GB MIG"] * 2),
        ({GPU: "8"}, {"gpu.count": "8", "gpu.product": "A100-40GB-MIG-1g.10gb"}, ["A100-40GB MIG"] * 2),
        ({GPU: "0", f"{GPU}.shared": "8"}, {"gpu.replicas": "4", "gpu.product": "T4"}, ["T4"] * 2),
        ({GPU: "8"}, {"gpu.count": "2"}, [""] * 2),
        ({"amd.com/gpu": "3"}, {}, [""] * 3),
    ],
)
def test_the_cards_behind_a_nodes_resources(kube, connect, resources, labels, models):
    kube.nodes.append(make.node("other", resources, labels))
    connect()
    assert [(gpu["model"], gpu["state"]) for gpu in Node.objects.get(name="other").gpus] == [
        (m, "free") for m in models
    ]


def test_resource_names_and_the_owner_label_are_settings(kube, connect, api):
    kube.nodes.append(make.node("gaudi", {"habana.ai/gaudi": "8"}))
    kube.add_pod("hpu", {"habana.ai/gaudi": "2"}, node="gaudi", annotations={"example.org/user": "dana@example.org"})
    connect(gpu_resources="habana.ai/*", owner_label="example.org/user")
    assert [(job["name"], job["owner"], job["gpus"]) for job in api.items("jobs")] == [("hpu", "dana@example.org", 2)]
    assert [(node["name"], node["gpus_free"]) for node in api.items("nodes")] == [("gaudi", 6)]


@pytest.mark.parametrize(
    ("change", "state", "why"),
    [
        (tainted(GPU), "mixed", ""),
        (tainted("sku"), "mixed", ""),
        (tainted("team", "PreferNoSchedule"), "mixed", ""),
        (tainted("team"), "reserved", "tolerate its taints"),
        (reporting(make.condition("Ready", "Unknown")), "down", "not ready"),
        (reporting(), "unknown", "not known"),
        (reporting(make.condition("Ready"), make.condition("DiskPressure")), "mixed", "DiskPressure"),
        (lambda kube: kube.add_pod("hog", {"cpu": "31950m"}), "mixed", "No CPU"),
        (lambda kube: kube.add_pod("hog", {"memory": "256Gi"}), "mixed", "No memory"),
        (lambda kube: make.finish(kube.add_pod("done", {"cpu": "32", GPU: "1"}), 0, 9), "mixed", ""),
        (lambda kube: kube.nodes[0]["status"]["allocatable"].update(pods="2"), "mixed", "No room"),
        (lambda kube: kube.nodes[0]["status"]["allocatable"].update({GPU: "3"}), "allocated", "device plugin"),
    ],
)
def test_a_gpu_is_free_only_if_a_pod_could_get_it(kube, connect, change, state, why):
    change(kube)
    connect(tolerated_taints="sku")
    node = Node.objects.get()
    assert (node.state, node.gpus_allocated, node.gpus_free, node.indexed) == (state, 3, 0 if why else 1, False)
    assert why in node.unavailable


def test_cards_whose_device_plugin_is_down_are_kept(kube, connect):
    kube.nodes.append(make.node("broken", {GPU: "0"}, {"gpu.count": "2"}))
    kube.nodes.append(make.node("cpu-only", {}))
    connect()
    assert (states("broken"), Node.objects.count()) == (["unavailable"] * 2, 2)


def test_pods_of_other_namespaces_count_or_else_nothing_is_free(kube, connect, poll, api):
    kube.add_pod("theirs", namespace="nlp")
    connect(namespaces="vision")
    assert (len(api.items("jobs")), api.node("gpu01")["gpus_free"]) == (2, 0)
    kube.denied.add(("list pods", "nlp"))
    poll("nodes")
    assert (states(), api.node("gpu01")["gpus_free"]) == (["allocated"] * 3 + ["unknown"], None)


def test_an_unreadable_pod_makes_its_node_unknown(kube, connect, api):
    kube.corrupt()
    connect()
    assert api.node("gpu01")["gpus_free"] is None


def test_the_rack_is_the_label_that_the_admin_names(kube, connect):
    kube.nodes[0]["metadata"]["labels"]["example.org/rack"] = "B7"
    connect()
    assert Node.objects.get(name="gpu01").rack == ""
    connect(rack_label="example.org/rack")
    assert Node.objects.get(name="gpu01").rack == "B7"


@pytest.mark.parametrize("namespaces", [{}, {"namespaces": "vision"}])
def test_nodes_that_follow_the_jobs_count_every_unfinished_pod(kube, add_provider, namespaces):
    kube.nodes.append(make.node("shared", {GPU: "8"}))
    kube.pods += [make.pod("ours", node="shared"), make.pod("theirs", node="shared", namespace="nlp")]
    kube.pods.append(make.pod("done", node="shared"))
    kube.pods[-1]["status"]["phase"] = "Succeeded"
    provider = add_provider(kube.settings(**namespaces), "k8s", "kubernetes")
    rounds.poll_due(provider.feeds.get(name="jobs").pk)
    assert states("shared").count("allocated") == 2
