"""Storing a poll's readings, and a backfill."""

import time
from datetime import UTC, datetime

import pytest

from fleet.db import rewrite
from fleet.metrics import frames, history
from fleet.models import Chunk, Machine, Provider, Series
from fleet.providers.reports import HostReading, Metrics, MetricsHistory, NodeReading
from tests.support.readings import card, store_report

START = datetime(2026, 1, 1, 2, 3, 4, 567, tzinfo=UTC)


def stored(series, tier):
    return history.read([series], tier, 0, int(time.time()))[series.pk]


def test_backfill_reaches_the_charts_and_changes_nothing_else(measure, browse, api):
    measure({"n1": [card(0, 40.0)]})
    moments = [datetime.fromtimestamp(int(time.time()) - 7200 - 60 * n, UTC) for n in range(30)]
    past = [NodeReading(node="n1", source="n1", at=at, gpus=(card(0, 70.0, xid=79),)) for at in moments]
    store_report(Provider.objects.get(), MetricsHistory(readings=past), moments[0])
    assert [(gpu["util_pct"], gpu["faults"]) for gpu in api.items("gpus")] == [(40, [])]
    for path in ("/", f"/nodes/{api.node('n1')['id']}/"):
        [line] = browse("viewer").get(f"{path}?range=6h").context["history"]["charts"][0].lines
        assert set(line.means) == {None, 70, 40}
    assert Chunk.objects.count() < 20


def test_two_providers_that_read_a_machine_in_the_same_second_both_keep_their_history(measure):
    measure({}, name="gpus")
    measure({}, name="hosts")
    at = datetime.now(UTC)
    for name, part in [("hosts", {"host": HostReading(cpu_pct=25.0)}), ("gpus", {"gpus": (card(0, 70.0),)})]:
        reading = NodeReading(node="n1", source=name, at=at, **part)
        store_report(Provider.objects.get(name=name), Metrics(readings=[reading]), at)
    [frame] = stored(Series.objects.get(machine__key="n1"), history.RAW).values()
    assert frames.known(frame) == [25, 70, 60, 60, 300]


def test_a_source_that_replaces_another_does_not_backfill_the_fleets_power_a_second_time(measure, browse):
    measure({"n1": [card(0)]}, ago=1800, name="old")
    measure({"n1": [card(0)]}, name="new")
    moments = [datetime.fromtimestamp(int(time.time()) - ago, UTC) for ago in (1800, 3000)]
    past = [NodeReading(node="n1", source="n1", at=at, gpus=(card(0),)) for at in moments]
    store_report(Provider.objects.get(name="new"), MetricsHistory(readings=past), moments[0])
    [power] = browse("viewer").get("/?range=1h").context["history"]["charts"][1].lines
    assert list(filter(None, power.means)) == pytest.approx([0.3] * 3)


def test_readings_go_on_after_the_clock_is_set_back(measure, api):
    measure({"n1": [card(0, 0.0)]}, ago=-3600)
    measure({"n1": [card(0, 80.0)]})
    assert [gpu["util_pct"] for gpu in api.items("gpus")] == [80]


@pytest.mark.both_databases
@pytest.mark.django_db
def test_rewritten_rows_equal_saved_ones():
    text = "%s ' \" \\ é \u2028 null"
    values = {"gpus": [{"a": 0.1, "b": text}], "host": None, "gpus_at": START, "host_at": None, "gpus_error": text}
    first, untouched, last = (Machine.objects.create(key=key, host={}, host_at=START) for key in "abc")
    series = Series.objects.create(machine=first)
    rewrite(Machine, list(values), [(machine.pk, *values.values()) for machine in (last, first)])
    rewrite(Series, ["pending"], [(series.pk, bytes(range(256)))])
    assert list(Machine.objects.exclude(pk=untouched.pk).values(*values)) == [values, values]
    assert Machine.objects.filter(gpus_at=START, host__isnull=True).count() == 2
    assert bytes(Series.objects.get().pending) == bytes(range(256))
