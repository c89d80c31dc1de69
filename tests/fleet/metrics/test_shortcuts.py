"""What makes a poll cheap to store gives the same results as the plain way."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet.db import rewrite
from fleet.metrics import frames
from fleet.metrics.health import FaultDetector
from fleet.models import Machine, Series
from fleet.providers.reports import GpuReading

START = datetime(2026, 1, 1, 2, 3, 4, 567, tzinfo=UTC)
SIGNALS = {
    "uuid": [None, "a", "b"],
    "xid": [None, 0, 31, 48],
    "xid_counts": [None, {}, {48: 1}],
    "throttle": [None, 0, 0x4, 0x8, 0x20],
    "ecc_uncorrected": [None, 0, 1],
    "remap_pending": [None, True],
    "remapped_rows": [None, 0, 1],
    "count": [1, 2],
    "provider": [1, 2],
}

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
changes = st.sampled_from([(name, value) for name, values in SIGNALS.items() for value in values])


def examined(steps, method):
    """The machine's memory and faults after each poll."""
    machine, faults, at, states = Machine(), [], START, []
    signals = {"count": 2, "provider": 1, "xid": 48, "throttle": 0}
    for (name, value), polls, cleared in steps:
        signals[name] = value
        own = {name: value for name, value in signals.items() if name not in ("count", "provider")}
        cards = [GpuReading(index=0, **own), GpuReading(index=1, uuid="b")][: signals["count"]]
        for _ in range(polls):
            at += timedelta(seconds=200)
            examination = FaultDetector(machine, faults, at, signals["provider"])
            method(examination, cards)
            machine.cards, machine.gpus_provider_id = cards, signals["provider"]
            faults = [] if cleared else examination.open
            changed = [(fault.card, fault.kind, fault.code, fault.ended_at) for fault in examination.changed]
            states.append((changed, {card: dict(seen) for card, seen in machine.health_memory.items()}))
    return states


@seeded
@given(st.lists(st.tuples(changes, st.integers(1, 5), st.booleans()), max_size=10))
def test_passing_over_a_machine_with_nothing_new_misses_nothing(steps):
    assert examined(steps, FaultDetector.run) == examined(steps, FaultDetector.examine)


@seeded
@given(st.lists(st.tuples(st.integers(500, 1300), st.lists(st.floats(width=16), max_size=3)), min_size=1, max_size=8))
def test_appended_frames_read_like_packed_ones(readings):
    kept = dict(readings[:1])
    data = frames.pack_appendable(kept, frames.HALF)
    for at, values in readings[1:]:
        longer = frames.append_frame(data, at, values, 600)
        fits = at > max(kept) and at // 600 == min(kept) // 600 and len(values) <= len(readings[0][1])
        assert bool(longer) == fits
        if longer:
            data, kept[at] = longer, values
    assert repr(frames.unpack(data)) == repr(frames.unpack(frames.pack(kept, frames.HALF)))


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
