"""From labelled series, scraped or queried, to readings. Shared by the exporter and Prometheus adapters.

A row is all the series that have the same labels. `NodeNames` says which node a row is about, and `read_node` groups a
node's rows by physical card and reads each card and the host.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from msgspec import Struct

from fleet.providers.reports import GpuReading, HostReading, MigSlice, NodeReading, believable
from fleet.providers.utils import metric_names
from fleet.providers.utils.text import clean

Labels = Mapping[str, str]
Values = dict[str, float]

DESCRIBING_FIELDS = ("index", "info")  # the only ones whose values change a `CardDescription`

# Memory, images that are always full, and mounts that are no place for anyone's data. Also used in PromQL.
IGNORED_FS_TYPES = (
    "tmpfs|devtmpfs|ramfs|rootfs|overlay|squashfs|erofs|iso9660|udf|autofs|nsfs|efivarfs|fuse.(lxcfs|snapfuse)"
)
IGNORED_MOUNTS = "/(boot|dev|proc|sys|run|snap)(/.*)?"

_MAX_AMOUNT = 2**46  # of MiB or seconds; BELIEVABLE's limits are those of one card
_INDEX_LABELS = {metric_names.DCGM: "gpu", metric_names.SMI: "index", metric_names.AMD: "gpu_id"}
_ADDRESS = re.compile(r"localhost|[0-9.]+|.*:.*")
# On a GPU that no pod holds, Prometheus leaves the exporter's own pod in `pod`.
_EXPORTER_POD = re.compile(r"(dcgm|gpu|metrics)-exporter")


class Row(Struct, gc=False):
    labels: Labels
    values: dict[str, float]  # by metric name
    repeat: int = 0  # how many rows before it on the page had the very same labels
    lines: dict[str, int] = {}  # by metric name: the line of its page that holds the value, from 0


def normal_labels(pairs: Iterable[tuple[str, str]]) -> Labels:
    """Releases differ in the case of label names, and an empty label is an absent one."""
    return {name.lower(): value for name, value in pairs if value}


def label_text(labels: Labels, *names: str) -> str | None:
    """The first of these labels that is there."""
    for name in names:
        if name in labels:
            return clean(labels[name]) or None
    return None


def label_number(labels: Labels, *names: str) -> int | None:
    for name in names:
        text = labels.get(name, "")
        if text.isascii() and text.isdigit() and len(text) < 5:
            return int(text)
    return None


def workloads(labels: Labels, renamed: bool) -> list[str]:
    """`renamed`: the target's workloads are in `exported_pod`, so its `pod` is never one."""
    job = label_text(labels, "hpc_job", "exported_hpc_job", "job_id")
    pod = label_text(labels, "exported_pod", "exported_pod_name", "pod_name")
    if not pod and not renamed and not _EXPORTER_POD.search(labels.get("pod", "")):
        pod = label_text(labels, "pod")
    if pod and (
        space := label_text(labels, "exported_pod_namespace", "pod_namespace", "exported_namespace", "namespace")
    ):
        pod = f"{space}/{pod}"
    return [name for name in (job, pod) if name]


class NodeNames:
    """Names rows by `label`, else their host name label, else their instance. `rows` may hold node_uname_info."""

    def __init__(self, rows: Iterable[Row], label: str = "", default: str = "") -> None:
        self._label = label.lower()
        self._default = default
        self._by_instance: dict[str, str] = {}
        self._by_host: dict[str, set[str]] = {}
        for row in rows:
            if "node_uname_info" in row.values and (name := label_text(row.labels, "nodename")):
                instance = _instance(row.labels)
                self._by_instance[instance] = name
                self._by_host.setdefault(without_port(instance), set()).add(name)

    def of(self, labels: Labels) -> str:
        if given := label_text(labels, self._label):
            return without_port(given)
        # dcgm-exporter says "localhost" when it reads from a separate host engine.
        if (hostname := label_text(labels, "hostname")) and hostname != "localhost":
            return without_port(hostname)
        instance = _instance(labels)
        host = without_port(instance)
        if host and not _ADDRESS.fullmatch(host):
            return host
        neighbours = self._by_host.get(host, set())
        uname = self._by_instance.get(instance) or (next(iter(neighbours)) if len(neighbours) == 1 else "")
        return uname or host or self._default


def _instance(labels: Labels) -> str:
    return label_text(labels, "exported_instance", "instance") or ""


def without_port(address: str) -> str:
    host = address.rpartition("://")[2].partition("/")[0]
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return host.partition(":")[0] if host.count(":") == 1 else host


def read_node(node: str, source: str, at: datetime, rows: Sequence[Row]) -> NodeReading | None:
    gpus, host = read_gpus(rows), read_host(rows)
    return NodeReading(node=node, source=source, at=at, gpus=gpus or None, host=host) if gpus or host else None


