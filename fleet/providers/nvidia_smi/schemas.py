"""The XML of `nvidia-smi -q -x`: each card's reading and compute processes, and the cards that are in error.

A value that is no number or flag, such as "N/A", is None.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from html import escape, unescape
from xml.etree.ElementTree import Element, ParseError, fromstring

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import GpuReading, MigSlice, believable
from fleet.providers.utils.text import clean

_OPEN, _CLOSE = "<nvidia_smi_log>", "</nvidia_smi_log>"
_NUMBER = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?(.*)")
_UNITS = {"util_pct": "%", "mem_mib": "MiB", "temp_c": "C", "power_w": "W", "count": ""}
_FLAGS = {"Yes": True, "Active": True, "No": False, "Not Active": False}
_NO_VALUE = ("", "N/A", "Not Supported", "Insufficient Permissions")

# NVML's words for a card that does not answer at all, and for a single query that failed.
CARD_ERRORS = ("GPU is lost", "GPU requires reset")
QUERY_ERRORS = ("Unknown Error", "ERR!")


_THROTTLE_BITS = {
    "gpu_idle": 0x1,
    "applications_clocks_setting": 0x2,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
    "display_clocks_setting": 0x100,
}
_POWER = [
    f"{section}/{name}"
    for name in ("power_draw", "average_power_draw", "instant_power_draw")
    for section in ("gpu_power_readings", "power_readings")
]
# A failed query of one of these means that the card is in error.
_ESSENTIAL = ["product_name", "uuid", "utilization/gpu_util", "fb_memory_usage/used", "temperature/gpu_temp", *_POWER]
_NO_HANDLE = re.compile(
    r"Unable to determine the device handle for GPU ?(?:[0-9]{1,3}: )?"
    r"([0-9A-F]{4,8}:[0-9A-F]{2}:[0-9A-F]{2}\.[0-9A-F]): *([^\n<]*)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Card:
    reading: GpuReading
    processes: dict[int, str]  # the executable's name, by pid


@dataclass
class DriverReport:
    driver: str | None
    cards: list[Card] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # one for each card in error, which `cards` leaves out


def parse_report(text: str, stderr: str = "") -> DriverReport:
    root = _parse_xml(text, stderr)
    gpus = root.findall("gpu")
    # Arguments are gone from the tree, so a command line cannot pose as the driver's complaint.
    around = [text.partition(_OPEN)[0], *root.itertext(), text.rpartition(_CLOSE)[2], stderr]
    absent = {_address(bus): why for bus, why in _NO_HANDLE.findall("\n".join(around))}
    for gpu in gpus:
        absent.pop(_address(gpu.get("id", "")), None)
    if not gpus and not absent:
        raise ProviderError(Cause.BAD_REPLY, "nvidia-smi lists no GPU.")
    found = DriverReport(label(root.findtext("driver_version")))
    found.faults += [f"The GPU at {bus} is in error: {clean(why, 100)}" for bus, why in absent.items()]
    for position, gpu in enumerate(gpus):
        # Cards are numbered in bus order, so one that is not printed must not renumber those after it.
        index = position + sum(bus < _address(gpu.get("id", "")) for bus in absent)
        if error := _error(gpu):
            found.faults.append(f"GPU {index} is in error: {error}")
        else:
            processes = _compute_processes(gpu)
            found.cards.append(Card(_reading(gpu, index, processes), processes or {}))
    return found


def _parse_xml(text: str, stderr: str = "") -> Element:
    """Only the root element reaches the parser: no login banner, and no DTD that could define an entity."""
    before, opened, rest = text.partition(_OPEN)
    if "<!ENTITY" in before:
        raise ProviderError(Cause.BAD_REPLY, "nvidia-smi's output defines XML entities, which are refused.")
    if not opened:
        printed = clean(f"{text.strip()[-300:]} {stderr.strip()[-200:]}", 501) or "nothing"
        raise ProviderError(Cause.BAD_REPLY, f"nvidia-smi gave no report. It said: {printed}")
    body, closed, _ = rest.rpartition(_CLOSE)
    if not closed:
        # What follows the last tag may be the driver's complaint, or else part of a command line.
        last = clean(stderr if "<process_name>" in rest else f"{rest.rpartition('>')[2].strip()} {stderr}", 200)
        raise ProviderError(Cause.BAD_REPLY, f"nvidia-smi's report is cut short. {last}".strip())
    try:
        return fromstring(_OPEN + _without_arguments(body) + _CLOSE)
    except (ParseError, ValueError) as error:
        raise ProviderError(Cause.BAD_REPLY, f"nvidia-smi's report is not valid XML: {error}.") from None


def _without_arguments(body: str) -> str:
    """Done before parsing, so that an `&` or a control character in one command line cannot spoil the report."""
    head, *pieces = body.split("<process_name>")
    kept = [head]
    for piece in pieces:
        command_line, closed, rest = piece.rpartition("</process_name>")
        if closed:
            name = executable(unescape(command_line[:4096])).replace("\ufffe", "").replace("\uffff", "")
            kept.append(f"<process_name>{escape(name)}{closed}{rest}")
    return "".join(kept)


def _address(bus_id: str) -> str:
    return bus_id.upper().rjust(len("00000000:00:00.0"), "0")


def _error(gpu: Element) -> str:
    errors = [text for text in map(bare, gpu.itertext()) if text.startswith(CARD_ERRORS)]
    errors += [text for path in _ESSENTIAL if (text := bare(gpu.findtext(path))).startswith(QUERY_ERRORS)]
    return clean(errors[0], 100) if errors else ""


def _reading(gpu: Element, index: int, processes: dict[int, str] | None) -> GpuReading:
    text = gpu.findtext
    powers = (measure("power_w", text(path)) for path in _POWER)
    pending = (flag(text(f"retired_pages/{name}")) for name in ("pending_retirement", "pending_blacklist"))
    return GpuReading(
        index=index,
        uuid=label(text("uuid")),
        model=label(text("product_name")),
        util_pct=measure("util_pct", text("utilization/gpu_util")),
        mem_used_mib=measure("mem_mib", text("fb_memory_usage/used")),
        mem_total_mib=measure("mem_mib", text("fb_memory_usage/total")) or None,
        temp_c=measure("temp_c", text("temperature/gpu_temp")),
        power_w=next((power for power in powers if power is not None), None),
        mig=_slices(gpu),
        in_use=None if processes is None else bool(processes),
        throttle=_throttle(gpu),
        ecc_corrected=_ecc(gpu, "single_bit", "correctable"),
        ecc_uncorrected=_ecc(gpu, "double_bit", "uncorrectable"),
        remapped_rows=total(text(f"remapped_rows/remapped_row_{kind}") for kind in ("corr", "unc")),
        remap_pending=flag(text("remapped_rows/remapped_row_pending")),
        remap_failed=flag(text("remapped_rows/remapped_row_failure")),
        retired_pages=total(item.text for item in gpu.iterfind("retired_pages/*/retired_count")),
        retirement_pending=max((state for state in pending if state is not None), default=None),
    )


def _slices(gpu: Element) -> tuple[MigSlice, ...]:
    """nvidia-smi gives no utilisation for a card in MIG mode, or for its slices."""
    # The compute instances of one GPU instance each repeat its memory.
    slices = {
        number: MigSlice(
            id=number,
            mem_used_mib=measure("mem_mib", device.findtext("fb_memory_usage/used")),
            mem_total_mib=measure("mem_mib", device.findtext("fb_memory_usage/total")) or None,
        )
        for device in gpu.iterfind("mig_devices/mig_device")
        if (number := count(device.findtext("gpu_instance_id"))) is not None
    }
    return tuple(slices.values())


def _throttle(gpu: Element) -> int | None:
    states = {
        bit: state
        for word in ("throttle", "event")
        for name, bit in _THROTTLE_BITS.items()
        if (state := flag(gpu.findtext(f"clocks_{word}_reasons/clocks_{word}_reason_{name}"))) is not None
    }
    return sum(bit for bit, active in states.items() if active) if states else None


def _ecc(gpu: Element, old_name: str, new_name: str) -> int | None:
    """Older cards give a total. Newer ones count by memory and cause, as in `sram_uncorrectable_parity`."""
    parts = [item.text for item in gpu.iterfind("ecc_errors/volatile/*") if new_name in item.tag.split("_")]
    return total(parts or [gpu.findtext(f"ecc_errors/volatile/{old_name}/total")])


def _compute_processes(gpu: Element) -> dict[int, str] | None:
    """Pure graphics processes (type G, such as Xorg) are not jobs, and do not make a card count as in use."""
    listing = gpu.find("processes")
    if listing is None or (len(listing) == 0 and bare(listing.text) not in ("", "None")):
        return None
    # Windows marks every desktop program C+G.
    kinds = ("C", "M+C") if bare(gpu.findtext("driver_model/current_dm")) == "WDDM" else ("C", "M+C", "C+G")
    return {
        pid: process.findtext("process_name", "")
        for process in listing.iterfind("process_info")
        if bare(process.findtext("type")) in kinds and (pid := count(process.findtext("pid")))
    }


def bare(text: str | None) -> str:
    """Some drivers put brackets around their markers."""
    return (text or "").strip().removeprefix("[").removesuffix("]")


def measure(kind: str, text: str | None) -> float | None:
    match = _NUMBER.fullmatch(bare(text))
    return believable(kind, float(match[1])) if match and match[2] == _UNITS[kind] else None


def count(text: str | None) -> int | None:
    number = measure("count", text)
    return int(number) if number is not None and number.is_integer() else None


def total(texts: Iterable[str | None]) -> int | None:
    """The sum of the counts that the card keeps."""
    known = [number for number in map(count, texts) if number is not None]
    return sum(known) if known else None


def flag(text: str | None) -> bool | None:
    return _FLAGS.get(bare(text))


def label(text: str | None) -> str | None:
    return None if bare(text).startswith(CARD_ERRORS + QUERY_ERRORS) or bare(text) in _NO_VALUE else clean(text or "")


def executable(command_line: str) -> str:
    """The program's name alone, since arguments can hold secrets. A path with a space in it is cut there."""
    words = command_line.split(maxsplit=1)
    name = re.split(r"[/\\]", words[0])[-1] if words and label(command_line) else ""
    return clean(name, 100)
