import pytest

from tests.standins.dhbw import ago

WHY = {"reason": "fan"}
STUDIO = "studio (C02A)"


def test_free_gpus_are_not_invented(uni, api):
    def figures(name):
        return [api.node(name)[key] for key in ("state", "gpus_total", "gpus_allocated", "gpus_free")]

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
    poll()
    assert {node["name"] for node in api.items("nodes")} == {"gpu-01", "gpu-03", STUDIO, "studio (C02B)"}


def test_put_back_restores_what_take_out_found(cloud, uni, api, work, poll):
    # Changed since the last poll, so only the action's own read can know it.
    assignment = cloud.nodes["gpu-01"]["assignment"] | {"pool": "lab", "weight": 3}
    cloud.nodes["gpu-01"]["assignment"] = assignment
    action = work(api.ask_node("gpu-01", "drain", WHY))
    assert (action.state, action.verb_label, api.node("gpu-01")["state"]) == ("confirmed", "Take out", "drained")
    poll()
    action = work(api.ask_node("gpu-01", "resume"))
    assert (action.state, action.verb_label, api.node("gpu-01")["state"]) == ("confirmed", "Put back", "up")
    assert cloud.nodes["gpu-01"]["assignment"] == assignment


def test_put_back_prefers_an_assignment_seen_since_take_out(cloud, uni, api, work, poll):
    work(api.ask_node("gpu-01", "drain", WHY))
    cloud.nodes["gpu-01"]["assignment"] = {"pool": "lab", "tier": "large"}
    poll("nodes")
    del cloud.nodes["gpu-01"]["assignment"]
    poll("nodes")
    assert work(api.ask_node("gpu-01", "resume")).state == "confirmed"
    assert cloud.nodes["gpu-01"]["assignment"] == {"pool": "lab", "tier": "large"}


def test_put_back_asks_where_nothing_is_known(cloud, uni, api, work):
    assert api.ask_node("gpu-02", "resume").status_code == 422
    assert work(api.ask_node("gpu-02", "resume", {"params": {"assignment": "lab/large"}})).state == "confirmed"
    assert cloud.nodes["gpu-02"]["assignment"] == {"pool": "lab", "tier": "large"}


def test_a_node_whose_time_is_over_is_not_put_back_unasked(cloud, connect, api, work):
    cloud.nodes["gpu-01"]["assignment"]["available_until"] = ago(days=1)
    connect()
    assert api.node("gpu-01")["state"] == "drained"
    work(api.ask_node("gpu-01", "drain", WHY))
    assert api.ask_node("gpu-01", "resume").status_code == 422
    work(api.ask_node("gpu-01", "resume", {"params": {"assignment": "general/medium"}}))
    assert cloud.nodes["gpu-01"]["assignment"] == {"pool": "general", "tier": "medium"}


def test_block_hits_one_of_two_machines_with_one_name(cloud, uni, api, work):
    action = work(api.ask_node(STUDIO, "drain", WHY))
    assert (action.state, action.verb_label, api.node(STUDIO)["state"]) == ("confirmed", "Block", "drained")
    action = work(api.ask_node(STUDIO, "resume"))
    assert (action.state, action.verb_label, api.node(STUDIO)["state"]) == ("confirmed", "Unblock", "up")
    assert [request.path for request in cloud.writes] == ["/v1/fleet/C02A/block", "/v1/fleet/C02A/unblock"]


@pytest.mark.parametrize("name", ["gpu-01", STUDIO])
def test_an_answer_with_no_effect_confirms_nothing(cloud, uni, api, work, name):
    cloud.fault = lambda request: None if request.method == "GET" else (200, {})
    assert work(api.ask_node(name, "drain", WHY)).state == "sent"