@dataclass(slots=True)
class CardRow:
    """A row about a card, with its believable values by field and in our units."""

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
    head: CardRow  # the one that gives it its index and UUID
    parts: list[CardRow] = field(default_factory=list)  # all its rows


def find_cards(rows: Iterable[Row]) -> list[Card]:
    parts = [part for row in rows if (part := _card_row(row))]
    cards: dict[object, Card] = {}
    # Rows that say the most go first, so that the others find their card.
    for part in sorted(parts, key=lambda part: (_is_partition(part), part.index is None, not part.uuid)):
        key: object = (part.index, part.identity)
        if part.index is None:
            key = (part.identity, part.serial, part.labels.get("pci_bus_id"), part.row.repeat)
        card = cards.get(key) or _card_of(part, cards.values()) or cards.setdefault(key, Card(part))
        card.parts.append(part)
    return sorted(cards.values(), key=lambda card: (card.head.index is None, card.head.index or 0, card.head.identity))


def _card_row(row: Row) -> CardRow | None:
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
    index = label_number(row.labels, _INDEX_LABELS[exporter])
    if index is None and values.get("index", 10_000) < 10_000:
        index = int(values["index"])
    part = CardRow(row, values, exporter, index, label_text(row.labels, "uuid", "gpu_uuid"))
    # DCGM also reports switches and CPUs, which have none of these.
    return part if index is not None or part.uuid or part.serial or "pci_bus_id" in row.labels else None


def _is_partition(part: CardRow) -> bool:
    return bool(label_number(part.labels, "gpu_partition_id"))


def _card_of(part: CardRow, cards: Iterable[Card]) -> Card | None:
    if _is_partition(part):
        # AMD numbers a card's partitions on from its first, and each can have a UUID of its own.
        same = [card for card in cards if card.head.serial == part.serial or not part.serial]
        before = [card for card in same if (card.head.index or 0) <= (part.index or 0)]
        return max(before or same, key=lambda card: card.head.index or 0, default=None)
    if part.index is not None:
        return None if part.uuid else next((card for card in cards if card.head.index == part.index), None)
    same = [card for card in cards if part.uuid and card.head.identity == part.identity and card.head.index is not None]
    return same[part.row.repeat] if part.row.repeat < len(same) else None


class _Slice(Struct, gc=False):
    id: int
    profile: str | None
    workloads: tuple[str, ...]
    parts: tuple[int, ...]


class CardDescription(Struct, gc=False):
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


def describe_cards(rows: Sequence[Row]) -> list[tuple[CardDescription, list[CardRow]]]:
    renamed = any("exported_pod" in row.labels for row in rows)
    return [(_describe(card, renamed), card.parts) for card in find_cards(rows)]


def _describe(card: Card, renamed: bool) -> CardDescription:
    return CardDescription(
        exporter=card.head.exporter,
        index=card.head.index,
        uuid=card.head.uuid,
        model=next(filter(None, map(_model, card.parts)), None),
        workloads=_workloads(card.parts, renamed),
        slices=_slices(card, renamed),
        xids=tuple(label_number(part.labels, "xid") for part in card.parts),
    )


def _slices(card: Card, renamed: bool) -> tuple[_Slice, ...]:
    amd = card.head.exporter == metric_names.AMD
    by_id: dict[int, list[int]] = {}
    for position, part in enumerate(card.parts):
        if (number := label_number(part.labels, "gpu_partition_id" if amd else "gpu_i_id")) is not None:
            by_id.setdefault(number, []).append(position)
    if amd and len(by_id) < 2:
        return ()
    slices = []
    for number, positions in by_id.items():
        parts = [card.parts[position] for position in positions]
        profile = label_text(parts[0].labels, "gpu_i_profile", "gpu_compute_partition_type")
        slices.append(_Slice(number, profile, _workloads(parts, renamed), tuple(positions)))
    return tuple(slices)


def read_card(card: CardDescription, parts: Sequence[Values]) -> GpuReading:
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


def _model(part: CardRow) -> str | None:
    if part.exporter == metric_names.SMI:
        return label_text(part.labels, "name") if "info" in part.values else None
    return label_text(part.labels, "modelname", "gpu_type", "card_series", "card_model")


def _workloads(parts: Iterable[CardRow], renamed: bool) -> tuple[str, ...]:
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
            if total and available is not None and available <= total and _is_data_disk(row):
                disks.append((available / total, label_text(row.labels, "mountpoint") or "", total, available))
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


def _is_data_disk(row: Row) -> bool:
    labels = row.labels
    return not (
        re.fullmatch(IGNORED_FS_TYPES, labels.get("fstype", "")) or re.fullmatch(IGNORED_MOUNTS, labels["mountpoint"])
    )
