from datetime import UTC, datetime, timedelta
from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.db import connection, transaction

from dashboard.tasks import prune
from fleet import config
from fleet.actions.targets import NodeTargets
from fleet.models import Node, NodeInterval
from fleet.node_intervals import node_models, nodes_added
from fleet.polling.engine import Poll, prepare_writer
from fleet.providers.reports import GpuReport, GpuState, Metrics, NodeListing, NodeReading, NodeReport, NodeState
from tests.support.readings import card

START = datetime(2026, 3, 1, tzinfo=UTC)


def at(second):
    return START + timedelta(seconds=second)


def node(state="idle", models=("a100",) * 4, name="n1", **fields):
    gpus = tuple(GpuReport(index, model, GpuState.FREE) for index, model in enumerate(models))
    return NodeReport(name=name, state=NodeState(state), gpus=gpus, **fields)


def store(provider, second, report):
    feed = provider.feeds.get(name="metrics" if isinstance(report, Metrics) else "nodes")
    write = prepare_writer(Poll(provider, feed, None, at(second)), report)
    with transaction.atomic():
        provider.feeds.filter(pk=feed.pk).update(succeeded_at=at(second))
        write()


def see(provider, second, *nodes, **caveats):
    store(provider, second, NodeListing(nodes=list(nodes), **caveats))


def spans(provider, *columns, name="n1"):
    rows = provider.node_intervals.filter(node=name).order_by("started_at", "pk")
    return [
        (*(moment and (moment - START).total_seconds() for moment in row[:2]), *row[2:])
        for row in rows.values_list("started_at", "ended_at", *(columns or ["condition"]))
    ]


@pytest.fixture
def add(add_provider):
    settings = {"url": "http://127.0.0.1:9", "user": "gpudeck", "token": "unused", "site": "hpc", "interval": 15}
    return lambda name: add_provider(settings, name)


@pytest.fixture
def hpc(add):
    return add("hpc")


@pytest.fixture
def archive(monkeypatch):
    def run(provider, second, archived=True):
        with monkeypatch.context() as patch:
            patch.setattr("django.utils.timezone.now", lambda: at(second))
            config.set_archived(provider, archived)

    return run


@pytest.mark.both_databases
def test_a_change_opens_an_interval_and_jobs_do_not(hpc):
    reports = [
        node(reason_at=at(-999)),
        node("allocated"),
        node("draining", reason="fan"),
        node("drained", reason="fan"),
        node("drained", reason="PSU"),
        node("down", ["a100"] * 3),
        node("reserved", ["h100"] * 3),
    ]
    for step, report in enumerate(reports):
        see(hpc, step * 10, report)
    see(hpc, 70)
    assert spans(hpc, "condition", "reason", "gpus", "model") == [
        (0, 20, "in service", "", 4, "a100"),
        (20, 40, "drained", "fan", 4, "a100"),
        (40, 50, "drained", "PSU", 4, "a100"),
        (50, 60, "down", "", 3, "a100"),
        (60, 70, "reserved", "", 3, "h100"),
    ]


def test_slices_count_as_their_share_and_uncounted_gpus_are_not_zero(hpc):
    see(hpc, 0, node(models=["a30", *["a30_2g.12gb"] * 3]), node(name="n2", models=(), gpus_counted=False))
    assert spans(hpc, "model", "slots", "gpus") == [(0, None, "a30", 1, 1), (0, None, "a30_2g.12gb", 3, 1.5)]
    assert spans(hpc, "gpus", name="n2") == [(0, None, None)]


@pytest.mark.both_databases
@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (node(), [(15, 900, "not known"), (900, None, "in service")]),
        (node("down"), [(15, 900, "not known"), (900, None, "down")]),
        (node("down", reason_at=at(500)), [(15, 500, "not known"), (500, None, "down")]),
        (node("down", reason_at=at(5)), [(15, None, "down")]),
        (node("down", reason_at=at(9999)), [(15, 900, "not known"), (900, None, "down")]),
        (node(name="other"), [(15, 900, "not known")]),
    ],
)
def test_a_gap_is_not_known_except_as_the_provider_dates_it(hpc, after, expected):
    see(hpc, 0, node())
    see(hpc, 15, node())
    assert NodeInterval.objects.with_known_until().get().known_until == at(15)
    see(hpc, 900, after)
    assert spans(hpc) == [(0, 15, "in service"), *expected]


@pytest.mark.parametrize("caveat", [{"complete": False}, {"unreadable": {"n1"}}])
def test_a_node_that_a_poll_missed_is_not_known(hpc, caveat):
    for second in range(0, 75, 15):
        missed = second in (30, 45)
        see(hpc, second, node(name="n2"), *([] if missed else [node()]), **(caveat if missed else {}))
    assert spans(hpc) == [(0, 15, "in service"), (15, 60, "not known"), (60, None, "in service")]
    assert spans(hpc, name="n2") == [(0, None, "in service")]


