"""The map of nodes, and the links to it: a count, its picture and its list agree."""

import html
import re
from collections import Counter

import pytest

from fleet.models import Node
from fleet.providers.settings import SettingsError
from tests.fleet.providers.slurm.records import reservation
from tests.support.fake_slurm import node, partition
from tests.support.readings import card
from tests.support.web import form_values, words


@pytest.fixture
def fleet(slurm, provider, poll):
    """gpu01 has 2 of its 4 A100s free, and gpu02 all 4."""
    slurm.nodes += [
        node("mixed", gres="gpu:a100:2,gpu:t4:2", used="gpu:a100:2(IDX:0-1)", partitions=["gpu", "shut"]),
        node("mig", gres="gpu:a100_1g.10gb:7", used=""),
        node("off", "IDLE+DRAIN", gres="gpu:t4:2", used=""),
        node("cpu", "DOWN", gres="", used=""),
    ]
    slurm.partitions.append(partition("shut", state="DOWN"))
    poll("nodes")


def cells(markup):
    return Counter(re.findall(r'<i class="gpu (\w+)[^"]*" title', markup))


def drawn_groups(page):
    """Each group's stated free and total, having checked them against its cells, and each tile's count too."""
    found = {}
    for markup in page.text.split('id="node-list"')[0].split('class="node-group"')[1:]:
        title, free, total = re.search(
            r"<h3>(?:<a [^>]*>)?([^<]*).*?>(\d+|\W)</b> free of (\d+)", markup, re.S
        ).groups()
        found[title] = (int(free) if free.isdigit() else None, int(total))
        assert (cells(markup)["free"], cells(markup).total()) == (found[title][0] or 0, int(total))
        for tile in markup.split('class="tile ')[1:]:
            assert re.findall(r">(\d+) free<", tile) in ([], [str(cells(tile)["free"])])
    return found


def names(api, query):
    return sorted(item["name"] for item in api.items(f"nodes?{query}"))


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("model", {"A100": (6, 10), "A100 1g.10gb": (7, 7), "T4": (2, 4)}),
        ("partition", {"gpu": (15, 21), "shut": (0, 4)}),
        ("rack", {"Rack not known": (15, 21)}),
    ],
)
def test_groups_count_what_they_draw(fleet, browse, api, by, expected):
    assert drawn_groups(browse("viewer").get(f"/nodes/?group={by}")) == expected
    listed = api.items(f"nodes/groups?by={by}")
    assert {it["name"] or "Rack not known": (it["gpus_free"], it["gpus_total"]) for it in listed} == expected


def test_gpus_that_are_counted_but_not_named_are_not_drawn_as_unknown(provider, measure, browse):
    measure({"gpu01": [card(index) for index in range(4)]})
    Node.objects.update(indexed=False)
    viewer = browse("viewer")
    page = viewer.get("/nodes/")
    assert (drawn_groups(page), cells(page.text)) == ({"A100": (6, 8)}, {"free": 6, "allocated": 2})
    assert "GPU 0" not in page.text and ">2 free<" in page.text
    assert ">2 free<" not in viewer.get("/nodes/?colour=health").text
    own = viewer.get(f"/nodes/{Node.objects.current().get(name='gpu01').pk}/")
    assert "2 free of 4" in words(own) and cells(own.text) == {"free": 2, "allocated": 2}
    assert 'class="gpu unknown"' not in own.text


def test_totals_cover_the_nodes_of_other_pages(fleet, browse, monkeypatch):
    monkeypatch.setattr("dashboard.views.nodes.PAGE_SIZE", 2)
    viewer = browse("viewer")
    page = viewer.get("/nodes/")
    assert "A100 6 free of 10 1 of 3 nodes gpu01" in words(page)
    assert "T4 2 free of 4 2 nodes · 2 GPUs unavailable" in words(page)
    link = html.unescape(re.search(r'href="(\?[^"]*)">T4<', page.text)[1])
    assert drawn_groups(viewer.get(f"/nodes/{link}"))["T4"] == (2, 4)


