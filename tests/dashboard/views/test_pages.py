"""The overview and the lists of jobs and nodes."""

import re

import pytest

from fleet import capacity
from fleet.models import Node
from tests.dashboard.pages import live_paths
from tests.support.fake_slurm import job, node, partition
from tests.support.readings import card

pytestmark = pytest.mark.usefixtures("provider")


def test_free_gpus_by_model_and_partition(slurm, poll, browse):
    slurm.partitions = [partition("gpu"), partition("short"), partition("closed", state="DOWN")]
    slurm.nodes = [
        node("a", "MIXED", used="gpu:a100:1(IDX:0)", partitions=["gpu", "short"]),
        node("b", partitions=["gpu", "closed"]),
        node("c", "IDLE+DRAIN"),
        node("d", gres="gpu:h100:8,gpu:a100:1", used="gpu:0"),
    ]
    poll("nodes")
    a100, h100 = browse("viewer").get("/").context["pools"]
    assert [(pool.model, pool.free, pool.most_on_one_node, pool.total) for pool in (a100, h100)] == [
        ("a100", 8, 4, 13),
        ("h100", 8, 8, 8),
    ]
    assert {part.partition: part.free for part in a100.partitions.values()} == {"gpu": 8, "short": 3, "closed": 0}


def test_pools_of_alike_nodes_are_those_of_the_nodes_one_by_one(slurm, poll, measure):
    slurm.nodes += [node(f"n{number}", partitions=["gpu", "short"][: 1 + number % 2]) for number in range(6)]
    poll("nodes")
    measure({"n0": [card(0, remap_failed=True), card(1), card(2), card(3)]})
    (pool,) = capacity.fleet_pools(frozenset())
    assert [pool] == capacity.pools(Node.objects.current(), ()) and (pool.free, pool.unavailable) == (29, 1)


@pytest.mark.both_databases
@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("", "123"),
        ("state=all", "1234"),
        ("state=ended", "4"),
        ("state=queued", "3"),
        ("q=LLAMA+bob", "2"),
        ("q=gpu02", "2"),
        ("q=3", "3"),
        ("mine=1&state=all", "134"),
        ("gpu=1", "12"),
        ("node=gpu01&state=all", "14"),
        ("provider=other", ""),
    ],
)
def test_pages_and_api_share_their_filters(query, wanted, slurm, poll, browse, api_of):
    slurm.jobs += [job(2, name="llama", user_name="bob", node="gpu02"), job(3, "PENDING", gpus=0), job(4, "FAILED")]
    poll("jobs")
    shown = browse("researcher", "alice").get(f"/jobs/?{query}").context["page"].rows
    assert "".join(sorted(item.native_id for item in shown)) == wanted
    listed = api_of("researcher", "alice").items(f"jobs?state=active&{query}")
    assert "".join(sorted(item["native_id"] for item in listed)) == wanted


@pytest.mark.both_databases
@pytest.mark.parametrize("query", ["page=-1", "page=" + "9" * 40, "sort=password", "state=x", "q=%00", "q=%ff%25"])
def test_odd_addresses_break_no_page(query, browse):
    admin = browse("admin")
    statuses = {admin.get(f"{path}?{query}").status_code for path in live_paths()}
    assert statuses == {400 if "%00" in query else 200}


def test_the_grid_has_a_cell_for_each_gpu(browse):
    cells = re.findall(r'<i class="gpu (\w+)" title', browse("viewer").get("/nodes/").text)
    assert cells == ["allocated"] * 2 + ["free"] * 6
