import pytest

from tests.fleet.providers.dhbw.helpers import STUDIO

FEEDS = ("nodes", "machines")


@pytest.fixture
def feeds():
    return FEEDS


def test_free_gpus_are_not_invented(uni, api):
    def figures(name):
        node = api.node(name)
        return [node[key] for key in ("state", "gpus_total", "gpus_allocated", "gpus_free")]

    assert figures("gpu-01") == ["up", 2, None, None]
    assert figures("gpu-02") == ["drained", 2, None, 0]
    assert figures("gpu-03") == ["down", 2, None, 0]
    node = api.node("gpu-01")
    assert (node["mem_total_mib"], node["cpus_total"], node["partitions"]) == (31949, 8, ["general-medium"])
    assert node["details"]["Memory of each GPU"] == "12 GB"


@pytest.mark.parametrize(
    ("change", "state"),
    [
        ({}, "up"),
        ({"busy": True}, "reserved"),
        ({"enabled": False}, "maintenance"),
        ({"state": "ohne Rückmeldung"}, "down"),
        ({"state": "wartet auf Freigabe"}, "unknown"),
        ({"last_seen": None}, "unknown"),
    ],
)
def test_a_machines_state(cloud, connect, api, change, state):
    cloud.machines["C02A"] |= change
    connect()
    assert api.node(STUDIO)["state"] == state


def test_each_feed_retires_only_its_own_and_none_that_is_unreadable(cloud, uni, api, poll):
    del cloud.nodes["gpu-02"]
    cloud.nodes["gpu-03"]["gpus"] = 10**9
    cloud.machines["C02A"]["name"] = 7
    poll(*FEEDS)
    assert {node["name"] for node in api.items("nodes")} == {"gpu-01", "gpu-03", STUDIO, "studio (C02B)"}
