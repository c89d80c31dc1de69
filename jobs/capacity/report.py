"""How full the fleet was in a period, which the page, its files and the API all show. It names no person or project."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime
from typing import NamedTuple

import msgspec
from django.conf import settings

from fleet.cache import shared
from fleet.models import NodeInterval
from fleet.racks import in_natural_order
from jobs.capacity import days
from jobs.capacity.cells import WHOLE, Cell, Cells
from jobs.capacity.demand.queued import queued_by_day
from jobs.capacity.energy import EnergyReport, energy_report
from jobs.capacity.models import Tariff
from jobs.capacity.scope import Keys, Scope
from jobs.usage.figures import HOUR
from jobs.usage.periods import midnight, moment_of

CATCH_UP_SECONDS = 3  # that a report may spend on past days which no worker has added up
LARGE_NODE_DAYS = 10_000
LONGEST_KEPT = 800  # days, so that the cache stays small


class Figures(msgspec.Struct, frozen=True, gc=False):
    """None is not known. See docs/reference/capacity.md."""

    installed_gpu_hours: float | None
    down_gpu_hours: float | None
    planned_gpu_hours: float | None
    reserved_gpu_hours: float | None
    gpu_hours: float | None
    used_gpu_hours: float | None
    measured_gpu_hours: float
    queued_gpu_hours: float | None
    allocated_pct: float | None
    use_pct: float | None
    compared_installed_gpu_hours: float
    compared_gpu_hours: float
    draining_gpu_hours: float | None
    reserved_allocated_gpu_hours: float | None
    unknown_gpu_hours: float
    uncertain_gpu_hours: float
    unknown_size_hours: float


class Stack(NamedTuple):
    """Parts that do not overlap, from the bottom of the picture up. Without `unseen`, they make up the installed."""

    used: float = 0
    idle: float = 0  # allocated and measured, and not used
    unmeasured: float = 0
    free: float = 0
    reserved: float = 0  # and not allocated
    out: float = 0  # down or in maintenance, and running no job
    unwatched: float = 0  # in service, while its jobs were not known
    unseen: float = 0

    @classmethod
    def of(cls, cell: Cell) -> "Stack":
        """A provider may not say on which nodes a job ran, so each part gets no more than the others have left."""
        allocated = min(cell.compared_held, cell.installed)
        out = max(0, min(cell.down + cell.planned - cell.draining, cell.installed - allocated))
        reserved = max(0, min(cell.reserved - cell.held_reserved, cell.installed - allocated - out))
        rest = max(0, cell.installed - allocated - out - reserved)
        unwatched = max(0, min(rest, cell.installed - cell.compared_installed + cell.unplaced))
        held = _by_use(allocated, cell.compared_measured, cell.compared_used)
        return cls(*held, rest - unwatched, reserved, out, unwatched, cell.unknown)

    @classmethod
    def summed(cls, stacks: Iterable[tuple["Stack", float]]) -> "Stack":
        """Each comes with its weight."""
        return cls(*map(sum, zip(*([part * weight for part in stack] for stack, weight in stacks), strict=True)))

    @property
    def allocated(self) -> float:
        return self.used + self.idle + self.unmeasured

    @property
    def installed(self) -> float:
        return sum(self) - self.unseen


def _by_use(held: float, measured: float, used: float) -> tuple[float, float, float]:
    measured = min(held, measured)
    return min(measured, used), max(0, measured - used), held - measured


class Line(NamedTuple):
    key: str  # empty for what has no partition or no known model
    figures: Figures
    stack: Stack  # in GPU-hours


class Day(NamedTuple):
    """A column of the picture, in GPUs on average. Where no node is known, it has only what jobs held and asked for."""

    day: date
    figures: Figures
    nodes_known: bool
    stack: Stack
    queued: float | None
    hours: float  # that have passed of it


@dataclass(frozen=True)
class Report:
    total: Line
    lines: list[Line]  # the largest first
    days: list[Day]  # up to today
    energy: EnergyReport
    nodes_known_since: datetime | None
    unnamed_gpu_hours: float  # on these clusters, of jobs that name no one model
    shared_nodes: bool  # some are in several partitions
    as_of: datetime


def report(scope: Scope, by: str) -> Report:
    """It raises `NotReady` while sums are being made again. A large one is kept through a minute of polls."""
    kept = _node_count() * len(scope.days) > LARGE_NODE_DAYS and len(scope.days) <= LONGEST_KEPT
    return (_for_a_minute if kept else _add_up)(scope, by)


@shared()
def _node_count() -> int:
    return NodeInterval.objects.filter(ended_at=None, duplicate=False).count()


def _add_up(scope: Scope, by: str) -> Report:
    keys = Keys(scope)
    found, queued = days.read(scope.days, keys.providers.values(), CATCH_UP_SECONDS), queued_by_day(scope)
    cells, queue_known = Cells(keys, by, found, queued or ()), queued is not None
    by_key, by_day = defaultdict(list), defaultdict[int, dict[str, Cell]](dict)
    for (day, cluster), own in cells.found.items():
        for key, cell in own.items():
            by_key[key].append(cell)
        if WHOLE in own:
            by_day[day][cluster] = own[WHOLE]
    total = _line("", by_key.pop(WHOLE, []), queue_known)
    lines = [_line(key or "", own, queue_known) for key, own in by_key.items()]
    lines.sort(key=lambda it: (-sum(it.stack), -(it.figures.gpu_hours or 0), in_natural_order(it.key)))
    with_nodes = {cluster for own in by_day.values() for cluster, cell in own.items() if cell.installed or cell.unknown}
    began = [at for cluster, at in found.known_since.items() if cluster in with_nodes or not with_nodes]
    return Report(
        total=total,
        lines=lines,
        days=[_day(day, by_day[day], found, queue_known) for day in scope.days],
        energy=energy_report(cells),
        nodes_known_since=moment_of(min(began)) if began else None,
        unnamed_gpu_hours=cells.unnamed / HOUR,
        shared_nodes=cells.shared_nodes,
        as_of=moment_of(found.now),
    )


_for_a_minute = shared(Tariff.TOPIC)(_add_up)


def _line(key: str, cells: list[Cell], queue_known: bool) -> Line:
    whole = Cell.of(cells)
    return Line(key, _figures(whole, queue_known), Stack.summed([(Stack.of(whole), 1 / HOUR)]))


def _figures(cell: Cell, queue_known: bool) -> Figures:
    def hours(amount: float, known: object = True) -> float | None:
        return amount / HOUR if known else None

    watched = cell.compared_installed > 0
    listed = watched or cell.listed
    sized = watched and (cell.compared_held or not cell.has_uncounted)
    return Figures(
        installed_gpu_hours=hours(cell.installed, cell.installed),
        down_gpu_hours=hours(cell.down, cell.installed),
        planned_gpu_hours=hours(cell.planned, cell.installed),
        reserved_gpu_hours=hours(cell.reserved, cell.installed),
        gpu_hours=hours(cell.held, cell.held or (listed and not cell.has_uncounted)),
        used_gpu_hours=hours(cell.used, cell.measured),
        measured_gpu_hours=cell.measured / HOUR,
        queued_gpu_hours=hours(
            cell.queued, queue_known and (cell.queued or ((listed or cell.held) and not cell.queued_unknown))
        ),
        allocated_pct=100 * cell.compared_held / cell.compared_installed if sized else None,
        use_pct=100 * cell.used / cell.measured if cell.measured else None,
        compared_installed_gpu_hours=cell.compared_installed / HOUR,
        compared_gpu_hours=cell.compared_held / HOUR,
        draining_gpu_hours=hours(cell.draining, watched),
        reserved_allocated_gpu_hours=hours(cell.held_reserved, watched),
        unknown_gpu_hours=cell.unknown / HOUR,
        uncertain_gpu_hours=cell.uncertain / HOUR,
        unknown_size_hours=cell.unsized / HOUR,
    )


def _day(day: int, cells: dict[str, Cell], found: days.Days, queue_known: bool) -> Day:
    """On a cluster's first day, its means are over the time since it was first seen."""
    start, end = midnight(day, settings.TIME_ZONE), min(found.now, midnight(day + 1, settings.TIME_ZONE))
    whole, length = Cell.of(cells.values()), max(1, end - start)
    figures = _figures(whole, queue_known)
    seen = {cluster: cell for cluster, cell in cells.items() if cell.installed}
    if seen:
        known = {cluster: cell for cluster, cell in cells.items() if cell.installed or cell.unknown}
        lengths = {cluster: max(1, end - max(start, found.known_since[cluster])) for cluster in known}
        stack = Stack.summed((Stack.of(cell), 1 / lengths[cluster]) for cluster, cell in known.items())
    else:
        stack = Stack.summed([(Stack(*_by_use(whole.held, whole.measured, whole.used)), 1 / length)])
    queued = sum(cell.queued for cell in (seen or cells).values()) / length
    known_queue = None if figures.queued_gpu_hours is None else queued
    return Day(date.fromordinal(day), figures, bool(seen), stack, known_queue, length / HOUR)
