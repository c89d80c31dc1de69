import pytest

from tests.fleet.providers.lightning.helpers import node_states, readings
from tests.standins.lightning import ago


@pytest.mark.parametrize(
    ("allocated", "each"),
    [(0, ("idle", 0, 2)), (4, ("allocated", 2, 0)), *((count, ("up", None, None)) for count in (1, 3, 9, None))],
)
def test_gpus_are_free_only_where_the_count_says_so(cloud, poll, api, allocated, each):
    cloud.allocated["cl-1"] = allocated
    poll("nodes")
    assert node_states(api) == {"gpu-node-1": each, "gpu-node-2": each}


def test_a_lone_node_takes_the_count_and_deleted_ones_are_left_out(cloud, poll, api):
    cloud.clusters["cl-1"][1]["deletedAt"] = ago(days=1)
    poll("nodes")
    assert node_states(api) == {"gpu-node-1": ("mixed", 1, 1)}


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
    assert node_states(api) == {"gpu-node-1": ("idle", 0, 2), "gpu-node-2": expected}


def test_nodes_of_one_name_in_two_clusters(cloud, poll, api):
    cloud.clusters["cl-2"] = [cloud.node("gpu-node-1")]
    poll("nodes", "metrics")
    assert set(node_states(api)) == {"gpu-node-1@cl-1", "gpu-node-1@cl-2", "gpu-node-2"}
    assert readings(api, "gpu-node-1@cl-2")[0][0] == 97
    cloud.clusters["cl-1"][0]["deletedAt"] = ago(minutes=1)
    poll("nodes", "metrics")
    assert set(node_states(api)) == {"gpu-node-1@cl-2", "gpu-node-2"}  # the bare name has the other's history


def test_names_that_differ_after_the_first_dot_stay_as_they_are(cloud, poll, api):
    names = {"cn-hangzhou.i-aaa111", "cn-hangzhou.i-bbb222"}
    cloud.clusters["cl-1"] = [cloud.node(name) for name in sorted(names)]
    poll("nodes", "metrics")
    assert set(node_states(api)) == names
    assert [len(readings(api, name)) for name in names] == [2, 2]
