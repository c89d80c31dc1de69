"""A machine's readings: its GPUs from nvidia-smi, and its CPU, memory and disk from one run of a shell."""

import re
from datetime import UTC, datetime

from fleet.providers.nvidia_smi.client import Machine
from fleet.providers.reports import HostReading, NodeReading
from fleet.providers.utils.text import clean

# Local file systems only, since df hangs on a dead network mount.
_HOST_SCRIPT = (
    'echo; echo "hz $(getconf CLK_TCK)"; echo "load $(cat /proc/loadavg)"; '
    "grep ^cpu /proc/stat; cat /proc/meminfo; df -P -k -l -T"
)

_N = "[0-9]{1,20}"
_DISK = re.compile(rf"^\S+ +(\S+) +({_N}) +{_N} +({_N}) +[0-9]+% +(/.*)$", re.MULTILINE)
_NOT_DISKS = ("tmpfs", "devtmpfs", "ramfs", "squashfs", "erofs", "iso9660", "udf", "efivarfs", "overlay", "fuse.")


def read_machine(machine: Machine) -> tuple[NodeReading, list[str]]:
    """The reading, and a notice for each card in error."""
    report = machine.query_gpus()
    reading = NodeReading(
        node=machine.node,
        source=machine.source,
        at=datetime.now(UTC),
        gpus=tuple(card.reading for card in report.cards),
        host=parse_host(machine.run_script(_HOST_SCRIPT)),
    )
    return reading, report.faults


def parse_host(text: str) -> HostReading | None:
    def number(before: str, unit: float = 1) -> float | None:
        match = re.search(rf"^{before} +({_N}(?:\.{_N})?)\b", text, re.MULTILINE)
        return float(match[1]) / unit if match else None

    hz = number("hz")
    reading = HostReading(
        cpu_count=len(re.findall(r"^cpu[0-9]+ ", text, re.MULTILINE)) or None,
        cpu_idle_seconds=number(rf"cpu(?: +{_N}){{3}}", hz) if hz else None,
        load1=number("load"),
        mem_total_mib=number("MemTotal:", 1024),
        mem_available_mib=number("MemAvailable:", 1024),
    )
    disks = [
        (int(available) / 1024, int(size) / 1024, clean(mount))
        for kind, size, available, mount in _DISK.findall(text)
        # A container's root is an overlay on a real disk.
        if int(size) and (not kind.startswith(_NOT_DISKS) or (kind, mount) == ("overlay", "/"))
    ]
    if disks:
        fullest = min(disks, key=lambda disk: disk[0] / disk[1])
        reading.disk_available_mib, reading.disk_total_mib, reading.disk_mount = fullest
    return None if reading == HostReading() else reading
