"""Paging and filtering of the API's lists."""

from collections import Counter

import pytest
from django.utils import timezone

from fleet.models import Machine
from jobs.models import Job
from tests.support.campus import populate
from tests.support.fake_slurm import node
from tests.support.readings import card

pytestmark = pytest.mark.usefixtures("provider")


def test_the_api_pages_through_everything_once(slurm, poll, api):
    populate(slurm)
    poll()
    seen, cursor = [], ""
    while cursor is not None:
        reply = api.get(f"jobs?limit=40&cursor={cursor}")
        seen, cursor = seen + [item["id"] for item in reply["items"]], reply["next"]
    assert seen == list(Job.objects.order_by("-pk").values_list("pk", flat=True))


@pytest.mark.parametrize("query", ["limit=0", "limit=1001", "cursor=x", "cursor=" + "9" * 30, "state=flying"])
def test_the_api_names_a_bad_parameter(query, api):
    response = api.client.get(f"/api/v1/jobs?{query}")
    assert response.status_code == 422 and query.partition("=")[0] in response.json()["detail"]


@pytest.mark.both_databases
def test_gpus_of_unknown_health_are_found_beyond_the_first_nodes(api, slurm, poll, measure, monkeypatch):
    slurm.nodes = [node(name) for name in ("a", "all", "stale", "silent", "short", "unread", "z")]
    poll("nodes")
    well = [card(index, xid=0) for index in range(4)]
    measure({"a": well, "all": well, "stale": well, "silent": [*well[:3], card(3)], "short": well[:3], "z": well})
    Machine.objects.filter(key="stale").update(gpus_until=timezone.now())
    wanted = [gpu for gpu in api.items("gpus") if gpu["health"] == "unknown"]
    assert Counter(gpu["node"] for gpu in wanted) == {"stale": 4, "silent": 1, "short": 1, "unread": 4}
    monkeypatch.setattr("dashboard.api.nodes.NODES_AT_FIRST", 1)
    assert api.items("gpus?health=unknown") == wanted