@pytest.mark.both_databases
@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("state=unavailable", ["off"]),
        ("state=free", ["gpu01", "gpu02", "mig", "mixed"]),
        ("pool=A100", ["gpu01", "gpu02", "mixed"]),
        ("model=A100", ["gpu01", "gpu02", "mig", "mixed"]),
        ("pool=A100&state=free", ["gpu01", "gpu02"]),
        ("partition=shut&state=free", []),
        ("partition=shut&state=unavailable", ["mixed"]),
    ],
)
def test_filters_list_the_nodes_behind_a_count(fleet, api, query, expected):
    assert names(api, query) == expected


def test_unavailable_is_the_overviews_figure_for_each_person(fleet, slurm, poll, browse, api_of):
    slurm.reservations = [reservation(users="alice")]
    poll("nodes")
    for name, count, nodes in (("alice", 2, ["off"]), ("bob", 6, ["gpu02", "off"])):
        client = browse("researcher", name)
        assert f"Unavailable GPUs {count} " in words(client.get("/"))
        assert cells(client.get("/nodes/?state=unavailable").text)["unavailable"] == count
        assert names(api_of("researcher", name), "state=unavailable") == nodes


def test_a_node_with_some_unknown_gpus_is_listed_for_those_surely_free(provider, slurm, poll, browse):
    slurm.nodes = [node("gpu02", "IDLE+RESERVED", used="gpu:a100:2(IDX:0-1)", alloc_cpus=8)]
    slurm.reservations = [reservation(cores={"gpu02": "0-1"}, tres="cpu=2,gres/gpu=1", users="alice")]
    poll("nodes")
    page = browse("viewer").get("/nodes/?state=free")
    assert drawn_groups(page) == {"A100": (1, 4)} and "at least 1" in words(page)


def test_nothing_is_free_at_a_stale_provider(provider, slurm, poll, browse, api):
    slurm.overrides[".*"] = (500, b"")
    poll("nodes")
    assert drawn_groups(browse("viewer").get("/nodes/")) == {"A100": (None, 8)}
    assert names(api, "state=free") == []


def test_racks_come_from_the_admin_before_the_provider(slurm, add_provider, poll, browse, api):
    slurm.nodes = [
        node("a", features=["ib", "rack-10"]),
        node("b", features="ib,rack-9"),  # before Slurm 23.02
        node("c", features=["rack-1", "rack-2"]),
        node("D1", features=["rack-9"]),
        node("rack-7-node-1"),
    ]
    add_provider(slurm.settings())
    poll()
    assert "An admin can list" in words(browse("viewer").get("/nodes/?group=rack"))
    assert "under Racks" in words(browse("admin").get("/nodes/?group=rack"))
    add_provider(slurm.settings(rack_feature="rack-", racks={"<Hall> 2": "d[1-2]"}))
    poll()
    assert [item["rack"] for item in api.items("nodes")] == ["10", "9", None, "<Hall> 2", None]
    page = browse("viewer").get("/nodes/?group=rack")
    assert list(drawn_groups(page)) == ["9", "10", "&lt;Hall&gt; 2", "Rack not known"]
    assert names(api, "rack=9") == ["b"]


def test_racks_are_set_in_the_providers_form(provider, browse, api):
    admin, address = browse("admin"), f"/providers/{provider.pk}/"
    typed = {"racks": "A1: gpu01\r\n\r\nA2: gpu[02-04], x\r\n", "save": "1"}
    assert admin.post(address, form_values(admin.get(address)) | typed).status_code == 302
    assert [item["rack"] for item in api.items("nodes")] == ["A1", "A2"]
    assert "A2: gpu[02-04], x</textarea>" in admin.get(address).text


@pytest.mark.parametrize(
    ("racks", "problem"),
    [
        ("gpu[01-04]", "is not a rack's name, a colon and its nodes"),
        ("A1:", "is not a rack's name"),
        ("A1: gpu[01-04", "unbalanced brackets"),
        ("A1: gpu[01-04]\nA2: GPU04", "gpu04 is in both A1 and A2"),
        ("A1: n[1-999999]", "more than 100,000"),
        ({"a:b": "n1"}, "cannot hold a colon"),
        ({"A1": 7}, "as text"),
    ],
)
def test_racks_that_cannot_be_read_are_refused(add_provider, slurm, racks, problem):
    with pytest.raises(SettingsError, match=problem):
        add_provider(slurm.settings(racks=racks))
