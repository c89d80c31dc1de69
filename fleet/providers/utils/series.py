"""From labelled series, scraped or queried, to readings. Shared by the exporter and Prometheus adapters."""

import base64
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from msgspec import Struct

from fleet.providers.base import Finding
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import GpuReading, HostReading, Metrics, MigSlice, NodeReading, believable, host_name
from fleet.providers.settings import Setting, read_secret
from fleet.providers.utils import metric_names
from fleet.providers.utils.text import clean

# Series that share their labels, and what those labels say.

Labels = Mapping[str, str]

# On a GPU that no pod holds, Prometheus leaves the exporter's own pod in `pod`.
_EXPORTER_POD = re.compile(r"(dcgm|gpu|metrics)-exporter")


class Row(Struct, gc=False):
    labels: Labels
    values: dict[str, float]  # by metric name
    repeat: int = 0  # how many rows before it on the page had the very same labels
    lines: dict[str, int] = {}  # by metric name: where on its page the value stands, from 0


def normal_labels(pairs: Iterable[tuple[str, str]]) -> Labels:
    """Releases differ in the case of label names, and an empty label is an absent one."""
    return {name.lower(): value for name, value in pairs if value}


def first(labels: Labels, *names: str) -> str | None:
    for name in names:
        if name in labels:
            return clean(labels[name]) or None
    return None


def whole(labels: Labels, *names: str) -> int | None:
    for name in names:
        text = labels.get(name, "")
        if text.isascii() and text.isdigit() and len(text) < 5:
            return int(text)
    return None


def workloads(labels: Labels, renamed: bool) -> list[str]:
    """`renamed`: the target's workloads are in `exported_pod`, so its `pod` is never one."""
    job = first(labels, "hpc_job", "exported_hpc_job", "job_id")
    pod = first(labels, "exported_pod", "exported_pod_name", "pod_name")
    if not pod and not renamed and not _EXPORTER_POD.search(labels.get("pod", "")):
        pod = first(labels, "pod")
    if pod and (space := first(labels, "exported_pod_namespace", "pod_namespace", "exported_namespace", "namespace")):
        pod = f"{space}/{pod}"
    return [name for name in (job, pod) if name]


# Telling which rows of a node are about the same physical card.

_INDEX_LABELS = {metric_names.DCGM: "gpu", metric_names.SMI: "index", metric_names.AMD: "gpu_id"}


@dataclass(slots=True)
class Part:
    """A row's believable values, by field and in our units."""

    row: Row
    values: dict[str, float]
    exporter: str
    index: int | None
    uuid: str | None

    @property
    def labels(self) -> Labels:
        return self.row.labels

    @property
    def identity(self) -> str:
        return (self.uuid or "").lower().removeprefix("gpu-")

    @property
    def serial(self) -> str:
        return self.labels.get("serial_number", "")


@dataclass(slots=True)
class Card:
    head: Part  # the one that gives it its index and UUID
    parts: list[Part] = field(default_factory=list)


def find_cards(rows: Iterable[Row]) -> list[Card]:
    parts = [part for row in rows if (part := _part(row))]
    cards: dict[object, Card] = {}
    # Parts that say the most go first, so that the others find their card.
    for part in sorted(parts, key=lambda part: (_is_partition(part), part.index is None, not part.uuid)):
        key: object = (part.index, part.identity)
        if part.index is None:
            key = (part.identity, part.serial, part.labels.get("pci_bus_id"), part.row.repeat)
        card = cards.get(key) or _owner(part, cards.values()) or cards.setdefault(key, Card(part))
        card.parts.append(part)
    return sorted(cards.values(), key=lambda card: (card.head.index is None, card.head.index or 0, card.head.identity))


def _part(row: Row) -> Part | None:
    exporter = ""
    values: dict[str, float] = {}
    for name, raw in row.values.items():
        metric = metric_names.metric(name)
        if metric and metric.exporter != metric_names.NODE:
            exporter = metric.exporter
            if metric.field and (value := believable(metric.kind, raw * metric.scale)) is not None:
                # Of a figure's several names, one that the card has no sensor for says 0.
                values[metric.field] = value or values.get(metric.field, value)
    if not exporter:
        return None
    index = whole(row.labels, _INDEX_LABELS[exporter])
    if index is None and values.get("index", 10_000) < 10_000:
        index = int(values["index"])
    part = Part(row, values, exporter, index, first(row.labels, "uuid", "gpu_uuid"))
    # DCGM also reports switches and CPUs, which have none of these.
    return part if index is not None or part.uuid or part.serial or "pci_bus_id" in row.labels else None


