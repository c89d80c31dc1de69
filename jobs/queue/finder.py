"""Where one person's request for GPUs could run now, for how long, and when it would start elsewhere."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from functools import cached_property
from math import inf
from typing import NamedTuple
from urllib.parse import urlencode
from zlib import crc32

from django.utils import timezone

from fleet.cache import one_version, shared
from fleet.capacity import reserved_gpus
from fleet.catalog import GpuModel
from fleet.models import Provider
from fleet.providers.submission import Access, GpuLimit, GpuRequest, Snippet
from fleet.providers.utils.text import counted, duration, exact_minutes, gpu_hours
from jobs.models import Job
from jobs.queue.outlook import Forecast, request_forecast
from jobs.queue.recent_waits import TypicalWait, typical_wait
from jobs.queue.snapshot import Pool
from jobs.queue.standing import Standing, Way, heeded_reservations, submission_rules
from jobs.queue.supply import Demand, NodeName, Supply, demand_for, supplies, unheeded_windows
from jobs.queue.windows import Window, first_in_the_way, longest_limit, windows_by_node

MAX_GPUS = 100_000
MAX_MEMORY_GB = 10_000
MAX_MINUTES = 365 * 24 * 60
SHORTEST_STAY = 10  # minutes: the least in which `longest_limit` finds a limit to offer


@dataclass(frozen=True)
class Need:
    gpus: int
    memory_gb: float = 0  # of each GPU, as it is sold: a card of "24 GB" has 22.5 GiB
    one_node: bool = False
    minutes: int | None = None

    @property
    def query(self) -> str:
        """For the finder's page. Two decimals of an hour tell every minute apart."""
        hours = self.minutes and f"{self.minutes / 60:.2f}".rstrip("0").rstrip(".")
        memory = self.memory_gb and f"{self.memory_gb:g}"
        given = {"gpus": self.gpus, "memory_gb": memory, "hours": hours, "one_node": self.one_node and "on"}
        return urlencode({name: value for name, value in given.items() if value})


class Answer(StrEnum):
    """From the best to the worst."""

    FREE = "free"
    MAY_WAIT = "may_wait"  # they are free, but may be kept for others
    CUT_SHORT = "cut_short"  # it would start, and run into a window that the scheduler knows nothing of
    UNKNOWN = "unknown"
    WAITS = "waits"
    REFUSED = "refused"  # waiting would not help

    @property
    def rank(self) -> int:
        return list(Answer).index(self)


@dataclass
class Place:
    """The answer for GPUs of one model and size that a single job could be given together."""

    need: Need
    provider: Provider
    partition: str
    model: str  # as the provider spells it, which is how a job must ask for it
    memory_mib: float | None
    memory_gb: float | None
    gpu: GpuModel
    free_by_node: dict[NodeName, int]
    free_in_reservations: dict[str, int]  # in each of the asker's
    unsure: bool  # some of its GPUs may or may not be free
    waiting_jobs: int
    answer: Answer
    reason: str  # why it does not fit now, or else why only for so long
    for_minutes: int | None  # the longest that fits now; None if there is no known end, or nothing fits
    access: Access  # how the job must be submitted
    reservation: str  # the one that it must name
    doubts: list[str]
    limits_checked: bool
    contested: bool  # jobs in line may get them first, and no time limit is known to go before those
    not_before: datetime | None = None  # because of reservations
    opens_at: datetime | None = None  # when reservations leave the free GPUs to it, where others may do so sooner
    forecast: Forecast | None = None
    snippet: Snippet | None = None

    @property
    def key(self) -> str:
        """Tells it from the others, as an id in a page."""
        return f"{self.provider.pk}-{crc32(repr((self.partition, self.model, self.memory_mib)).encode()):x}"

    @property
    def pool(self) -> Pool:
        return Pool(self.partition, self.model.lower())

    @cached_property
    def typical_wait(self) -> TypicalWait:
        return typical_wait(self.provider.pk, self.pool, self.need.gpus, self.need.one_node)

    @property
    def fits_now(self) -> bool:
        return self.answer is Answer.FREE

    @property
    def free(self) -> int | None:
        return sum(self.free_by_node.values()) or (None if self.unsure else 0)

    @property
    def nodes(self) -> list[tuple[NodeName, int]]:
        return sorted(self.free_by_node.items(), key=lambda item: (-item[1], item[0].sort_name))


