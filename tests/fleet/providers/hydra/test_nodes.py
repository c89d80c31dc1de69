from fleet.models import Node
from tests.fleet.providers.hydra.helpers import pick
from tests.support.readings import card

COUNTS = ("state", "gpus_total", "gpus_allocated", "gpus_free")


def test_nodes_and_their_use(hydra, connect, api):
    hydra.add_node("gpu-a", "down", "Not_Ready")
    hydra.add_node("gpu-a", "cordoned", gpuAllocated="0")["spec"] = {"unschedulable": True}
    hydra.add_node("gpu-a", "unmeasured", gpuAllocated="0", memoryUsage=0, cpuUsage=0)
    hydra.add_node("gpu-a", "uncounted", gpuTotal="0", gpuAllocated="0")
    hydra.add_node("gpu-a", "no-gpu-figures", gpuMemoryTotal="0", gpuCoreUsage=0, gpuMemoryUsage=0)
    connect("nodes", "metrics")
    nodes = {node["name"]: node for node in api.items("nodes")}
    assert {name: pick(node, *COUNTS) for name, node in nodes.items()} == {
        "gpu-a-01": ("mixed", 8, 6, 2),
        "gpu-b-01": ("idle", 8, 0, 8),
        "down": ("down", 8, 6, 0),
        "cordoned": ("drained", 8, 0, 0),
        "unmeasured": ("up", 8, None, None),
        "uncounted": ("up", 8, None, None),
        "no-gpu-figures": ("mixed", 8, 6, 2),
    }
    busy = nodes["gpu-a-01"]
    assert pick(busy, "cpus_total", "cpus_allocated", "mem_total_mib", "mem_allocated_mib") == (64, 32, 524288, 393216)
    assert pick(busy["host"], "cpu_pct", "mem_available_mib", "gpus_util_pct", "gpus_mem_pct") == (
        37.5,
        393216,
        71.2,
        64,
    )
    assert busy["gpus"][0]["model"] == "NVIDIA-A800"
    assert [nodes[name]["host"]["gpus_util_pct"] for name in ("gpu-b-01", "no-gpu-figures")] == [0, None]
    assert (nodes["down"]["host"], nodes["unmeasured"]["host"]) == (None, None)
    assert {gpu["util_pct"] for gpu in api.items("gpus")} <= {None}


def test_names_that_repeat_are_qualified_for_good(hydra, connect, poll, api):
    hydra.nodes = []
    hydra.add_node("gpu-a", "worker.example", cpuUsage=10)
    hydra.add_node("gpu-b", "worker.example", cpuUsage=90)
    connect("nodes", "metrics")
    use = {node["name"]: node["host"]["cpu_pct"] for node in api.items("nodes")}
    assert use == {"gpu-a/worker-example": 10, "gpu-b/worker-example": 90}
    del hydra.nodes[0]
    poll("nodes")
    assert [node["name"] for node in api.items("nodes")] == ["gpu-b/worker-example"]


def test_names_that_differ_after_the_first_dot_meet_the_sites_exporter(hydra, connect, poll, api, measure):
    hydra.nodes = []
    names = ("cn-hangzhou.i-aaa111", "cn-hangzhou.i-bbb222")
    for name, use in zip(names, (10, 90), strict=True):
        hydra.add_node("gpu-a", name, cpuUsage=use, gpuTotal="1", gpuAllocated="0")
    provider = connect("nodes", site="hpc")
    provider.facts["repeated_names"] = ["cn-hangzhou"]  # as release 0.1.0 left it
    provider.save()
    poll("nodes", "metrics")
    measure({names[0]: [card(0, xid=0)], names[1]: [card(0, xid=79, uuid="GPU-b")]})
    found = {node["name"]: (node["host"]["cpu_pct"], node["gpus_free"]) for node in api.items("nodes")}
    assert found == {names[0]: (10, 1), names[1]: (90, 0)}


def test_a_node_that_gets_its_own_name_back_leaves_its_past_on_the_retired_one(hydra, connect, poll, api, browse):
    hydra.nodes = []
    hydra.add_node("gpu-a", "gpu-a/worker-a", cpuUsage=10)  # what release 0.1.0 called worker.a
    connect("nodes", "metrics")
    old = api.node("gpu-a/worker-a")["id"]
    hydra.nodes[0]["metadata"]["name"] = "worker.a"
    poll("nodes", "metrics")
    assert [node["id"] for node in api.items("nodes?state=retired")] == [old]
    assert Node.objects.get(pk=old).machine.host["cpu_pct"] == 10
    assert "CPU" in browse("viewer").get(f"/nodes/{old}/").text


def test_an_unreadable_node_stays(hydra, connect, poll, api):
    hydra.add_node("gpu-b", "gpu-a-01")
    provider = connect("nodes")
    hydra.nodes[0]["status"]["gpuTotal"] = str(2**40)
    poll("nodes")
    assert "Skipped a record" in provider.feeds.get(name="nodes").notices[0]
    assert api.node("gpu-a/gpu-a-01")["gpus_total"] == 8


def test_a_taint_that_bars_pods_leaves_no_gpu_free(hydra, connect, api):
    taints = {
        "evicting": ("maintenance", "NoExecute"),
        "closed": ("team", "NoSchedule"),
        "reluctant": ("team", "PreferNoSchedule"),
        "for-gpus": ("nvidia.com/gpu", "NoSchedule"),
        "tolerated": ("sku", "NoSchedule"),
    }
    hydra.nodes = []
    for name, (key, effect) in taints.items():
        hydra.add_node("gpu-a", name)["spec"] = {"taints": [{"key": key, "value": "A", "effect": effect}]}
    connect("nodes", tolerated_taints="sku, other")
    assert {node["name"]: pick(node, "state", "gpus_free") for node in api.items("nodes")} == {
        **dict.fromkeys(("evicting", "closed"), ("reserved", 0)),
        **dict.fromkeys(("reluctant", "for-gpus", "tolerated"), ("mixed", 2)),
    }
    assert api.node("closed")["reason"] == "Tainted team=A:NoSchedule"
