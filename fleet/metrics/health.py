"""From one machine's successive readings to dated faults.

A fault opens when a signal changes for the worse, not while it stays bad, so one that an operator clears stays cleared.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from operator import attrgetter
from typing import Any

from django.db import transaction
from django.utils import timezone

from fleet import audit
from fleet.actions.targets import Forbidden
from fleet.gpus import by_index, card_identities
from fleet.models import CardChange, ChangeCounter, Fault, Machine, Provider, Severity
from fleet.permissions import Actor
from fleet.providers.reports import GpuReading
from fleet.sites import link_site

# Bits of NVML's reasons for lowering the clocks.
POWER_CAP, THERMAL, HARDWARE_SLOWDOWN = 0x4, 0x20, 0x8 | 0x40 | 0x80
SLOWDOWN_BITS = POWER_CAP | THERMAL | HARDWARE_SLOWDOWN

THROTTLE_WINDOW = 600  # seconds
REPEATED_SLOWDOWNS = 6
XID_WARNING_LASTS = timedelta(days=1)
XID_REPEAT_AFTER = timedelta(minutes=10)  # sooner than this, it is part of the same burst
XID_FORGOTTEN_AFTER = 4  # readings in a row without the signal

# Signals that are bad above a level, and whether each further rise opens a fault again.
_LEVELS = {
    "ecc_uncorrected": (0, True),
    "ecc_corrected": (50_000_000, False),
    "remap_failed": (0, False),
    "remap_pending": (0, False),
    "retired_pages": (10, True),
    "retirement_pending": (0, False),
}

_watched = attrgetter("index", "uuid", "xid", "xid_counts", "remapped_rows", *_LEVELS)
_RUNNING_COUNTS = frozenset(("xid_absences", "xid_counts_absences", "thermal", "slowdown"))


@dataclass(frozen=True)
class FaultDescription:
    """What a fault means and what to do about it."""

    severity: Severity
    title: str
    step: str


def _xids(codes: str, severity: Severity, title: str, step: str) -> dict[int, FaultDescription]:
    spans = (item.partition("-") for item in codes.split())
    return {
        code: FaultDescription(severity, title, step) for a, _, b in spans for code in range(int(a), int(b or a) + 1)
    }


# The severities follow NVIDIA's XID catalog and memory error guide, and the checks of gpud and Meta's GCM.
FAULT, WARNING, NOTICE = Severity.FAULT, Severity.WARNING, Severity.NOTICE
_RESET = "Drain the node and reset the GPU."
_XIDS = {
    **_xids(
        "11 13 25 31 32 69",
        NOTICE,
        "most likely a fault in the job's own code",
        "Tell the job's owner. Suspect the GPU only if unrelated jobs repeat it.",
    ),
    **_xids(
        "8 39-41 60 68 70-72 75-77 80 82-86 88 89 96-105 126-135 139",
        WARNING,
        "a GPU engine reported an error",
        "Restart the job, and watch for a repeat.",
    ),
    **_xids(
        "37 38 43 44 66 67 93 106 107 121 137 141 152 153 157 160 161",
        NOTICE,
        "an event that needs no action",
        "Nothing to do.",
    ),
    **_xids("45 154", NOTICE, "the driver is recovering from another error", "Follow the error that came with it."),
    **_xids("63 92", WARNING, "memory errors are being corrected", "Watch its ECC and row remap counts."),
    **_xids("94", WARNING, "a memory error hit one job, and was contained", "Rerun that job, and check row remaps."),
    **_xids(
        "48",
        FAULT,
        "double-bit ECC error",
        "Drain the node. Reset the GPU if XID 63 or 64 follows; otherwise run diagnostics.",
    ),
    **_xids("46 62 95 109 110 119 120 136 140 143 155 156 158", FAULT, "the GPU needs a reset", _RESET),
    **_xids("64", FAULT, "a row remap failed", "Drain the node and run diagnostics; the card may need replacing."),
    **_xids("79", FAULT, "the GPU fell off the bus", "Drain and reboot the node. If it repeats, inspect the card."),
    **_xids("74", FAULT, "NVLink error", "Drain the node and inspect its links."),
    **_xids("144-150", WARNING, "NVLink error of uncertain severity", "Read its sub-code in the kernel log."),
    **_xids("54", WARNING, "auxiliary power is not connected", "Check the card's power cables."),
    **_xids("78 142 151 159", WARNING, "a driver or virtualisation error", "Read the node's kernel log."),
}
_UNCLASSIFIED = FaultDescription(WARNING, "unclassified", "Look the code up in NVIDIA's XID catalog.")
_OTHERS = {
    "missing": FaultDescription(
        FAULT, "The GPU has vanished", "Drain and reboot the node. If the card was removed on purpose, clear this."
    ),
    "ecc_uncorrected": FaultDescription(
        FAULT, "Uncorrected ECC errors", "Drain the node, reset the GPU and run diagnostics."
    ),
    "ecc_corrected": FaultDescription(
        WARNING, "Over 50 million corrected ECC errors", "Run diagnostics when it is free."
    ),
    "remap_failed": FaultDescription(
        FAULT, "Row remapping has failed", "Drain the node. If NVIDIA's field diagnostic agrees, replace the card."
    ),
    "remap_pending": FaultDescription(WARNING, "A row remap is pending", "Reset the GPU when it is free."),
    "remapped_rows": FaultDescription(
        NOTICE, "More memory rows were remapped", "Nothing to do unless remapping fails."
    ),
    "retired_pages": FaultDescription(
        FAULT, "More than 10 memory pages are retired", "Drain the node and run diagnostics."
    ),
    "retirement_pending": FaultDescription(FAULT, "A memory page is waiting to be retired", _RESET),
    "thermal": FaultDescription(WARNING, "Slowed down by heat", "Check the node's cooling."),
    "slowdown": FaultDescription(WARNING, "Hardware slowdown", "Check the node's cooling and power supply."),
    "repeated_slowdown": FaultDescription(
        FAULT, "Repeated hardware slowdown", "Drain the node, and check its cooling and power supply."
    ),
}


def describe_fault(kind: str, code: int | None) -> FaultDescription:
    if kind != "xid":
        return _OTHERS[kind]
    found = _XIDS.get(code or 0, _UNCLASSIFIED)
    return FaultDescription(found.severity, f"XID {code}: {found.title}", found.step)


class FaultDetector:
    """Updates `machine.health_memory`, and collects in `changed` the faults that open or end, and in `swaps` the cards.

    `machine.cards` must still hold the previous readings.
    """

    def __init__(self, machine: Machine, open_faults: Sequence[Fault], at: datetime, provider_id: int) -> None:
        self.provider_id = provider_id
        self.machine = machine
        self.open = list(open_faults)
        self.at = at
        self.changed: list[Fault] = []
        self.swaps: list[CardChange] = []

    def run(self, cards: Sequence[GpuReading]) -> None:
        if not self._nothing_new(cards):
            self.examine(cards)

    def _nothing_new(self, cards: Sequence[GpuReading]) -> bool:
        """Whether examining would change nothing, as for most machines at most polls."""
        machine = self.machine
        return (
            not self.open
            and machine.gpus_provider_id == self.provider_id
            and len(machine.health_memory) == len(cards)
            and all(map(_RUNNING_COUNTS.isdisjoint, machine.health_memory.values()))
            and list(map(_watched, cards)) == list(map(_watched, machine.cards))
            and not any(card.throttle and card.throttle & (THERMAL | HARDWARE_SLOWDOWN) for card in cards)
        )

    def examine(self, cards: Sequence[GpuReading]) -> None:
        before, present, indexed = card_identities(self.machine.cards), card_identities(cards), by_index(cards)
        if len(before) == len(present):
            self._follow_renames(before, present)
        # Another source may know all the cards by other names, which is no sign that one has gone.
        if self.machine.gpus_provider_id != self.provider_id and before and present and not before.keys() & present:
            before = present
        self._note_swaps(before, present)
        self._check_missing(before, present)
        vanished = {fault.card for fault in self.open if fault.kind == "missing"}
        memory = {card: seen for card, seen in self.machine.health_memory.items() if card in vanished}
        for card, index in present.items():
            memory[card] = dict(self.machine.health_memory.get(card, {}))
            self._check_xids(card, index, indexed[index], memory[card])
            self._check_levels(card, index, indexed[index], memory[card])
            self._check_throttling(card, index, indexed[index], memory[card])
        self.machine.health_memory = memory
        for fault in list(self.open):
            replaced = fault.card not in memory
            lapsed = fault.kind == "xid" and fault.severity == Severity.WARNING
            if replaced or (lapsed and self.at - fault.seen_at > XID_WARNING_LASTS):
                self._end_fault(fault)

    def _follow_renames(self, before: dict[str, int], present: dict[str, int]) -> None:
        """A card that gains or loses its UUID is the same card, with the same faults."""
        new = {index: card for card, index in present.items() if card not in before}
        for old, index in before.items():
            card = new.get(index)
            if card and old not in present and "#" in (old[:1], card[:1]):
                self.machine.health_memory[card] = self.machine.health_memory.pop(old, {})
                for fault in self.open:
                    if fault.card == old:
                        fault.card = card
                        self.changed.append(fault)

    def _note_swaps(self, before: dict[str, int], present: dict[str, int]) -> None:
        """A machine's first cards are no change. Where a card has no UUID, which of them changed is not known."""
        first = not before and not any(fault.kind == "missing" for fault in self.open)
        if first or any(card.startswith("#") for card in (*before, *present)):
            return
        gone = {index: card for card, index in before.items() if card not in present}
        come = {index: card for card, index in present.items() if card not in before}
        for index in sorted({*gone, *come}):
            cards = {"removed": gone.get(index, ""), "added": come.get(index, "")}
            self.swaps.append(CardChange(machine=self.machine, gpu_index=index, seen_at=self.at, **cards))

    def _check_missing(self, before: dict[str, int], present: dict[str, int]) -> None:
        gone = [card for card in before if card not in present]
        for card in gone[: max(0, len(before) - len(present))]:  # the rest were swapped
            self._open_fault(card, before[card], "missing")
        missing = [fault for fault in self.open if fault.kind == "missing"]
        returned = [fault for fault in missing if fault.card in present]
        others = [fault for fault in missing if fault.card not in present]
        replaced = max(0, len(present) - len(before) - len(returned))
        for fault in returned + others[:replaced]:
            self._end_fault(fault)

    def _check_xids(self, card: str, index: int, reading: GpuReading, seen: dict[str, Any]) -> None:
        self._forget_absent_xids(reading, seen)
        codes = set()
        if reading.xid is not None:
            if reading.xid and reading.xid != seen.get("xid"):
                codes.add(reading.xid)
            seen["xid"] = reading.xid
        if reading.xid_counts is not None:
            counts = {str(code): count for code, count in reading.xid_counts.items() if code and count}
            codes |= {int(code) for code, count in counts.items() if count > seen.get("xid_counts", {}).get(code, 0)}
            seen["xid_counts"] = counts
        for code in sorted(codes):
            for fault in list(self.open):
                same = (fault.card, fault.kind, fault.code, fault.severity) == (card, "xid", code, Severity.WARNING)
                if same and self.at - fault.seen_at >= XID_REPEAT_AFTER:  # it may have hit another job by now
                    self._end_fault(fault)
            self._open_fault(card, index, "xid", code)

    def _forget_absent_xids(self, reading: GpuReading, seen: dict[str, Any]) -> None:
        """An exporter may leave these out while there is no error, as after a reboot. The same code is then new."""
        if reading.xid is not None or reading.xid_counts is not None:
            seen["xid_provider"] = self.provider_id
        for name in ("xid", "xid_counts"):
            absences = seen.pop(f"{name}_absences", 0) + 1
            if name in seen and getattr(reading, name) is None and seen.get("xid_provider") == self.provider_id:
                if absences < XID_FORGOTTEN_AFTER:
                    seen[f"{name}_absences"] = absences
                else:
                    del seen[name]

    def _check_levels(self, card: str, index: int, reading: GpuReading, seen: dict[str, Any]) -> None:
        for kind, (level, each_rise) in _LEVELS.items():
            if (value := getattr(reading, kind)) is None:
                continue
            before, seen[kind] = seen.get(kind, 0), int(value)
            if value <= level:
                self._end_kind(card, kind)
            elif before <= level or (each_rise and value != before):  # fewer: it was reset, and rose again
                self._open_fault(card, index, kind, int(value))
        if reading.remapped_rows is not None:
            if reading.remapped_rows > seen.get("remapped_rows", reading.remapped_rows):
                self._open_fault(card, index, "remapped_rows", reading.remapped_rows)
            seen["remapped_rows"] = reading.remapped_rows

    def _check_throttling(self, card: str, index: int, reading: GpuReading, seen: dict[str, Any]) -> None:
        """An episode lasts until ten quiet minutes have passed, so that a flickering bit is one event."""
        if reading.throttle is None:
            return
        now = int(self.at.timestamp())
        for kind, bits in (("thermal", THERMAL), ("slowdown", HARDWARE_SLOWDOWN)):
            before = [at for at in seen.pop(kind, []) if now - at < THROTTLE_WINDOW]
            recent = [*before, now] if reading.throttle & bits else before
            if not recent:
                self._end_kind(card, kind)
                continue
            seen[kind] = recent[-REPEATED_SLOWDOWNS:]
            if not before:
                self._open_fault(card, index, kind)
        if "slowdown" not in seen:
            self._end_kind(card, "repeated_slowdown")
            seen.pop("repeated_slowdown", None)
        elif len(seen["slowdown"]) >= REPEATED_SLOWDOWNS and not seen.get("repeated_slowdown"):
            seen["repeated_slowdown"] = True
            self._open_fault(card, index, "repeated_slowdown")

    def _open_fault(self, card: str, index: int, kind: str, code: int | None = None) -> None:
        same = (fault for fault in self.open if (fault.card, fault.kind) == (card, kind))
        if any(kind != "xid" or fault.code == code for fault in same):
            return
        severity = describe_fault(kind, code).severity
        fault = Fault(machine=self.machine, card=card, gpu_index=index, kind=kind, code=code, severity=severity)
        fault.seen_at = self.at
        self.changed.append(fault)
        if severity is Severity.NOTICE:
            fault.ended_at = self.at
        else:
            self.open.append(fault)

    def _end_kind(self, card: str, kind: str) -> None:
        for fault in [fault for fault in self.open if (fault.card, fault.kind) == (card, kind)]:
            self._end_fault(fault)

    def _end_fault(self, fault: Fault) -> None:
        fault.ended_at = self.at
        self.open.remove(fault)
        if fault not in self.changed:
            self.changed.append(fault)


@transaction.atomic
def clear_fault(actor: Actor, fault: Fault) -> None:
    if forbidden := actor.why_forbidden(None):
        raise Forbidden(forbidden)
    Provider.lock_site(fault.machine.site)
    if Fault.objects.filter(pk=fault.pk, ended_at=None).update(ended_at=timezone.now(), cleared_by=actor.name):
        what = describe_fault(fault.kind, fault.code).title
        audit.record(
            "clear",
            "fault",
            fault,
            {what: "open"},
            {what: "cleared"},
            label=f"GPU {fault.gpu_index} of {fault.machine.name}",
            provider_id=fault.machine.gpus_provider_id,
        )
        link_site(fault.machine.site)
        ChangeCounter.bump("metrics")
        ChangeCounter.bump("nodes")
