from datetime import datetime, timedelta

from fleet.models import Node
from tests.standins.mswarm import NODE
from tests.support.web import words


def test_gpus_are_free_only_while_a_slot_is(node, poll, api, browse):
    def shown():
        poll("nodes")
        listed = api.node(NODE)
        return [listed[name] for name in ("state", "gpus_total", "gpus_allocated", "gpus_free")]

    assert shown() == ["allocated", 4, 2, 0]
    node.slots = 3
    node.add("new")
    node.start("new")
    assert shown() == ["mixed", 4, 3, 1]
    page = words(browse("viewer").get(f"/nodes/{api.node(NODE)['id']}/"))
    assert "1 of 3" in page and "16 to 31 GB" in page
    node.corrupt()
    shown()
    assert {gpu["state"] for gpu in Node.objects.get().gpus} == {"unknown"}


def test_slots_and_usage_are_quotas(node, poll, api, browse):
    assert (api.quota("slots")["limit"], api.quota("slots")["used"]) == (1, 1)
    node.clock = datetime.fromisoformat(node.jobs["render"]["job"]["started_at"]) + timedelta(seconds=29)
    node.finish("render", "failed")
    poll("quotas")
    assert (api.quota("gpu_seconds")["used"], api.quota("gpu_seconds")["unlimited"]) == (60, True)
    assert (api.quota("slots")["used"], api.quota("jobs")["details"]) == (0, {"Failed": "1"})
    assert "GPU time since the node started" in words(browse("viewer").get("/quotas/"))


def test_a_slow_probe_leaves_the_gpus_unknown(node, poll, api):
    node.slow_probe = True
    poll("nodes")
    shown = api.node(NODE)
    assert [shown[name] for name in ("gpus_total", "gpus_allocated", "gpus_free")] == [None] * 3
    assert "CUDA" not in shown["details"]
    node.slow_probe = False
    poll("nodes")
    assert api.node(NODE)["gpus_total"] == 4
