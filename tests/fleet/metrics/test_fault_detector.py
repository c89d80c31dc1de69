"""Skipping a machine with nothing new gives the same faults as examining it."""

from datetime import UTC, datetime, timedelta

from hypothesis import given, settings
from hypothesis import strategies as st

from fleet.metrics.health import FaultDetector
from fleet.models import Machine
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
            detector = FaultDetector(machine, faults, at, signals["provider"])
            method(detector, cards)
            machine.cards, machine.gpus_provider_id = cards, signals["provider"]
            faults = [] if cleared else detector.open
            changed = [(fault.card, fault.kind, fault.code, fault.ended_at) for fault in detector.changed]
            states.append((changed, {card: dict(seen) for card, seen in machine.health_memory.items()}))
    return states


@seeded
@given(st.lists(st.tuples(changes, st.integers(1, 5), st.booleans()), max_size=10))
def test_passing_over_a_machine_with_nothing_new_misses_nothing(steps):
    assert examined(steps, FaultDetector.run) == examined(steps, FaultDetector.examine)
