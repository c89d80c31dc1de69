"""What holds each waiting job, by name, and its place in the queue."""

from collections import Counter
from collections.abc import Callable, Hashable
from datetime import datetime, timedelta
from enum import StrEnum
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from fleet.providers.reports import Waiting
from jobs.queue.placement import Placement, Releases, Scope, Shape, closing, first_opening, fits_when_empty
from jobs.queue.snapshot import Queued, Snapshot
from jobs.queue.windows import Window

UNLIMITED = 525_600  # minutes that Slurm plans for a job with no limit


class BlockerKind(StrEnum):
    HELD = "held"
    DEPENDENCY = "dependency"
    BEGIN_TIME = "begin_time"
    ARRAY_LIMIT = "array_limit"
    QUOTA = "quota"
    RESERVATION = "reservation"
    NODES = "nodes"
    PRIORITY = "priority"
    RESOURCES = "resources"
    REQUEST = "request"
    OTHER = "other"
    UNKNOWN = "unknown"


_KINDS = {kind.value: kind for kind in BlockerKind}  # each of a provider's causes has one of the same name
_OUT_OF_LINE = {BlockerKind.HELD, BlockerKind.DEPENDENCY, BlockerKind.BEGIN_TIME, BlockerKind.REQUEST}
_HELD_BY_LIMIT = {BlockerKind.QUOTA, BlockerKind.ARRAY_LIMIT}
_COMPETING = {BlockerKind.PRIORITY, BlockerKind.RESOURCES, BlockerKind.UNKNOWN}
# A scheduler gives these whether or not a reservation is the cause.
_VAGUE = {*_COMPETING, BlockerKind.NODES}
_FOR_NODES = {BlockerKind.NODES, BlockerKind.RESERVATION}


class Blocker(Struct, omit_defaults=True, gc=False):
    kind: BlockerKind
    name: str = ""  # of the reservation, the quota's key, the job's label, or whose hold it is
    maintenance: bool = False  # the reservation is for that
    own: bool = False  # the job asks for the reservation
    never: bool = False  # it cannot start as it is
    too_large: bool = False  # for the nodes that it may use, which is our own finding
    not_before: datetime | None = None  # a time that is certain, such as the end of the reservation in its way
    free_by: datetime | None = None  # when running jobs' limits leave enough GPUs free, if they are not now
    place: int | None = None  # 1 for the first of those that wait for the same GPUs; None if that is not known
    ahead_gpus: int = 0  # asked for by those before it
    rivals: int = 0  # those before it that would take its GPUs as soon as they are free
    rivals_start: datetime | None = None  # the earliest start that the scheduler has planned for one of them

    @property
    def in_line(self) -> bool:
        """Whether only GPUs, quotas or reservations keep it waiting. If not, it gets no forecast."""
        return not self.never and self.kind not in _OUT_OF_LINE

    @property
    def is_inferred(self) -> bool:
        """Whether it can come from the nodes and reservations, where the provider gives a vaguer reason."""
        return self.too_large or self.kind is BlockerKind.RESERVATION

    @property
    def competes(self) -> bool:
        """Whether it would take GPUs as soon as they are free."""
        return not self.never and self.kind in _COMPETING


def find_blockers(snapshot: Snapshot) -> dict[int, Blocker]:
    """By job id, for every queued job."""
    placement = Placement(snapshot.hosts, snapshot.reservations, snapshot.now)
    slots = Placement(snapshot.slots, snapshot.reservations, snapshot.now)
    is_drawn_in = _drawn_in(snapshot)
    known: dict[Hashable, Blocker] = {}
    lines, releases = _Lines(placement), Releases(placement, snapshot.running)
    found = {}
    for job in snapshot.queued:
        blocker = stated_blocker(job.wait, job.waits_on)
        scope = Scope.of(job.partitions, job.model, job.wait)
        minutes = job.wait.min_minutes or job.time_limit
        if blocker.in_line and job.gpus and not job.wait.node_coming and placement.nodes(scope):
            shape = Shape.of(job.gpus, job.wait)
            scope = placement.narrowed(scope, shape, job.wait.required_nodes)
            asked = (blocker.kind, blocker.name, scope, shape, minutes)
            if asked not in known:
                known[asked] = new = _by_nodes(placement, *asked, all_known=snapshot.complete)
                if new.kind in (BlockerKind.RESERVATION, BlockerKind.RESOURCES):
                    new.free_by = releases.free_by(scope, shape)
            blocker = replace(known[asked])
        elif blocker.in_line and job.gpus == 0 and blocker.kind in _FOR_NODES and slots.nodes(scope):
            shape = Shape.of(0, job.wait)
            asked = (blocker.kind, blocker.name, slots.narrowed(scope, shape, job.wait.required_nodes), shape, minutes)
            if (key := ("slots", asked)) not in known:
                known[key] = _by_nodes(slots, *asked, all_known=False)
            blocker = replace(known[key])
        if blocker.kind is BlockerKind.RESERVATION:
            blocker.own = bool(blocker.name) and blocker.name == job.wait.reservation
            if not job.wait.reservation and is_drawn_in(job.owner, job.project):
                blocker.never, blocker.not_before = False, None
        if blocker.in_line:
            lines.add(job, scope, blocker)
        found[job.pk] = blocker
    return found


