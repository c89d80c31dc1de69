"""Replies that look complete, and are not."""

import re

import pytest

from tests.standins.lightning import error
from tests.support.stored import everything

EMPTY = (200, {})


@pytest.mark.parametrize(
    ("route", "reply"),
    [
        ("/memberships$", EMPTY),
        ("/(jobs|all|clusters)$", EMPTY),
        ("/(jobs|all|nodes)$", (200, {"code": 14, "message": "upstream unavailable"})),
        ("/nodes$", (200, {"nodes": None})),
        ("/(prj_02/|jobs/all)", error(404, "Not Found")),
        ("/(clusters$|cl-1/)", error(403, "no")),
    ],
)
def test_nothing_is_taken_for_gone(cloud, poll, route, reply):
    cloud.projects["prj_02"]["balance"] = 5
    poll("jobs", "nodes", "quotas")
    before = everything()
    cloud.projects["prj_02"]["balance"] = None
    cloud.fault = lambda request: re.search(route, request.path) and reply
    poll("jobs", "nodes", "quotas")
    assert everything() == before


def test_the_nodes_of_a_cluster_that_refuses_are_unknown(cloud, poll, api):
    cloud.clusters["cl-2"] = [cloud.node("other")]
    cloud.node_use["other"] = cloud.node_sample()
    cloud.allocated = {"cl-1": 0, "cl-2": 0}
    poll("nodes")
    cloud.fault = lambda request: "/cl-2/" in request.path and error(404, "Not Found")
    poll("nodes")
    assert [(api.node(name)["state"], api.node(name)["gpus_free"]) for name in ("gpu-node-1", "other")] == [
        ("idle", 2),
        ("unknown", None),
    ]
    assert "Cluster cl-2 cannot be listed" in cloud.feed("nodes").notices[0]
