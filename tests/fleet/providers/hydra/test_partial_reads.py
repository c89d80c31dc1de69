"""Replies that look complete, and are not."""

import re

import pytest

from tests.support.stored import everything

EMPTY, NOT_FOUND = (200, {}), (404, {"id": "USER-NOT_FOUND"})
FEEDS = ("jobs", "servings", "prepulls", "nodes", "quotas", "storages")


@pytest.mark.parametrize(
    ("route", "reply"),
    [
        ("/workspaces$", EMPTY),
        ("/clusters$", EMPTY),
        ("/clusters$", (200, {"items": [{"name": "gpu-b"}]})),
        ("/(jobs|model-serving|prepulls|nodes|workspace-quotas)$", EMPTY),
        ("/(jobs|model-serving|filesstorages|nodes)$", (200, {"id": "SYSTEM-ERROR", "message": "no database"})),
        ("/workspaces/7/", NOT_FOUND),
        ("/gpu-b/nodes$", (403, {"code": 7})),
    ],
)
def test_nothing_is_taken_for_gone(hydra, connect, poll, route, reply):
    connect(*FEEDS)
    before = everything()
    hydra.fault = lambda request: re.search(route, request.path) and reply
    # Nothing tells a storage that a list of clusters hides from one that was deleted.
    poll(*(FEEDS[:-1] if "items" in reply[1] else FEEDS))
    assert everything() == before


def test_a_later_page_with_nothing_on_it(hydra, connect, poll):
    hydra.largest_page = 1
    hydra.add_node("gpu-a", "gpu-a-02")
    connect("nodes")
    before = everything()
    hydra.fault = lambda request: request.param("page") == "2" and EMPTY
    poll("nodes")
    assert everything() == before


def test_a_cluster_that_was_removed_takes_its_nodes_with_it(hydra, connect, poll, api):
    provider = connect("nodes")
    del hydra.clusters["gpu-b"]
    poll("nodes")
    assert [node["name"] for node in api.items("nodes")] == ["gpu-a-01"]
    assert provider.feeds.get(name="nodes").status == "current"


def test_a_record_that_names_an_unknown_cluster_is_unreadable_and_not_gone(hydra, connect, poll):
    provider = connect("prepulls", "storages")
    before = everything()
    odd = (200, {"items": [{"name": "datasets", "cluster": "no such"}]})
    hydra.fault = lambda request: request.path.endswith("/7/filesstorages") and odd
    poll("prepulls", "storages")
    assert everything() == before
    assert "Skipped a record" in provider.feeds.get(name="prepulls").notices[0]
