"""A report's cards: their readings, their compute processes, and those that are in error."""

import re
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.nvidia_smi import document
from fleet.providers.nvidia_smi.values import CARD_ERRORS, QUERY_ERRORS, bare, count, flag, label, measure, total
from fleet.providers.reports import GpuReading, MigSlice
from fleet.providers.utils.text import clean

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
_VITAL = ["product_name", "uuid", "utilization/gpu_util", "fb_memory_usage/used", "temperature/gpu_temp", *_POWER]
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
class Survey:
    driver: str | None
    cards: list[Card] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # one for each card in error, which `cards` leaves out


def survey(text: str, stderr: str = "") -> Survey:
    root = document.parse(text, stderr)
    gpus = root.findall("gpu")
    # Arguments are gone from the tree, so a command line cannot pose as the driver's complaint.
    around = [text.partition("<nvidia_smi_log>")[0], *root.itertext(), text.rpartition("</nvidia_smi_log>")[2], stderr]
    absent = {_address(bus): why for bus, why in _NO_HANDLE.findall("\n".join(around))}
    for gpu in gpus:
        absent.pop(_address(gpu.get("id", "")), None)
    if not gpus and not absent:
        raise ProviderError(Cause.BAD_REPLY, "nvidia-smi lists no GPU.")
    found = Survey(label(root.findtext("driver_version")))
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


def _address(bus_id: str) -> str:
    return bus_id.upper().rjust(len("00000000:00:00.0"), "0")


def _error(gpu: Element) -> str:
    errors = [text for text in map(bare, gpu.itertext()) if text.startswith(CARD_ERRORS)]
    errors += [text for path in _VITAL if (text := bare(gpu.findtext(path))).startswith(QUERY_ERRORS)]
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
