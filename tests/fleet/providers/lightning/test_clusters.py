import pytest

from fleet.providers.lightning import schemas
from tests.standins.lightning import ago, error

READINGS = ("util_pct", "mem_used_mib", "mem_total_mib", "temp_c", "power_w")


def standing(api):
    return {node["name"]: (node["state"], node["gpus_allocated"], node["gpus_free"]) for node in api.items("nodes")}


def readings(api, node="gpu-node-1"):
    return [tuple(gpu[name] for name in READINGS) for gpu in api.items(f"gpus?node={node}")]


@pytest.mark.parametrize(
    ("allocated", "each"),
    [(0, ("idle", 0, 2)), (4, ("allocated", 2, 0)), *((count, ("up", None, None)) for count in (1, 3, 9, None))],
)
def test_gpus_are_free_only_where_the_count_says_so(cloud, poll, api, allocated, each):
    cloud.allocated["cl-1"] = allocated
    poll("nodes")
    assert standing(api) == {"gpu-node-1": each, "gpu-node-2": each}


def test_a_lone_node_takes_the_count_and_deleted_ones_are_left_out(cloud, poll, api):
    cloud.clusters["cl-1"][1]["deletedAt"] = ago(days=1)
    poll("nodes")
    assert standing(api) == {"gpu-node-1": ("mixed", 1, 1)}


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ({"unschedulable": True}, ("drained", 0, 0)),
        ({"kubeletFailure": True}, ("down", 0, 0)),
        ({"numUnschedulableGpus": 1}, ("idle", 0, 1)),
        (None, ("unknown", None, None)),
    ],
)
def test_a_troubled_or_silent_node_offers_less(cloud, poll, api, sample, expected):
    cloud.allocated["cl-1"] = 0
    cloud.node_use["gpu-node-2"] = sample and cloud.node_sample() | sample
    poll("nodes")
    assert standing(api) == {"gpu-node-1": ("idle", 0, 2), "gpu-node-2": expected}


def test_each_gpu_is_read_and_a_failing_node_stops_no_other(cloud, poll, api):
    cloud.fault = lambda request: error(500, "boom") if request.path.endswith("gpu-node-2") else None
    poll("nodes", "metrics")
    assert readings(api) == [(97, 61_200, 81_500, 71, 640), (0, 0, 81_500, 33, 70)]
    assert readings(api, "gpu-node-2") == [(None,) * 5] * 2
    assert "gpu-node-2" in cloud.feed("metrics").notices[0]


def test_figures_of_an_unsettled_scale_stay_unknown(cloud, poll, api):
    other = {"perGpuUtil": {"0": 0.97, "1": 0}, "perGpuMemUsed": {"0": 60, "1": 0}, "perGpuMemFree": {"0": 20, "1": 80}}
    cloud.node_use = {name: sample | other for name, sample in cloud.node_use.items()}
    poll("nodes", "metrics")
    assert readings(api) == [(None, None, None, 71, 640), (0, None, None, 33, 70)]


def test_units_are_taken_only_from_values_that_settle_them():
    assert schemas.card_memory(2**30, 81_559 * 2**20) == (1024, 81_559)
    assert [schemas.card_memory(1, round(size * 1.048576)) for size in schemas.CARD_MIB] == [
        (None, None)
    ] * 9  # megabytes
    assert (schemas.watts(300), schemas.watts(300_000)) == (300, None)
    assert (schemas.quantity_mib("2Gi"), schemas.quantity_mib("2048")) == (2048, None)


def test_nodes_of_one_name_in_two_clusters(cloud, poll, api):
    cloud.clusters["cl-2"] = [cloud.node("gpu-node-1")]
    poll("nodes", "metrics")
    assert set(standing(api)) == {"gpu-node-1@cl-1", "gpu-node-1@cl-2", "gpu-node-2"}
    assert readings(api, "gpu-node-1@cl-2")[0][0] == 97
    cloud.clusters["cl-1"][0]["deletedAt"] = ago(minutes=1)
    poll("nodes", "metrics")
    assert set(standing(api)) == {"gpu-node-1@cl-2", "gpu-node-2"}  # the bare name has the other's history


def test_names_that_differ_after_the_first_dot_stay_as_they_are(cloud, poll, api):
    names = {"cn-hangzhou.i-aaa111", "cn-hangzhou.i-bbb222"}
    cloud.clusters["cl-1"] = [cloud.node(name) for name in sorted(names)]
    poll("nodes", "metrics")
    assert set(standing(api)) == names
    assert [len(readings(api, name)) for name in names] == [2, 2]


@pytest.mark.parametrize("status", [403, 404])
def test_optional_routes_that_do_not_answer(cloud, poll, api, status):
    optional = ("k8s-clusters", "incidents", "system-metrics", "billing")
    cloud.projects = {key: project | {"balance": None} for key, project in cloud.projects.items()}
    cloud.fault = lambda request: error(status, "no") if any(word in request.path for word in optional) else None
    poll("jobs")
    poll()
    assert [feed.name for feed in cloud.provider.feeds.all() if feed.status != "not offered"] == ["jobs"]
    assert not api.items("providers")[0]["stale"]


def test_nodes_and_incidents_go_when_their_routes_do(cloud, poll, api):
    def incidents():
        cloud.provider.refresh_from_db()
        return [(each.title, each.critical) for each in cloud.provider.offline_adapter().incidents()]

    poll()
    assert incidents() == [("Slow storage", True)]
    cloud.incidents = None
    del cloud.clusters["cl-1"]
    poll()
    assert (incidents(), standing(api), api.items("providers")[0]["stale"]) == ([], {}, False)


def test_a_balance_has_no_currency_and_no_limit(cloud, poll, api):
    cloud.fault = lambda request: error(403, "no") if "prj_01/billing" in request.path else None
    poll("quotas")
    shown = [(each["subject"], each["remaining"], each["unit"], each["limit"]) for each in api.items("quotas")]
    assert sorted(shown) == [("speech", 0, None, None), ("vision", 212.4, None, None)]
