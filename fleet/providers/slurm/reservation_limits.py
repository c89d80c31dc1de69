"""How far reservations let a job be extended. Slurm looks at them when it starts a job, and never at an update."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta

from fleet.providers.base import Ceiling
from fleet.providers.reports import JobReport, JobState, ReservationReport
from fleet.providers.slurm import limits, wire
from fleet.providers.slurm.cluster import Cluster
from fleet.providers.slurm.reservations import core_numbers, reservation_reports
from fleet.providers.utils.text import exact_minutes

MINUTE = timedelta(minutes=1)
# By the day on which an occurrence ends, from Monday: the days until the next.
_DAYS = {"daily": [1] * 7, "weekly": [7] * 7, "weekday": [1, 1, 1, 1, 3, 2, 1], "weekend": [5, 4, 3, 2, 1, 1, 6]}


def from_stored(known: limits.Limits, job: JobReport, reservations: Iterable[ReservationReport]) -> list[Ceiling]:
    """Whether a reservation of some cores has the job's own takes a fresh read."""
    own = job.ref.get("reservation")
    return _ceilings(known, job, [item for item in reservations if item.whole_nodes or item.name == own])


def read_ceilings(cluster: Cluster, known: limits.Limits, job: JobReport) -> list[Ceiling] | None:
    """None where Slurm does not list its reservations."""
    records = cluster.ask_if_offered(lambda source: source.reservations())
    if records is None:
        return None
    own = job.ref.get("reservation", "")
    reservations = reservation_reports(records, even_empty=own)
    parts = [item for item in reservations if not item.whole_nodes and item.name != own and _shared_nodes(job, item)]
    held = _held_cores(cluster, job) if parts else {}
    by_name = {record.name: record for record in records}
    apart = {item.name for item in parts if _is_apart(job, held, item, by_name[item.name])}
    return _ceilings(known, job, [item for item in reservations if item.name not in apart])


def _held_cores(cluster: Cluster, job: JobReport) -> dict[str, set[int]]:
    """By node, numbered as reservations number them."""
    for record in cluster.ask(lambda source: source.job_resources(job.native_id)):
        nodes = record.job_resources and record.job_resources.nodes
        if str(record.job_id) == job.native_id and isinstance(nodes, wire.HeldNodes):
            return {node.name: _allocated(node) for node in nodes.allocation or ()}
    return {}


def _allocated(node: wire.HeldNode) -> set[int]:
    cores = (core for socket in node.sockets or () for core in socket.cores or ())
    return {number for number, core in enumerate(cores) if "ALLOCATED" in wire.words(core.status)}


def _is_apart(job: JobReport, held: dict[str, set[int]], item: ReservationReport, record: wire.Reservation) -> bool:
    """Whether it is known to need nothing that the job holds. Slurm never says which GPUs it has reserved."""
    reserved = {part.node: core_numbers(part.core) for part in record.core_specializations or ()}
    nodes = _shared_nodes(job, item)
    models = {part.model for part in job.holdings if part.node in nodes and part.gpus != 0}
    if any(model == wanted or "" in (model, wanted) for model in models for wanted in item.gpus):
        return False
    return all(held.get(node) and node in reserved and held[node].isdisjoint(reserved[node]) for node in nodes)


def _ceilings(known: limits.Limits, job: JobReport, reservations: Sequence[ReservationReport]) -> list[Ceiling]:
    if job.time_limit is None:
        return []
    own = next((item for item in reservations if item.name == job.ref.get("reservation")), None)
    end = _end(job, job.time_limit, own)
    found = []
    if own and own.ends_at and not own.flexible:
        room = (own.ends_at - end) // MINUTE
        why = f"The job stops with its reservation {own.name}, which ends {_after(room)}"
        found.append(Ceiling(job.time_limit + max(0, room), f"reservation {own.name}", why))
    accounts = limits.accounts_above(known, job.project)
    for item in reservations:
        if not (nodes := _shared_nodes(job, item)) or item is own or _yields(item, own):
            continue
        if (item.maintenance or not item.admits(job.owner, accounts)) and (start := _next_start(item, end)):
            room = (start - end) // MINUTE
            minutes = job.time_limit + max(0, room)
            name = f"{'Maintenance reservation' if item.maintenance else 'Reservation'} {item.name}"
            what = f"{'' if item.whole_nodes else 'part of '}{nodes[0]}{' and more' if nodes[1:] else ''}"
            takes = f"takes {what} {'from ' if room > 0 else ''}{_after(room)}"
            anonymous = (
                None if item.maintenance else Ceiling(minutes, "another reservation", f"Another reservation {takes}")
            )
            found.append(Ceiling(minutes, f"reservation {item.name}", f"{name} {takes}", anonymous))
    return found


def _end(job: JobReport, limit: int, own: ReservationReport | None) -> datetime:
    """For a job that does not run now, the end that it would have if it went on as soon as it could."""
    if job.deadline:
        return job.deadline
    start = datetime.now(UTC)
    if own and job.state is JobState.QUEUED:
        start = own.starts_at if own.repeats else max(start, own.starts_at)
    return start + limit * MINUTE - timedelta(seconds=job.ref.get("ran", 0))


def _after(minutes: int) -> str:
    return f"{exact_minutes(minutes)} after the job's current end" if minutes > 0 else "by the job's current end"


def _shared_nodes(job: JobReport, item: ReservationReport) -> list[str]:
    return sorted(set(job.nodes).intersection(item.nodes))


def _yields(item: ReservationReport, own: ReservationReport | None) -> bool:
    return own is not None and (own.maintenance or (own.overlaps and not item.maintenance))


def _next_start(item: ReservationReport, after: datetime) -> datetime | None:
    """Of the first occurrence that is not over by then. Slurm lists only the next, and repeats it by its own clock."""
    if item.ends_at is None or item.ends_at > after:
        return item.starts_at
    if item.repeats == "hourly":
        return item.starts_at + timedelta(hours=(after - item.ends_at) // timedelta(hours=1) + 1)
    if item.repeats not in _DAYS:
        return None
    start, end, after = (at.astimezone().replace(tzinfo=None) for at in (item.starts_at, item.ends_at, after))
    while end <= after:
        step = timedelta(days=_DAYS[item.repeats][end.weekday()])
        start, end = start + step, end + step
    return start.astimezone(UTC)