def _is_partition(part: Part) -> bool:
    return bool(whole(part.labels, "gpu_partition_id"))


def _owner(part: Part, cards: Iterable[Card]) -> Card | None:
    if _is_partition(part):
        # AMD numbers a card's partitions on from its first, and each can have a UUID of its own.
        same = [card for card in cards if card.head.serial == part.serial or not part.serial]
        before = [card for card in same if (card.head.index or 0) <= (part.index or 0)]
        return max(before or same, key=lambda card: card.head.index or 0, default=None)
    if part.index is not None:
        return None if part.uuid else next((card for card in cards if card.head.index == part.index), None)
    same = [card for card in cards if part.uuid and card.head.identity == part.identity and card.head.index is not None]
    return same[part.row.repeat] if part.row.repeat < len(same) else None


# A card's rows as one reading.

Values = dict[str, float]

DESCRIBING_FIELDS = ("index", "info")  # the only ones whose values bear on a description


class _Slice(Struct, gc=False):
    id: int
    profile: str | None
    workloads: tuple[str, ...]
    parts: tuple[int, ...]


class Description(Struct, gc=False):
    """What a card's labels say, which seldom changes."""

    exporter: str
    index: int | None
    uuid: str | None
    model: str | None
    workloads: tuple[str, ...]
    slices: tuple[_Slice, ...]
    xids: tuple[int | None, ...]  # for each part, the code that it counts


def read_gpus(rows: Sequence[Row]) -> tuple[GpuReading, ...]:
    return tuple(read_card(card, [part.values for part in parts]) for card, parts in describe_cards(rows))


def describe_cards(rows: Sequence[Row]) -> list[tuple[Description, list[Part]]]:
    renamed = any("exported_pod" in row.labels for row in rows)
    return [(_describe(card, renamed), card.parts) for card in find_cards(rows)]


def _describe(card: Card, renamed: bool) -> Description:
    return Description(
        exporter=card.head.exporter,
        index=card.head.index,
        uuid=card.head.uuid,
        model=next(filter(None, map(_model, card.parts)), None),
        workloads=_workloads(card.parts, renamed),
        slices=_slices(card, renamed),
        xids=tuple(whole(part.labels, "xid") for part in card.parts),
    )


def _slices(card: Card, renamed: bool) -> tuple[_Slice, ...]:
    amd = card.head.exporter == metric_names.AMD
    by_id: dict[int, list[int]] = {}
    for position, part in enumerate(card.parts):
        if (number := whole(part.labels, "gpu_partition_id" if amd else "gpu_i_id")) is not None:
            by_id.setdefault(number, []).append(position)
    if amd and len(by_id) < 2:
        return ()
    slices = []
    for number, positions in by_id.items():
        parts = [card.parts[position] for position in positions]
        profile = first(parts[0].labels, "gpu_i_profile", "gpu_compute_partition_type")
        slices.append(_Slice(number, profile, _workloads(parts, renamed), tuple(positions)))
    return tuple(slices)


def read_card(card: Description, parts: Sequence[Values]) -> GpuReading:
    """`parts`: the believable values of each of its parts."""
    values = _highest(parts)
    get = values.get
    util, (used, total) = get("util") or get("engine", get("util")), _memory(values)
    slices: tuple[MigSlice, ...] = ()
    if card.slices:
        slices = tuple(_read_slice(item, parts) for item in card.slices)
        shares = [item.mem_used_mib for item in slices if item.mem_used_mib is not None]
        used, total = believable("mem_mib", sum(shares)) if len(shares) == len(slices) else None, None
        util = util if card.exporter == metric_names.AMD else None  # under MIG, the card's own figure is a false 0
    return GpuReading(
        index=card.index,
        uuid=card.uuid,
        model=card.model,
        util_pct=util,
        mem_used_mib=used,
        mem_total_mib=total,
        temp_c=get("temp", get("edge_temp")),
        power_w=get("power", get("average_power", get("instant_power"))),
        mig=slices,
        workloads=card.workloads,
        in_use=_flag(values, "processes"),
        throttle=_throttle(values),
        xid=_count(values, "xid"),
        xid_counts=_xid_counts(card.xids, parts) if "xid_count" in values else None,
        ecc_corrected=_count(values, "ecc_corrected"),
        ecc_uncorrected=_count(values, "ecc_uncorrected"),
        remapped_rows=_total(values, "rows_correctable", "rows_uncorrectable"),
        remap_pending=_flag(values, "remap_pending"),
        remap_failed=_flag(values, "remap_failed"),
        retired_pages=_total(values, "pages_single", "pages_double"),
        retirement_pending=_flag(values, "pages_pending"),
    )


