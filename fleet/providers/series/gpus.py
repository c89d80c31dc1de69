"""A card's rows as one reading."""

from collections.abc import Iterable, Sequence

from fleet.providers.readings import GpuReading, MigSlice, believable
from fleet.providers.series import names
from fleet.providers.series.cards import Card, Part, find_cards
from fleet.providers.series.rows import Row, first, whole, workloads

Values = dict[str, float]


def read_gpus(rows: Sequence[Row]) -> tuple[GpuReading, ...]:
    renamed = any("exported_pod" in row.labels for row in rows)
    return tuple(_reading(card, renamed) for card in find_cards(rows))


def _reading(card: Card, renamed: bool) -> GpuReading:
    values = _highest(card.parts)
    slices = _slices(card, renamed)
    util, (used, total) = _either(values, "util", "engine"), _memory(values)
    if slices:
        shares = [item.mem_used_mib for item in slices if item.mem_used_mib is not None]
        used, total = believable("mem_mib", sum(shares)) if len(shares) == len(slices) else None, None
        util = util if card.head.exporter == names.AMD else None  # under MIG, the card's own figure is a false 0
    return GpuReading(
        index=card.head.index,
        uuid=card.head.uuid,
        model=next(filter(None, map(_model, card.parts)), None),
        util_pct=util,
        mem_used_mib=used,
        mem_total_mib=total,
        temp_c=_either(values, "temp", "edge_temp"),
        power_w=_either(values, "power", "average_power", "instant_power"),
        mig=slices,
        workloads=_workloads(card.parts, renamed),
        in_use=_flag(values, "processes"),
        throttle=_throttle(values),
        xid=_count(values, "xid"),
        xid_counts=_xid_counts(card.parts) if "xid_count" in values else None,
        ecc_corrected=_count(values, "ecc_corrected"),
        ecc_uncorrected=_count(values, "ecc_uncorrected"),
        remapped_rows=_count(values, "rows_correctable", "rows_uncorrectable"),
        remap_pending=_flag(values, "remap_pending"),
        remap_failed=_flag(values, "remap_failed"),
        retired_pages=_count(values, "pages_single", "pages_double"),
        retirement_pending=_flag(values, "pages_pending"),
    )


def _slices(card: Card, renamed: bool) -> tuple[MigSlice, ...]:
    amd = card.head.exporter == names.AMD
    by_id: dict[int, list[Part]] = {}
    for part in card.parts:
        if (number := whole(part.labels, "gpu_partition_id" if amd else "gpu_i_id")) is not None:
            by_id.setdefault(number, []).append(part)
    if amd and len(by_id) < 2:
        return ()
    slices = []
    for number, parts in by_id.items():
        values = _highest(parts)
        used, total = _memory(values)
        slices.append(
            MigSlice(
                id=number,
                profile=first(parts[0].labels, "gpu_i_profile", "gpu_compute_partition_type"),
                util_pct=values.get("engine"),
                mem_used_mib=used,
                mem_total_mib=total,
                workloads=_workloads(parts, renamed),
            )
        )
    return tuple(slices)


def _highest(parts: Sequence[Part]) -> Values:
    """A card's figures repeat for each of its slices, pods and jobs, so they are never added."""
    values = dict(parts[0].values)
    for part in parts[1:]:
        for field, value in part.values.items():
            values[field] = max(value, values.get(field, value))
    return values


def _memory(values: Values) -> tuple[float | None, float | None]:
    used, total = values.get("used"), values.get("total")
    if not total and used is not None and "free" in values:
        total = believable("mem_mib", used + values["free"] + values.get("reserved", 0))
    if total and used is not None and used > total:
        used = None
    return used, total or None


def _model(part: Part) -> str | None:
    if part.exporter == names.SMI:
        return first(part.labels, "name") if "info" in part.values else None
    return first(part.labels, "modelname", "gpu_type", "card_series", "card_model")


def _workloads(parts: Iterable[Part], renamed: bool) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for part in parts for name in workloads(part.labels, renamed)))


def _throttle(values: Values) -> int | None:
    if "throttle" in values:
        return int(values["throttle"])
    bits = [bit if values[reason] else 0 for reason, bit in names.THROTTLE_BITS.items() if reason in values]
    return sum(bits) if bits else None


def _xid_counts(parts: Iterable[Part]) -> dict[int, int]:
    counts: dict[int, int] = {}
    for part in parts:
        if (code := whole(part.labels, "xid")) and (count := int(part.values.get("xid_count", 0))):
            counts[code] = max(count, counts.get(code, 0))
    return counts


def _either(values: Values, *fields: str) -> float | None:
    for field in fields:
        if field in values:
            return values[field]
    return None


def _count(values: Values, *fields: str) -> int | None:
    known = [values[field] for field in fields if field in values]
    total = believable("count", sum(known)) if known else None
    return None if total is None else int(total)


def _flag(values: Values, field: str) -> bool | None:
    return values[field] > 0 if field in values else None
