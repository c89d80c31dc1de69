"""From reservation records to reports: what each holds, and for whom."""

from collections.abc import Iterable, Mapping

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import ReservationReport
from fleet.providers.slurm import gres, wire
from fleet.providers.slurm.wire import count, moment, words
from fleet.providers.utils import hostlist

MAX_CORE = 0xFFFF  # Slurm counts a node's cores in 16 bits
_REPEATS = ("HOURLY", "DAILY", "WEEKDAY", "WEEKEND", "WEEKLY")


def reservation_reports(
    records: Iterable[wire.Reservation], even_empty: str = "", nodes: Iterable[wire.Node] = ()
) -> list[ReservationReport]:
    """Those that hold nodes, and the one that `even_empty` names. One for licences only holds none."""
    sizes = {
        node.name: (count(node.effective_cpus) or count(node.cpus) or 0) // (count(node.threads) or 1) for node in nodes
    }
    try:
        reports = (_report(record, sizes) for record in records)
        return [report for report in reports if report and (report.nodes or report.name == even_empty)]
    except ValueError as problem:
        raise ProviderError(Cause.BAD_REPLY, f"Cannot read Slurm's reservations: {problem}.") from None


def _report(record: wire.Reservation, cores_by_node: Mapping[str, int]) -> ReservationReport | None:
    starts_at = moment(record.start_time)
    names = hostlist.expand(record.node_list or "")
    if starts_at is None:
        return None
    flags = words(record.flags)
    cores = {item.node: len(core_numbers(item.core)) for item in record.core_specializations or ()}
    # 22.05 lists a new reservation's cores only once it has saved its state. Their number is there from the start.
    fewer = 0 < (count(record.core_count) or 0) < sum(cores_by_node.get(name, 0) for name in names)
    whole_nodes = not (cores or count(record.core_spec_cnt) or fewer)
    return ReservationReport(
        name=record.name,
        starts_at=starts_at,
        ends_at=moment(record.end_time),
        nodes=names,
        maintenance="MAINT" in flags,
        users=_names(record.users),
        accounts=_names(record.accounts),
        groups=_names(record.groups),
        whole_nodes=whole_nodes,
        cores=cores,
        gpus={} if whole_nodes else _gpus(record.tres),
        floating="TIME_FLOAT" in flags,
        repeats=next((flag.lower() for flag in _REPEATS if flag in flags), ""),
        flexible="FLEX" in flags,
        overlaps="OVERLAP" in flags,
    )


def _names(text: str | None) -> list[str]:
    return [name for name in (text or "").split(",") if name]


def core_numbers(ranges: str) -> set[int]:
    """Reads `0-3,8`."""
    spans = (span.partition("-") for span in _names(ranges))
    return {core for first, _, last in spans for core in range(int(first), min(int(last or first), MAX_CORE) + 1)}


def _gpus(tres: str | None) -> dict[str, int]:
    """The untyped entry includes the typed ones."""
    found = {entry.model: entry.amount for entry in gres.gpu_entries(tres)}
    found[""] = found.get("", 0) - sum(amount for model, amount in found.items() if model)
    return {model: amount for model, amount in found.items() if amount > 0}