def find(
    need: Need,
    current_providers: Collection[int],
    standing: Standing,
    *,
    named: bool = False,
    instead_of: Job | None = None,
) -> list[Place]:
    """Every place that is large enough, the best first. Those of unknown memory never fit a need for memory.

    A reservation's name can be a person's, so only maintenance and the asker's own are named, unless `named`.
    `instead_of` is a waiting job that the request would replace, and so does not compete with.
    """
    together, now = max if need.one_node else sum, timezone.now()
    with one_version():
        own = [item for item in reserved_gpus(standing.slots) if item.node.provider_id in current_providers]
        everywhere, places = supplies(frozenset(current_providers)), []
        least: dict[tuple[int, str, str], float] = defaultdict(lambda: inf)
        for supply in everywhere:
            least[_as_asked(supply)] = min(least[_as_asked(supply)], supply.memory_gb or inf)
        for supply in everywhere:
            if together(supply.sizes) < need.gpus or (supply.memory_gb or inf) < need.memory_gb:
                continue
            free: dict[str, Counter[NodeName]] = defaultdict(Counter, {"": Counter(supply.free_by_node)})
            for node, model, gpus, reservation in own:
                if node.pk in supply.members and supply.model.lower() == model.lower():
                    free[reservation][supply.members[node.pk]] += gpus
            place = _Search(need, supply, free, demand_for(supply, instead_of), now, named).place(standing)
            places.append(place)
            if least[_as_asked(supply)] < need.memory_gb:
                place.doubts.append("Smaller cards here go by the same name, so also ask for these nodes by name.")
    return sorted(
        places,
        key=lambda place: (
            bool(need.memory_gb) and place.memory_mib is None,
            place.answer.rank,
            place.contested,
            not (place.fits_now or place.for_minutes),  # where a shorter job would start comes first
            place.forecast.start_p50.timestamp() if place.forecast else inf,
            place.memory_mib or inf,  # the smallest card that does the job
            -(place.for_minutes or inf) if place.fits_now else 0,
            -(place.free or 0),
        ),
    )


def _as_asked(supply: Supply) -> tuple[int, str, str]:
    return supply.provider.pk, supply.partition, supply.model.lower()


class _Obstacle(NamedTuple):
    """It stands in the way of any job that is longer than `minutes`."""

    answer: Answer
    reason: str
    minutes: int = 0
    offered: int = 0  # the limit to suggest, which leaves time to submit
    by_default: bool = False  # a job that asks for no time limit keeps within it
    undated: bool = False  # a job that is short enough passes it, but how short is not known
    closes: bool = False  # a reservation keeps the job from GPUs that are free


class _Shape(NamedTuple):
    """How a job may be spread over nodes."""

    gpus: int
    nodes: int | None
    per_node: float

    def fits(self, amounts: Iterable[int]) -> bool:
        best = sorted(amounts, reverse=True)[: self.nodes]
        return sum(min(amount, self.per_node) for amount in best) >= self.gpus


class _Verdict(NamedTuple):
    way: Way
    reservation: str
    shape: _Shape
    answer: Answer
    obstacle: _Obstacle | None  # the one that decides
    for_minutes: int | None
    doubts: list[str]
    over_quota: bool = False


class _Loss(NamedTuple):
    """From then on, some free GPUs are not to be counted on."""

    at: datetime
    window: Window | None  # None for the jobs that wait
    nodes: Collection[str]
    gpus: float = inf  # on each
    rivals: int = 0


@shared("nodes")
def _known_windows() -> dict[tuple[int, str], dict[str, tuple[Window, ...]]]:
    """By provider id and the reservation that a job names, filled as they are asked for."""
    return {}