def _read_slice(item: _Slice, parts: Sequence[Values]) -> MigSlice:
    values = _highest([parts[position] for position in item.parts])
    used, total = _memory(values)
    return MigSlice(
        id=item.id,
        profile=item.profile,
        util_pct=values.get("engine"),
        mem_used_mib=used,
        mem_total_mib=total,
        workloads=item.workloads,
    )


def _highest(parts: Sequence[Values]) -> Values:
    """A card's figures repeat for each of its slices, pods and jobs, so they are never added."""
    if len(parts) == 1:
        return parts[0]
    values = dict(parts[0])
    for part in parts[1:]:
        for name, value in part.items():
            values[name] = max(value, values.get(name, value))
    return values


def _memory(values: Values) -> tuple[float | None, float | None]:
    used, total = values.get("used"), values.get("total")
    if not total and used is not None and "free" in values:
        total = believable("mem_mib", used + values["free"] + values.get("reserved", 0))
    if total is not None and used is not None and (used > total > 0 or used == total == 0):
        used = None
    return used, total or None


def _model(part: Part) -> str | None:
    if part.exporter == metric_names.SMI:
        return first(part.labels, "name") if "info" in part.values else None
    return first(part.labels, "modelname", "gpu_type", "card_series", "card_model")


def _workloads(parts: Iterable[Part], renamed: bool) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for part in parts for name in workloads(part.labels, renamed)))


def _throttle(values: Values) -> int | None:
    if values.get("throttle") or values.keys().isdisjoint(metric_names.THROTTLE_BITS):
        return _count(values, "throttle")
    return sum(bit for reason, bit in metric_names.THROTTLE_BITS.items() if values.get(reason))


def _xid_counts(codes: Sequence[int | None], parts: Sequence[Values]) -> dict[int, int]:
    counts: dict[int, int] = {}
    for code, part in zip(codes, parts, strict=True):
        if code and (count := int(part.get("xid_count", 0))):
            counts[code] = max(count, counts.get(code, 0))
    return counts


def _count(values: Values, field: str) -> int | None:
    return int(values[field]) if field in values else None


def _total(values: Values, one: str, other: str) -> int | None:
    if one not in values and other not in values:
        return None
    total = believable("count", values.get(one, 0) + values.get(other, 0))
    return None if total is None else int(total)


def _flag(values: Values, field: str) -> bool | None:
    return values[field] > 0 if field in values else None


# node_exporter's rows as one reading.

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
            if (metric := metric_names.metric(name)) and metric.exporter == metric_names.NODE and metric.field != "info"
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


# Telling which node a row is about.

_ADDRESS = re.compile(r"localhost|[0-9.]+|.*:.*")


class NodeNames:
    """Names rows by `label`, else their host name label, else their instance. `rows` may hold node_uname_info."""

    def __init__(self, rows: Iterable[Row], label: str = "", default: str = "") -> None:
        self._label = label.lower()
        self._default = default
        self._by_instance: dict[str, str] = {}
        self._by_host: dict[str, set[str]] = {}
        for row in rows:
            if "node_uname_info" in row.values and (name := first(row.labels, "nodename")):
                instance = _instance(row.labels)
                self._by_instance[instance] = name
                self._by_host.setdefault(without_port(instance), set()).add(name)

    def of(self, labels: Labels) -> str:
        if given := first(labels, self._label):
            return without_port(given)
        # dcgm-exporter says "localhost" when it reads from a separate host engine.
        if (hostname := first(labels, "hostname")) and hostname != "localhost":
            return without_port(hostname)
        instance = _instance(labels)
        host = without_port(instance)
        if host and not _ADDRESS.fullmatch(host):
            return host
        neighbours = self._by_host.get(host, set())
        uname = self._by_instance.get(instance) or (next(iter(neighbours)) if len(neighbours) == 1 else "")
        return uname or host or self._default