def test_what_an_action_sees_does_not_bridge_a_gap(hpc):
    see(hpc, 0, node())
    see(hpc, 15, node())
    NodeTargets().store(hpc, SimpleNamespace(nodes=[node("drained")]), at(500))
    see(hpc, 900, node("drained"))
    assert [span for span in spans(hpc) if span[2] != "not known"] == [
        (0, 15, "in service"),
        (500, 500, "drained"),
        (900, None, "drained"),
    ]


def test_archived_time_is_not_known_once_the_node_is_back(hpc, archive):
    see(hpc, 0, node())
    see(hpc, 15, node())
    archive(hpc, 300)
    assert spans(hpc) == [(0, 15, "in service"), (15, 300, "not known")]
    archive(hpc, 800, False)
    see(hpc, 900, node())
    assert spans(hpc, "condition", "duplicate")[2:] == [
        (300, 900, "not known", False),
        (900, None, "in service", False),
    ]


@pytest.mark.both_databases
def test_a_machine_counts_once_as_providers_come_and_go(hpc, add, archive):
    second = add("second")
    see(hpc, 0, node())
    see(second, 10, node())
    archive(hpc, 20)
    live = spans(hpc, "duplicate"), spans(second, "duplicate")
    assert live == ([(0, 20, False)], [(10, 20, True), (20, None, False)])

    NodeInterval.objects.all().delete()
    import_module("fleet.migrations.0010_node_intervals").backfill(apps, SimpleNamespace(connection=connection))
    assert (spans(hpc, "duplicate"), spans(second, "duplicate")) == live

    archive(hpc, 90, False)
    for moment in (40, 70, 100):
        see(second, moment, node())
    see(hpc, 100, node())
    counted = [[span[:2] for span in spans(each, "duplicate") if not span[2]] for each in (hpc, second)]
    assert counted == [[(0, 20), (100, None)], [(20, 100)]]


def test_nodes_made_from_readings_count_until_a_scheduler_knows_them(hpc, add_provider):
    exporter = add_provider({"targets": ["http://127.0.0.1:9/metrics"], "site": "hpc"}, "gpus", "exporter")
    for second in (0, 30, 900):
        store(exporter, second, Metrics(readings=[NodeReading(node="n1", source="n1", at=at(second), gpus=(card(0),))]))
    see(hpc, 910, node())
    assert spans(exporter, "condition", "duplicate") == [
        (0, 30, "in service", False),
        (30, 900, "not known", False),
        (900, 910, "in service", False),
        (910, None, "in service", True),
    ]


@pytest.mark.both_databases
def test_the_models_that_a_node_had(hpc, django_assert_num_queries):
    see(hpc, 0, node(models=()))
    see(hpc, 10, node())
    see(hpc, 20, node("down", ()))
    see(hpc, 30, node(models=["h100", "l4"]))
    see(hpc, 40, node("down", ["h100", "l4"]))
    with django_assert_num_queries(1):
        models = node_models(hpc.pk, ["n1", "absent"])
        found = [models("n1", at(second)) for second in (-5, 10, 29, 30, 999)]
    assert found == [{"a100"}] * 3 + [{"h100", "l4"}] * 2 and models("absent", START) == set()


def test_first_models_are_announced_once_the_site_is_linked(hpc, add):
    heard = []

    def hear(provider, names, **signal):
        heard.append(
            (provider.name, names, provider.nodes.get().duplicate, node_models(provider.pk, names)("n1", START))
        )

    nodes_added.connect(hear)
    for second, models in enumerate([(), ["a100"], (), ["h100"]]):
        see(hpc, second, node(models=models))
    see(add("second"), 5, node())
    nodes_added.disconnect(hear)
    assert heard == [("hpc", ["n1"], False, {"a100"}), ("second", ["n1"], True, {"a100"})]


def test_intervals_outlive_their_node_for_ten_years_but_not_their_provider(hpc, monkeypatch):
    see(hpc, 0, node(), node(name="n2"))
    see(hpc, 15, node())
    left = []
    for years in (9, 11):
        monkeypatch.setattr("django.utils.timezone.now", lambda years=years: START + timedelta(days=365 * years))
        prune()
        left.append(sorted(NodeInterval.objects.values_list("node", flat=True)))
    assert (left, Node.objects.count()) == ([["n1", "n2"], ["n1"]], 1)
    hpc.delete()
    assert not NodeInterval.objects.exists()