class _Search:
    """One request in one place. A job runs either inside one reservation or outside them all."""

    def __init__(
        self,
        need: Need,
        supply: Supply,
        free: Mapping[str, Counter[NodeName]],
        demand: Mapping[str, Demand],
        now: datetime,
        named: bool,
    ) -> None:
        self.need, self.supply, self.free, self.now, self.named = need, supply, free, now, named
        self.rules = submission_rules(supply.provider.pk)
        self.reservations = heeded_reservations().get(supply.provider.pk, {})
        self.demand = demand
        self._on_nodes: dict[tuple[str, _Shape], list[_Obstacle]] = {}

    def place(self, standing: Standing) -> Place:
        need, supply = self.need, self.supply
        verdicts = [
            self._judge(way, reservation)
            for way in standing.ways.get((supply.provider.pk, supply.partition), [Way()])
            for reservation in self.free
            if not reservation or reservation in way.reservations
        ]
        best = min(verdicts, key=lambda item: (item.answer.rank, bool(item.way.access.qos), item.over_quota))
        if best.answer is not Answer.FREE:
            best = _with_longest(best, verdicts)
        access, least = best.way.access, need.gpus if need.one_node else 1
        usable = {
            name: Counter({node: gpus for node, gpus in by_node.items() if gpus >= least})
            for name, by_node in self.free.items()
        }
        unknown = [limit.title for limit in self._limits(access) if limit.most is None or limit.used is None]
        place = Place(
            need,
            *(supply.provider, supply.partition, supply.model, supply.memory_mib, supply.memory_gb, supply.gpu),
            free_by_node=sum(usable.values(), Counter[NodeName]()),
            free_in_reservations={name: by_node.total() for name, by_node in usable.items() if name and by_node},
            unsure=supply.unsure,
            waiting_jobs=sum(demand.jobs for demand in self.demand.values()),
            answer=best.answer,
            reason=best.obstacle.reason if best.obstacle else "",
            for_minutes=best.for_minutes,
            access=access,
            reservation=best.reservation,
            doubts=list(filter(None, [*best.doubts, access.doubt])),
            limits_checked=supply.provider.pk not in standing.unchecked,
            contested=bool(best.doubts),
        )
        if place.fits_now and (warning := self._unheeded_warning(best)):
            place.doubts.append(warning)
        place.doubts += [f"{title}: what is left is not known." for title in unknown if access.project]
        if best.answer is not Answer.REFUSED:
            place.snippet = self.rules.snippet(self._request(best))
        if best.answer in (Answer.MAY_WAIT, Answer.WAITS) and not best.reservation:
            self._add_forecast(place, best)
        return place

    def _judge(self, way: Way, reservation: str) -> _Verdict:
        need, access = self.need, way.access
        limits = self._limits(access)
        per_node = [limit.most for limit in limits if limit.counts == "gpus_per_node" and limit.most is not None]
        shape = _Shape(need.gpus, 1 if need.one_node else access.max_nodes, min(per_node, default=inf))
        if (reservation, shape) not in self._on_nodes:
            self._on_nodes[reservation, shape] = list(self._of_nodes(reservation, shape))
        of_quotas = [obstacle for limit in limits for obstacle in _of_quota(limit, need.gpus)]
        obstacles = [*self._of_rules(access, reservation, shape), *of_quotas, *self._on_nodes[reservation, shape]]
        doubts = [] if need.minutes else [item.reason for item in obstacles if item.undated]
        obstacles = [item for item in obstacles if need.minutes or not item.undated]
        passed = [item for item in obstacles if (item.minutes < need.minutes if need.minutes else not item.offered)]
        tightest = min(obstacles, key=lambda item: item.offered, default=None)
        if not passed:
            for_minutes = max(tightest.offered, need.minutes or 0) if tightest else None
            return _Verdict(way, reservation, shape, Answer.FREE, tightest, for_minutes, doubts)
        worst = max(passed, key=lambda item: (item.answer.rank, -item.minutes))
        shorter = tightest.offered if tightest and tightest.offered else None
        return _Verdict(
            way, reservation, shape, worst.answer, worst, shorter, [], any(it in passed for it in of_quotas)
        )

    def _limits(self, access: Access) -> list[GpuLimit]:
        return [limit for limit in access.limits if limit.model in ("", self.supply.model.lower())]

    def _of_rules(self, access: Access, reservation: str, shape: _Shape) -> Iterator[_Obstacle]:
        partition = f"Partition {self.supply.partition}"
        if access.refusal:
            yield _Obstacle(Answer.REFUSED, access.refusal)
        if access.needs_reservation and not reservation:
            yield _Obstacle(Answer.REFUSED, f"{partition} takes only jobs in a reservation.")
        if (most := access.max_minutes) is not None:
            reason = f"The time limit of {access.max_minutes_of} is {exact_minutes(most)}."
            yield _Obstacle(Answer.REFUSED, reason, most, most, by_default=True)
        if not shape.fits(self.supply.sizes):
            if shape._replace(per_node=inf).fits(self.supply.sizes):
                yield _Obstacle(Answer.REFUSED, f"You may use at most {counted(int(shape.per_node), 'GPU')} on a node.")
            else:
                yield _Obstacle(Answer.REFUSED, f"{partition} gives a job at most {counted(shape.nodes or 0, 'node')}.")
        if self.need.memory_gb and self.supply.memory_mib is None:
            yield _Obstacle(Answer.UNKNOWN, "The memory of these GPUs is not known.")

    def _of_nodes(self, reservation: str, shape: _Shape) -> Iterator[_Obstacle]:
        free = {node.name: gpus for node, gpus in self.free[reservation].items()}
        if not shape.fits(free.values()):
            yield self._too_few(free, shape)
            return
        own = self.reservations.get(reservation)
        if own and not own.flexible and (end := next(own.occurrences(self.now), (None, self.now))[1]):
            yield self._until(end, Answer.REFUSED, f"Your reservation {own.name} ends {self._in(end)}.")
        certain, possible = self._losses(free, reservation)
        if (loss := _first_too_many(free, shape, certain)) and loss.window:
            begins = self._begins(loss.at)
            if self.reservations[loss.window.name].floating:
                begins = f"keeps them from jobs longer than {duration((loss.at - self.now).total_seconds())}"
            yield self._until(loss.at, Answer.WAITS, f"{self._name(loss.window)} {begins}.")._replace(closes=True)
        unheeded = self._unheeded(free)
        if unheeded and (cut := _first_too_many(free, shape, certain + unheeded)) in unheeded and cut.window:
            yield self._until(cut.at, Answer.CUT_SHORT, f"{self._name(cut.window)} {self._begins(cut.at)}.")
        if self.rules.saves_gpus:
            possible += self._losses_to_rivals(free, reservation)
        earlier = _first_too_many(free, shape, certain + possible) if possible else None
        if earlier and (not loss or earlier.at < loss.at):
            if earlier.window:
                risk = "the other nodes may be kept for others" if earlier.window.whole_nodes else "may take these GPUs"
                reason = f"{self._name(earlier.window)} {self._begins(earlier.at)}, and {risk}."
            else:
                reason = f"These GPUs may be kept for {counted(earlier.rivals, 'job')} ahead in line"
                reason += f", expected to start {self._in(earlier.at)}." if earlier.at > self.now else "."
            yield self._until(earlier.at, Answer.MAY_WAIT, reason)._replace(undated=earlier.at <= self.now)

    def _too_few(self, free: Mapping[str, int], shape: _Shape) -> _Obstacle:
        if self.supply.unsure:
            return _Obstacle(Answer.UNKNOWN, "It is not known how many of these GPUs are free.")
        if not shape.fits(self.supply.in_service.values()):
            return _Obstacle(Answer.WAITS, "Too few of these nodes are in service.")
        if (total := sum(free.values())) < shape.gpus:
            few = f"Only {total:,} {'is' if total == 1 else 'are'} free." if total else "None is free."
            return _Obstacle(Answer.WAITS, few)
        spread = "No node has that many free." if self.need.one_node else "The free ones are spread too thinly."
        return _Obstacle(Answer.WAITS, spread)

    def _losses(self, free: Mapping[str, int], reservation: str) -> tuple[list[_Loss], list[_Loss]]:
        """To reservations of whole nodes, and to those of some GPUs, which do not say on which nodes these are."""
        windows, model = self._windows(reservation), self.supply.model.lower()

        def firsts(of_node: tuple[Window, ...]) -> list[tuple[Window, int]]:
            found: dict[str, tuple[Window, int]] = {}
            for window in of_node:
                # A part that is under way is already left out of the free GPUs.
                if (window.whole_nodes or window.starts_at > self.now) and not _is_over(window, self.now):
                    held = self.reservations[window.name].gpus
                    gpus = sum(amount for name, amount in held.items() if name.lower() in ("", model))
                    found.setdefault(window.name, (window, gpus))
            return list(found.values())

        certain, possible = [], []
        for of_nodes, nodes in _by_windows(free, windows):
            for window, gpus in firsts(of_nodes):
                if window.whole_nodes:
                    certain.append(_Loss(window.starts_at, window, nodes, inf))
                elif gpus:
                    possible.append(_Loss(window.starts_at, window, nodes, gpus))
        return certain, possible

    def _losses_to_rivals(self, free: Mapping[str, int], reservation: str) -> Iterator[_Loss]:
        """They may get the best of those nodes from which no reservation keeps them."""
        for windows, nodes in _by_windows(free, self._windows(reservation)):
            if rivals := [
                item
                for item in self.demand[reservation].rivals
                if not (windows and first_in_the_way(windows, max(item.start or self.now, self.now), item.minutes or 1))
            ]:
                first = min((item.start for item in rivals if item.start), default=self.now)
                best = sorted(nodes, key=free.__getitem__, reverse=True)[: sum(item.nodes for item in rivals)]
                yield _Loss(first, None, best, rivals=sum(item.jobs for item in rivals))

    def _unheeded(self, free: Iterable[str]) -> list[_Loss]:
        windows = unheeded_windows().get(self.supply.provider.pk)
        return [
            _Loss(window.starts_at, window, nodes)
            for of_nodes, nodes in (_by_windows(free, windows) if windows else ())
            for window in of_nodes
            if not _is_over(window, self.now)
        ]

    def _unheeded_warning(self, verdict: _Verdict) -> str:
        """Enough other nodes are free, but the scheduler has no reason to prefer them."""
        losses = self._unheeded(node.name for node in self.free[verdict.reservation])
        first, minutes = min(losses, key=lambda loss: loss.at, default=None), self.need.minutes or verdict.for_minutes
        if not (first and first.window) or (minutes and first.at >= self.now + timedelta(minutes=minutes)):
            return ""
        return f"{self._name(first.window)} {self._begins(first.at)} on some of these nodes, so ask for the others."

    def _windows(self, reservation: str) -> dict[str, tuple[Window, ...]]:
        known, key = _known_windows(), (self.supply.provider.pk, reservation)
        if key not in known:
            known[key] = windows_by_node(self.reservations.values(), self.now, inside=reservation)
        return known[key]

    def _until(self, moment: datetime, answer: Answer, reason: str) -> _Obstacle:
        minutes = max(0, int((moment - self.now).total_seconds() // 60))
        return _Obstacle(answer, reason, minutes, longest_limit(self.now, moment))

    def _in(self, moment: datetime) -> str:
        return f"in {duration(max(60, round((moment - self.now).total_seconds() / 60) * 60))}"

    def _begins(self, moment: datetime) -> str:
        return "is under way" if moment <= self.now else f"begins {self._in(moment)}"

    def _name(self, window: Window) -> str:
        if window.maintenance:
            return f"Maintenance {window.name}"
        return f"Reservation {window.name}" if self.named else "A reservation"

    def _request(self, verdict: _Verdict) -> GpuRequest:
        need, supply, fits = self.need, self.supply, verdict.answer is Answer.FREE
        room = Counter(self.free[verdict.reservation].values() if fits else supply.sizes)
        each = next(
            size
            for size in range(int(min(need.gpus, max(room), verdict.shape.per_node)), 0, -1)
            if not need.gpus % size and sum(gpus // size * nodes for gpus, nodes in room.items()) * size >= need.gpus
        )
        must_say = fits and verdict.obstacle and not verdict.obstacle.by_default
        minutes = need.minutes or (verdict.for_minutes if must_say else None)
        where = supply.partition, supply.model
        return GpuRequest(*where, need.gpus, need.one_node, each, minutes, verdict.reservation, verdict.way.access)

    def _add_forecast(self, place: Place, verdict: _Verdict) -> None:
        """A pool's forecast only counts GPUs. It knows neither the asker's quota, nor which nodes are the free ones."""
        shape, sizes = verdict.shape, self.supply.in_service
        if (earliest := self._earliest(shape, sizes, self.now)) is None:
            return
        if earliest > self.now:
            place.not_before = earliest
        elif verdict.obstacle and verdict.obstacle.closes:
            place.opens_at = self._earliest(shape, {node.name: gpus for node, gpus in self.free[""].items()}, self.now)
            return
        found = request_forecast(place.provider.pk, place.pool, self.need.gpus, self.need.minutes)
        if found and found.start_p90 and not verdict.over_quota:
            times = (found.start_p50, found.start_p90)
            likely, latest = (self._earliest(shape, sizes, max(at, self.now)) for at in times)
            place.forecast = Forecast(likely, latest, found.source) if likely and latest else None

    def _earliest(self, shape: _Shape, sizes: Mapping[str, int], after: datetime) -> datetime | None:
        """When reservations first leave the job enough of these nodes for long enough, if nothing else ran."""
        minutes = self.need.minutes or SHORTEST_STAY
        groups = _by_windows(sizes, self._windows(""))
        ends = {window.ends_at for each, _ in groups for window in each if window.ends_at and window.ends_at > after}
        for start in [after, *sorted(ends)]:
            clear = (nodes for each, nodes in groups if not first_in_the_way(each, start, minutes))
            if shape.fits(sizes[node] for nodes in clear for node in nodes):
                return start
        return None


def _with_longest(best: _Verdict, verdicts: list[_Verdict]) -> _Verdict:
    """Where the job must wait, a shorter one may still fit now in another way, such as in the asker's reservation."""
    longest = max(verdicts, key=lambda item: item.for_minutes or 0)
    if best.for_minutes or not (longest.for_minutes and best.obstacle and longest.obstacle):
        return best
    both = best.obstacle._replace(reason=f"{best.obstacle.reason} {longest.obstacle.reason}")
    return best._replace(for_minutes=longest.for_minutes, obstacle=both)


def _is_over(window: Window, now: datetime) -> bool:
    return window.ends_at is not None and window.ends_at <= now


def _by_windows(
    nodes: Iterable[str], windows: Mapping[str, tuple[Window, ...]]
) -> list[tuple[tuple[Window, ...], list[str]]]:
    """Nodes in the same reservations share one tuple, whose identity is far quicker to hash."""
    found: dict[int, tuple[tuple[Window, ...], list[str]]] = {}
    for node in nodes:
        of_node = windows.get(node, ())
        found.setdefault(id(of_node), (of_node, []))[1].append(node)
    return list(found.values())


def _first_too_many(free: Mapping[str, int], shape: _Shape, losses: list[_Loss]) -> _Loss | None:
    """The loss after which the job no longer fits."""
    left = dict(free)
    for loss in sorted(losses, key=lambda loss: loss.at):
        left |= {node: int(max(0, left[node] - loss.gpus)) for node in loss.nodes}
        if not shape.fits(left.values()):
            return loss
    return None


def _of_quota(limit: GpuLimit, gpus: int) -> Iterator[_Obstacle]:
    """The limit itself, and what is left of it."""
    if limit.most is None or limit.counts == "gpus_per_node":
        return
    left = max(0.0, limit.most - (limit.used or 0))
    lacking = Answer.WAITS if limit.returns else Answer.REFUSED
    if limit.counts == "gpus":
        if gpus > limit.most:
            yield _Obstacle(Answer.REFUSED, f"{limit.title}: the limit is {limit.most:,.0f}.")
        elif gpus > left:
            yield _Obstacle(lacking, f"{limit.title}: {left:,.0f} of {limit.most:,.0f} left.")
        return
    whole = f"{gpu_hours(limit.most / 60)} GPU-hours"
    if limit.used:
        reason = f"{limit.title}: {gpu_hours(left / 60)} of {whole} left."
        yield _Obstacle(lacking, reason, int(left // gpus), int(left // gpus))
    most = int(limit.most // gpus)
    yield _Obstacle(Answer.REFUSED, f"{limit.title}: the limit is {whole}.", most, most)