def _instance(labels: Labels) -> str:
    return first(labels, "exported_instance", "instance") or ""


def without_port(address: str) -> str:
    host = address.rpartition("://")[2].partition("/")[0]
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return host.partition(":")[0] if host.count(":") == 1 else host


def read_node(node: str, source: str, at: datetime, rows: Sequence[Row]) -> NodeReading | None:
    gpus, host = read_gpus(rows), read_host(rows)
    return NodeReading(node=node, source=source, at=at, gpus=gpus or None, host=host) if gpus or host else None


# The credentials that a site may put before an exporter or a Prometheus.

ACCESS_SETTINGS = (
    Setting("token", "secret", "Bearer token", "Only if the server asks for one."),
    Setting("user", "text", "User", "For basic authentication.", pattern=r"[^:]{1,128}", example="gpudeck"),
    Setting("password", "secret", "Password"),
)


def access_problems(values: Mapping[str, Any]) -> dict[str, str]:
    if "token" in values and "user" in values:
        return {"token": "Give a token, or a user and a password, not both."}
    if ("user" in values) != ("password" in values):
        return {"password" if "user" in values else "user": "Basic authentication needs a user and a password."}
    if {"token", "user"} & values.keys() and "authorization" in map(str.lower, values.get("headers", ())):
        return {"headers": "The token or the password already sets Authorization."}
    return {}


def access_headers(config: Mapping[str, Any]) -> dict[str, str]:
    headers = {name: read_secret(f"the header {name}", value) for name, value in (config.get("headers") or {}).items()}
    if config.get("token"):
        headers["Authorization"] = f"Bearer {read_secret('token', config['token'])}"
    elif config.get("user"):
        pair = f"{config['user']}:{read_secret('password', config['password'])}"
        headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    return headers


def require_access(status: int, who: str) -> None:
    if status == 401:
        raise ProviderError(Cause.AUTH, f"{who} refused the credentials, or wants some (HTTP 401).")
    if status == 403:
        raise ProviderError(Cause.FORBIDDEN, f"{who} does not let these credentials read metrics (HTTP 403).")


# What a connection test says of one poll.

LISTED = 5

_HEALTH: dict[str, Callable[[GpuReading], object]] = {
    "XID errors": lambda gpu: gpu.xid_counts if gpu.xid is None else gpu.xid,
    "ECC errors": lambda gpu: gpu.ecc_uncorrected,
    "throttling": lambda gpu: gpu.throttle,
}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe_metrics(report: Metrics) -> list[Finding]:
    gpus = [gpu for reading in report.readings for gpu in reading.gpus or ()]
    nodes = sorted({host_name(reading.node) for reading in report.readings if reading.gpus})
    hosts = {host_name(reading.node) for reading in report.readings if reading.host}
    findings = []
    if gpus:
        models = Counter(gpu.model or "of unknown model" for gpu in gpus).most_common(LISTED)
        where = ", ".join(nodes[:LISTED]) + (", …" if len(nodes) > LISTED else "")
        what = ", ".join(f"{count:,} {model}" for model, count in models)
        text = f"Found {counted(len(gpus), 'GPU')} on {counted(len(nodes), 'node')} ({where}): {what}."
        if missing := [name for name, value in _HEALTH.items() if all(value(gpu) is None for gpu in gpus)]:
            text += f" Not collected: {', '.join(missing)}."
        findings.append(Finding("ok", text))
    else:
        findings.append(Finding("warning", "Found no GPU metrics."))
    if hosts:
        findings.append(Finding("ok", f"Found host metrics for {counted(len(hosts), 'node')}."))
    findings += [Finding("warning", f"{item.source}: {item.message}") for item in report.failures[:LISTED]]
    if len(report.failures) > LISTED:
        findings.append(Finding("warning", f"{counted(len(report.failures) - LISTED, 'more target')} failed."))
    return findings
