"""What each fault means and what to do about it. docs/metrics.md gives the sources."""

from dataclasses import dataclass

from fleet.models import Severity


@dataclass(frozen=True)
class Meaning:
    severity: Severity
    title: str
    step: str


def _each(codes: str, severity: Severity, title: str, step: str) -> dict[int, Meaning]:
    spans = (item.partition("-") for item in codes.split())
    return {code: Meaning(severity, title, step) for a, _, b in spans for code in range(int(a), int(b or a) + 1)}


FAULT, WARNING, NOTICE = Severity.FAULT, Severity.WARNING, Severity.NOTICE
_RESET = "Drain the node and reset the GPU."
_XIDS = {
    **_each(
        "11 13 25 31 32 69",
        NOTICE,
        "most likely a fault in the job's own code",
        "Tell the job's owner. Suspect the GPU only if unrelated jobs repeat it.",
    ),
    **_each(
        "8 39-41 60 68 70-72 75-77 80 82-86 88 89 96-105 126-135 139",
        WARNING,
        "a GPU engine reported an error",
        "Restart the job, and watch for a repeat.",
    ),
    **_each(
        "37 38 43 44 66 67 93 106 107 121 137 141 152 153 157 160 161",
        NOTICE,
        "an event that needs no action",
        "Nothing to do.",
    ),
    **_each("45 154", NOTICE, "the driver is recovering from another error", "Follow the error that came with it."),
    **_each("63 92", WARNING, "memory errors are being corrected", "Watch its ECC and row remap counts."),
    **_each("94", WARNING, "a memory error hit one job, and was contained", "Rerun that job, and check row remaps."),
    **_each(
        "48",
        FAULT,
        "double-bit ECC error",
        "Drain the node. Reset the GPU if XID 63 or 64 follows; otherwise run diagnostics.",
    ),
    **_each("46 62 95 109 110 119 120 136 140 143 155 156 158", FAULT, "the GPU needs a reset", _RESET),
    **_each("64", FAULT, "a row remap failed", "Drain the node and run diagnostics; the card may need replacing."),
    **_each("79", FAULT, "the GPU fell off the bus", "Drain and reboot the node. If it repeats, inspect the card."),
    **_each("74", FAULT, "NVLink error", "Drain the node and inspect its links."),
    **_each("144-150", WARNING, "NVLink error of uncertain severity", "Read its sub-code in the kernel log."),
    **_each("54", WARNING, "auxiliary power is not connected", "Check the card's power cables."),
    **_each("78 142 151 159", WARNING, "a driver or virtualisation error", "Read the node's kernel log."),
}
_UNCLASSIFIED = Meaning(WARNING, "unclassified", "Look the code up in NVIDIA's XID catalog.")
_OTHERS = {
    "missing": Meaning(
        FAULT, "The GPU has vanished", "Drain and reboot the node. If the card was removed on purpose, clear this."
    ),
    "ecc_uncorrected": Meaning(FAULT, "Uncorrected ECC errors", "Drain the node, reset the GPU and run diagnostics."),
    "ecc_corrected": Meaning(WARNING, "Over 50 million corrected ECC errors", "Run diagnostics when it is free."),
    "remap_failed": Meaning(
        FAULT, "Row remapping has failed", "Drain the node. If NVIDIA's field diagnostic agrees, replace the card."
    ),
    "remap_pending": Meaning(WARNING, "A row remap is pending", "Reset the GPU when it is free."),
    "remapped_rows": Meaning(NOTICE, "More memory rows were remapped", "Nothing to do unless remapping fails."),
    "retired_pages": Meaning(FAULT, "More than 10 memory pages are retired", "Drain the node and run diagnostics."),
    "retirement_pending": Meaning(FAULT, "A memory page is waiting to be retired", _RESET),
    "thermal": Meaning(WARNING, "Slowed down by heat", "Check the node's cooling."),
    "slowdown": Meaning(WARNING, "Hardware slowdown", "Check the node's cooling and power supply."),
    "repeated_slowdown": Meaning(
        FAULT, "Repeated hardware slowdown", "Drain the node, and check its cooling and power supply."
    ),
}


def meaning(kind: str, code: int | None) -> Meaning:
    if kind != "xid":
        return _OTHERS[kind]
    found = _XIDS.get(code or 0, _UNCLASSIFIED)
    return Meaning(found.severity, f"XID {code}: {found.title}", found.step)
