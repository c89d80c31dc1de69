"""Which names mean one machine."""

import json
from contextlib import closing

import pytest
from django.utils import timezone

from fleet.models import Feed, Machine, Provider
from fleet.providers.reports import HostReading, Metrics, NodeReading
from tests.fleet.machines import FIRST, SECOND, use
from tests.support.fake_slurm import node
from tests.support.loopback import LoopbackServer, send
from tests.support.readings import card, store_report


@pytest.fixture
def schedule(slurm, provider, poll):
    def run(*names):
        slurm.jobs, slurm.nodes = [], [node(name, gres="gpu:a100:1") for name in names]
        poll("nodes", "jobs")

    return run


@pytest.mark.parametrize("scheduled", [True, False])
@pytest.mark.both_databases
def test_nodes_that_differ_after_the_first_dot_have_their_own_readings_and_faults(schedule, measure, api, scheduled):
    schedule(*[FIRST, SECOND] * scheduled)
    measure({FIRST: [card(0, 90, xid=0)], SECOND: [card(0, 0, xid=79, uuid="GPU-b")]})
    assert use(api) == {FIRST: 90, SECOND: 0}
    assert [(gpu["node"], gpu["health"]) for gpu in api.items(f"gpus?node={SECOND}")] == [(SECOND, "fault")]
    assert [len(api.items(f"faults?node={name}")) for name in (FIRST, SECOND)] == [0, 1]
    assert [api.node(name)["gpus_free"] for name in (FIRST, SECOND)] == [1 if scheduled else None, 0]


@pytest.mark.parametrize(
    ("listed", "read", "expected"),
    [
        (["gpu01"], ["GPU01.example.org"], {"gpu01": 1}),
        (["gpu01.example.org"], ["gpu01"], {"gpu01.example.org": 1}),
        (["gpu01.internal"], ["gpu01.example.org"], {"gpu01.internal": 1}),
        ([FIRST, SECOND], [SECOND], {FIRST: None, SECOND: 1}),
        (["n.east", "n.west"], ["n.west.example.org", "n.east.example.org"], {"n.west": 1, "n.east": 2}),
        (["n", "n.west"], ["n.west", "n"], {"n.west": 1, "n": 2}),
        (["n"], ["n.east", "n.west"], {"n": None, "n.east": 1, "n.west": 2}),
        (["n.east", "n.west"], ["n"], {"n": 1, "n.east": None, "n.west": None}),
    ],
)
def test_names_meet_only_where_that_is_unambiguous(schedule, measure, api, listed, read, expected):
    schedule(*listed)
    measure({name: [card(0, util)] for util, name in enumerate(read, start=1)})
    assert use(api) == expected


def test_a_machines_gpus_and_host_may_come_under_different_domains(schedule, measure, api):
    schedule("gpu01")
    measure({})
    now = timezone.now()
    gpus = NodeReading(node="gpu01.ib.example.org", source="dcgm", at=now, gpus=(card(0),))
    host = NodeReading(node="gpu01.example.org", source="host", at=now, host=HostReading(load1=2))
    store_report(Provider.objects.get(name="gpus"), Metrics(readings=[host, gpus]), now)
    assert (use(api), api.node("gpu01")["host"]["load1"]) == ({"gpu01": 90}, 2)


def test_namesakes_keep_their_machines_as_they_come_and_go(schedule, measure, api):
    third = "cn-hangzhou.i-ccc333"
    for ago, names in enumerate([[FIRST], [FIRST, SECOND], [SECOND], [third], [FIRST, third]]):
        schedule(*names)
        measure({name: [card(0, int(name[-1]), uuid=name)] for name in names}, ago=10 - ago)
        assert use(api) == {name: int(name[-1]) for name in names}
    assert [(machine.name, machine.cards[0].uuid) for machine in Machine.objects.order_by("pk")] == [
        (name, name) for name in (FIRST, SECOND, third)
    ]


def test_a_namesake_whose_target_fails_does_not_take_the_others_readings(measure, api):
    measure({FIRST: [card(0, 1)], SECOND: [card(0, 2)]}, ago=5)
    measure({SECOND: [card(0, 3)]}, failing=[FIRST])
    assert [(gpu["node"], gpu["util_pct"], gpu["stale"]) for gpu in api.items("gpus")] == [
        (FIRST, 1, True),
        (SECOND, 3, False),
    ]


def test_field_input_29(samples, add_provider, poll, api):
    replies = json.loads((samples / "field" / "29-dotted-node-names.json").read_text())

    def respond(handler):
        handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        reply = replies.get(handler.path.partition("?")[0].replace("/namespaces/ml/", "/"))
        send(handler, 200 if reply else 404, reply.encode() if isinstance(reply, str) else reply or {})

    with closing(LoopbackServer(respond)) as server:
        add_provider({"url": server.url, "token": "any"}, "k8s", "kubernetes")
        add_provider({"targets": [f"{server.url}/{name}/metrics" for name in "ab"], "site": "k8s"}, "gpus", "exporter")
        poll("nodes", "jobs", "metrics")
    assert [(gpu["node"], gpu["util_pct"], gpu["workloads"], gpu["health"]) for gpu in api.items("gpus")] == [
        (FIRST, 90, ["ml/busy"], "ok"),
        (SECOND, 0, [], "fault"),
    ]
    assert api.node(SECOND)["gpus_free"] == 0
    assert Feed.objects.get(name="metrics").notices == []
    assert not Feed.objects.filter(failures__gt=0).exists()
    assert [(job["name"], job["nodes"]) for job in api.items("jobs")] == [("busy", [FIRST])]


def test_the_only_node_of_a_pool_does_not_pass_its_machine_to_its_replacement(schedule, measure, api):
    schedule(FIRST)
    measure({FIRST: [card(index, uuid=f"GPU-a{index}") for index in range(2)]}, ago=5)
    schedule(SECOND)
    measure({SECOND: [card(0, 2, uuid="GPU-b")]})
    assert (use(api), api.items("faults"), api.node(SECOND)["gpus_free"]) == ({SECOND: 2}, [], 1)
    assert list(Machine.objects.order_by("pk").values_list("name", flat=True)) == [FIRST, SECOND]


def test_namesakes_that_first_answer_one_after_the_other_keep_their_own_faults(measure, api):
    measure({FIRST: [card(0, 1, uuid="GPU-a", xid=79)]}, ago=5, failing=[SECOND])
    measure({SECOND: [card(0, 2, uuid="GPU-b", xid=0)]}, failing=[FIRST])
    assert use(api) == {FIRST: 1, SECOND: 2}
    assert [len(api.items(f"faults?open=true&node={name}")) for name in (FIRST, SECOND)] == [1, 0]


@pytest.mark.parametrize(("name", "uuid"), [("gpu01.new.org", "GPU-0"), ("gpu01.old.org", "GPU-x"), ("gpu01", "GPU-x")])
def test_a_machine_outlasts_a_new_domain_or_a_new_card(measure, name, uuid):
    measure({"gpu01.old.org": [card(0)]}, ago=5)
    measure({name: [card(0, uuid=uuid)]})
    assert Machine.objects.get().cards[0].uuid == uuid


@pytest.mark.both_databases
def test_a_filter_by_a_whole_name_leaves_out_longer_ones(schedule, measure, api):
    schedule("n", "n.west")
    measure({"n": [card(0, xid=0)], "n.west": [card(0, xid=79, uuid="GPU-b")]})
    assert [len(api.items(f"faults?node={name}")) for name in ("n", "n.west")] == [0, 1]
