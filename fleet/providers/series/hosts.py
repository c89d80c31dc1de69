"""node_exporter's rows as one reading."""

import re
from collections.abc import Iterable

from fleet.providers.readings import HostReading, believable
from fleet.providers.series import names
from fleet.providers.series.rows import Row, first

# Memory, images that are always full, and mounts that are no place for anyone's data. Also used in PromQL.
UNREAL_TYPES = (
    "tmpfs|devtmpfs|ramfs|rootfs|overlay|squashfs|erofs|iso9660|udf|autofs|nsfs|efivarfs|fuse.(lxcfs|snapfuse)"
)
UNREAL_MOUNTS = "/(boot|dev|proc|sys|run|snap)(/.*)?"

_MAX_AMOUNT = 2**46  # of MiB or seconds; BELIEVABLE's limits are those of one card


def read_host(rows: Iterable[Row]) -> HostReading | None:
    values: dict[str, float] = {}
    idle: dict[str, float | None] = {}
    disks: list[tuple[float, str, float, float]] = []
    for row in rows:
        found = {
            metric.field: raw * metric.scale
            for name, raw in row.values.items()
            if (metric := names.metric(name)) and metric.exporter == names.NODE and metric.field != "info"
        }
        if "cpu_seconds" in found:
            if row.labels.get("mode") == "idle":
                idle[row.labels.get("cpu", "")] = _amount(found["cpu_seconds"])
        elif "mountpoint" in row.labels:
            total, available = _amount(found.get("disk_total")), _amount(found.get("disk_available"))
            if total and available is not None and available <= total and _is_real(row):
                disks.append((available / total, first(row.labels, "mountpoint") or "", total, available))
        else:
            values.update(found)
    if not (values or idle or disks):
        return None
    seconds = [value for value in idle.values() if value is not None]
    total, available = _amount(values.get("mem_total")) or None, _amount(values.get("mem_available"))
    host = HostReading(
        cpu_count=len(idle) or int(believable("count", values.get("cpu_count")) or 0) or None,
        cpu_pct=believable("cpu_pct", values.get("cpu_pct")),
        cpu_idle_seconds=sum(seconds) if seconds and len(seconds) == len(idle) else None,
        load1=believable("count", values.get("load1")),
        mem_total_mib=total,
        mem_available_mib=None if total and available and available > total else available,
    )
    if disks:
        _, host.disk_mount, host.disk_total_mib, host.disk_available_mib = min(disks)
    return host


def _amount(value: float | None) -> float | None:
    return value if value is not None and 0 <= value <= _MAX_AMOUNT else None


def _is_real(row: Row) -> bool:
    labels = row.labels
    return not (
        re.fullmatch(UNREAL_TYPES, labels.get("fstype", "")) or re.fullmatch(UNREAL_MOUNTS, labels["mountpoint"])
    )