def _drawn_in(snapshot: Snapshot) -> Callable[[str, str], bool]:
    """Whether a reservation may take the jobs of an owner and project unasked. Then no window surely keeps them out."""
    magnetic = [item for item in snapshot.reservations if item.magnetic]
    accounts = snapshot.provider.offline_adapter().accounts() if magnetic else {}

    @cache
    def may_be(owner: str, project: str) -> bool:
        chain = next((chain for chain in accounts.get(owner, ()) if chain[:1] == [project]), [project])
        return any(item.admits(owner, chain) is not False for item in magnetic)

    return may_be


def stated_blocker(wait: Waiting, waits_on: str) -> Blocker:
    """By the provider's word alone."""
    kind = BlockerKind.QUOTA if waits_on else _KINDS[wait.cause]
    if wait.held_by and not wait.never:
        return Blocker(BlockerKind.HELD, wait.held_by)
    name = {BlockerKind.QUOTA: waits_on, BlockerKind.RESERVATION: wait.reservation}.get(kind, "")
    if kind is BlockerKind.DEPENDENCY and wait.dependencies:
        name = max(wait.dependencies, key=lambda other: other.failed).label
    not_before = wait.not_before if kind is BlockerKind.BEGIN_TIME else None
    return Blocker(kind, name, own=kind is BlockerKind.RESERVATION, never=wait.never, not_before=not_before)


def _by_nodes(
    placement: Placement,
    kind: BlockerKind,
    name: str,
    scope: Scope,
    shape: Shape,
    limit: int | None,
    *,
    all_known: bool,
) -> Blocker:
    """What the nodes and reservations show, where that says more than the provider does."""
    groups, now = placement.groups(scope), placement.now
    if not fits_when_empty(shape, groups):
        return Blocker(BlockerKind.REQUEST, never=True, too_large=True) if all_known else Blocker(kind, name)
    if (own := placement.reservations.get(scope.reservation)) and own.starts_at > now and not own.flexible:
        return Blocker(BlockerKind.RESERVATION, own.name, own.maintenance, not_before=own.starts_at)
    minutes = limit or (UNLIMITED if kind is BlockerKind.NODES else 1)
    # Over all nodes, since one that is out of service can be back at any time.
    opening = first_opening(shape, groups, minutes, now)
    if opening.after and kind in _VAGUE:
        return _reserved(opening.after, opening.at, never=opening.at is None and limit is not None)
    if opening.after:
        return Blocker(kind, name, not_before=opening.at)
    if kind not in _VAGUE:
        return Blocker(kind, name)
    serving = [group for group in groups if group.in_service]
    if not fits_when_empty(shape, serving):
        return Blocker(BlockerKind.NODES) if all_known else Blocker(kind, name)
    window = first_opening(shape, serving, minutes, now).after or closing(shape, serving, now)
    return _reserved(window) if window and window.starts_at < now + timedelta(minutes=minutes) else Blocker(kind, name)


def _reserved(window: Window, not_before: datetime | None = None, *, never: bool = False) -> Blocker:
    return Blocker(BlockerKind.RESERVATION, window.name, window.maintenance, never=never, not_before=not_before)


class _Line:
    """The jobs seen so far that ask for one set of nodes."""

    def __init__(self) -> None:
        self.jobs = self.gpus = self.rivals = 0
        self.rivals_start: datetime | None = None
        self.sharing: list[_Line] = [self]  # with nodes in common


class _Lines:
    """Gives jobs their places, taking them in the scheduler's order."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.lines: dict[tuple[str, Hashable], _Line] = {}
        self.behind_limit: Counter[Hashable] = Counter()

    def add(self, job: Queued, scope: Scope, blocker: Blocker) -> None:
        line, tasks = self._line_of(job, scope), job.tasks or 1
        ahead = 0
        for other in line.sharing:
            ahead += other.jobs
            blocker.ahead_gpus += other.gpus
            blocker.rivals += other.rivals
            if other.rivals_start and (blocker.rivals_start is None or other.rivals_start < blocker.rivals_start):
                blocker.rivals_start = other.rivals_start
        if blocker.kind in _HELD_BY_LIMIT:  # it holds up only those behind the same limit
            ahead += self.behind_limit[limit := (line, blocker.name or job.pk)]
            self.behind_limit[limit] += tasks
        else:
            line.jobs += tasks
            line.gpus += tasks * (job.gpus or 0)
        if blocker.competes:
            line.rivals += tasks
            if job.estimated_start and job.estimated_start > self.placement.now:
                line.rivals_start = min(line.rivals_start or job.estimated_start, job.estimated_start)
        blocker.place = None if job.wait.priority is None else ahead + 1

    def _line_of(self, job: Queued, scope: Scope) -> _Line:
        nodes = self.placement.nodes(Scope(*scope[:3])) if job.gpus else frozenset()
        key = (scope.reservation, nodes or (job.partitions, job.model))
        if (line := self.lines.get(key)) is None:
            line = _Line()
            for (reservation, its_nodes), other in self.lines.items():
                if reservation == scope.reservation and isinstance(its_nodes, frozenset) and its_nodes & nodes:
                    line.sharing.append(other)
                    other.sharing.append(line)
            self.lines[key] = line
        return line
