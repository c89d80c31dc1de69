"""The calendar's rows and their shapes. A group is one row that sums up its nodes, and opens to a row for each.

Places along the time axis are percentages, so the browser scales them. It draws the axis itself, in its own time zone.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple
from zlib import crc32

from dashboard.live import Context
from fleet.permissions import Actor
from fleet.racks import in_natural_order
from fleet.upcoming import Booking, Upcoming, foremost
from jobs.queue.calendar import CalendarNode, Hold, fleet_load, holds_on

ALL = "all"  # in place of the key of a group
PAGE_ROWS = 80
MAX_BANDS = 20  # reservations in a row
MAX_BARS = 16  # jobs in a row; the rest share the last bar
NARROWEST = 0.25  # percent: a shorter time is drawn so wide, and a shorter gap is closed
STEPS = 200  # of a group's load
LANE, MOST_LANES = 14, 4  # pixels for one GPU, and so many make a full row
FEW_NODES, LANES_OF_FEW = 16, 8  # with so few, there is room to name a job on one GPU of eight
WITHOUT_GPUS = 0.3  # of a lane, for a job that holds none


class Stretch(NamedTuple):
    x: float
    width: float


@dataclass(frozen=True)
class Axis:
    since: datetime
    until: datetime
    now: datetime

    def x(self, moment: datetime) -> float:
        return round(min(100, max(0, 100 * (moment - self.since) / (self.until - self.since))), 2)

    def stretch(self, start: datetime, end: datetime | None) -> Stretch:
        left = min(self.x(start), 100 - NARROWEST)
        return Stretch(left, round(max(NARROWEST, self.x(end or self.until) - left), 2))

    def stretches(self, booking: Booking) -> list[Stretch]:
        found: list[Stretch] = []
        for period in booking.periods(max(self.since, self.now), self.until):
            new = self.stretch(*period)
            if found and new.x - sum(found[-1]) < NARROWEST:
                left = found.pop().x
                new = Stretch(left, round(sum(new) - left, 2))
            found.append(new)
        return found


@dataclass
class Group:
    key: str
    name: str
    site: str
    nodes: list[CalendarNode] = field(default_factory=list)
    open: bool = False

    @cached_property
    def gpus(self) -> int:
        return sum(node.gpus or 0 for node in self.nodes)


class Band(NamedTuple):
    """A reservation in one row. Its stretches are drawn once for the page, and each row refers to them."""

    booking: Booking
    label: Stretch  # the room for its words
    nodes: int  # of the row's


class Bar(NamedTuple):
    hold: Hold
    stretch: Stretch
    y: float
    height: float
    more: int = 0  # it stands for so many jobs
    unlisted: bool = False  # it stands for GPUs that are allocated to no listed job
    cut_short: bool = False  # maintenance begins before its deadline


def grouped(nodes: Iterable[CalendarNode], by: str) -> list[Group]:
    """A node is in one group, so one with two GPU models is in that of the pair."""
    groups: dict[tuple[str, str], Group] = {}
    for node in nodes:
        if by == "rack":
            site, name = node.provider.site, node.rack
        else:
            site, name = "", node.models or ("" if node.gpus else "No GPUs")
        if (site, name) not in groups:
            groups[site, name] = Group(f"{crc32(f'{by}/{site}/{name}'.encode()):08x}", name, site)
        groups[site, name].nodes.append(node)
    return sorted(groups.values(), key=lambda it: (not it.gpus, not it.name, it.site, in_natural_order(it.name)))


def open_groups(groups: Sequence[Group], opened: Collection[str], shut: Collection[str]) -> None:
    """Unless the reader says otherwise, they are open if there is only one or all fit on a page."""
    roomy = len(groups) == 1 or sum(1 + len(group.nodes) for group in groups) <= PAGE_ROWS
    usually = ALL in opened or (roomy and ALL not in shut)
    for group in groups:
        group.open = group.key in opened or (usually and group.key not in shut)


class Drawing:
    """One page of the rows."""

    def __init__(self, actor: Actor, axis: Axis, upcoming: Upcoming, groups: Sequence[Group], page: int) -> None:
        self.axis, self.upcoming = axis, upcoming
        self.lanes = LANES_OF_FEW if sum(len(group.nodes) for group in groups) <= FEW_NODES else MOST_LANES
        self.shapes: dict[int, list[Stretch]] = {}  # by reservation
        lines = [(group, node) for group in groups for node in (None, *(group.nodes if group.open else ()))]
        self.pages = max(1, -(-len(lines) // PAGE_ROWS))
        self.page = min(page, self.pages)
        lines, later = lines[(self.page - 1) * PAGE_ROWS : self.page * PAGE_ROWS], lines[self.page * PAGE_ROWS :]
        self.cut_off = sum(group is lines[-1][0] for group, _ in later)  # nodes of the page's last group
        holds = holds_on(actor, [node for _, node in lines if node])
        rows: defaultdict[str, list[Context]] = defaultdict(list)
        for group, node in lines:
            if node:
                rows[group.key].append(self._node(node, holds[node.place]))
        on_page = {group.key: group for group, _ in lines}.values()
        self.sections = [(self._group(group), rows[group.key]) for group in on_page]

    def _bands(self, bookings: Iterable[Booking], nodes: Mapping[int, int]) -> Context:
        """Of those in view, given the soonest first. Each one's words end where the next one begins."""
        in_view = [booking for booking in bookings if booking.starts_at < self.axis.until]
        drawn = foremost(in_view, MAX_BANDS)
        for booking in drawn:
            if booking.row.pk not in self.shapes:
                self.shapes[booking.row.pk] = self.axis.stretches(booking)
        drawn.sort(key=lambda booking: (self.shapes[booking.row.pk][0].x, booking.row.maintenance))
        present = self.axis.x(self.axis.now)
        edges = pairwise([*(max(present, self.shapes[booking.row.pk][0].x) for booking in drawn), 100])
        bands = [
            Band(booking, Stretch(left, round(right - left, 2)), nodes.get(booking.row.pk, 1))
            for booking, (left, right) in zip(drawn, edges, strict=True)
        ]
        return {"bands": bands, "not_drawn": len(in_view) - len(drawn)}

    def _is_unsure(self, node: CalendarNode) -> bool:
        """Whether its GPUs may be in use although no job is listed on them."""
        return bool(node.gpus) and node.allocated is None and not node.is_out(self.upcoming)

    def _node(self, node: CalendarNode, holds: list[Hold]) -> Context:
        height = LANE * max(2, min(self.lanes, node.gpus or 0))
        bookings, unlisted = self.upcoming.on(node.provider, node.name), node.unlisted([hold.gpus for hold in holds])
        maintenance = next((booking.starts_at for booking in bookings if booking.row.maintenance), None)
        return {
            "node": node,
            "out": node.is_out(self.upcoming),
            **self._bands(bookings, {}),
            "height": height,
            "bars": self._bars(holds, unlisted, node.gpus or 0, height, maintenance),
            "unlisted": unlisted,
            "unsure": self._is_unsure(node),
            "held": None if any(hold.gpus is None for hold in holds) else sum(hold.gpus or 0 for hold in holds),
            "longest": holds[0] if holds else None,
        }

    def _bars(
        self, holds: list[Hold], unlisted: int, gpus: int, height: int, maintenance: datetime | None
    ) -> list[Bar]:
        """Stacked from the bottom, each as high as its share of the node's GPUs, so what is empty is not held."""
        axis, rest = self.axis, holds[MAX_BARS - 1 :] if len(holds) > MAX_BARS else []
        if rest:
            holds = [*holds[: MAX_BARS - 1], Hold(sum(hold.gpus or 0 for hold in rest), rest[0].deadline)]
        unknown = Hold(unlisted, None)
        holds = [unknown, *holds] if unlisted else holds
        sizes = [1 if hold.gpus is None else hold.gpus or WITHOUT_GPUS for hold in holds]
        lane, top, bars = height / max(gpus, sum(sizes), 1), float(height), []
        for hold, size in zip(holds, sizes, strict=True):
            top -= size * lane
            end = hold.deadline and max(hold.deadline, axis.now)  # one that is overdue is still there
            if end is None or end > axis.since:
                stretch = axis.stretch(min(hold.started_at or axis.now, axis.now), end)
                more = len(rest) if hold is holds[-1] else 0
                cut_short = maintenance is not None and hold is not unknown and (end is None or end > maintenance)
                place = round(top, 1), round(max(0.5, size * lane - 1), 1)
                bars.append(Bar(hold, stretch, *place, more, hold is unknown, cut_short))
        return bars

    def _group(self, group: Group) -> Context:
        counts, bookings, out = Counter[int](), {}, []
        for node in group.nodes:
            for booking in self.upcoming.on(node.provider, node.name):
                counts[booking.row.pk] += 1
                bookings[booking.row.pk] = booking
            if node.is_out(self.upcoming):
                out.append(node)
        soonest = sorted(bookings.values(), key=lambda booking: booking.starts_at)
        out_share = sum(node.gpus or 0 for node in out) / group.gpus if group.gpus else len(out) / len(group.nodes)
        return {
            "group": group,
            "out": len(out),
            "out_percent": round(100 * out_share, 1),
            **self._bands(soonest, counts),
            "ids": ",".join(str(node.pk) for node in group.nodes),
            **self._load(group),
        }

    def _load(self, group: Group) -> Context:
        """The outline of the GPUs that are held from now on, in a box of `STEPS` by the group's GPUs."""
        load, since, ends = fleet_load(), self.axis.since.timestamp(), Counter[int]()
        step = (self.axis.until.timestamp() - since) / STEPS
        first = max(0.0, (self.axis.now.timestamp() - since) / step)
        endless, unsized, last = 0, False, 0.0
        for node in group.nodes:
            on_node = load.get(node.place, ())
            endless += node.unlisted([gpus for gpus, _ in on_node])
            unsized |= self._is_unsure(node)
            for gpus, until in on_node:
                if gpus is None:
                    unsized = True
                elif until is None:
                    endless += gpus
                elif gpus:
                    ends[-int((since - until) // step)] += gpus  # rounded up, so that nothing looks free too early
                    last = max(last, until)
        level = held = endless + ends.total()
        outline = [f"M{first:.1f} 0"]
        for at in sorted(ends):
            if at >= STEPS:
                break
            outline.append(f"V{level}H{max(at, first):.4g}")
            level -= ends[at]
        return {
            "held": held,
            "unsized": unsized,
            "endless": endless,
            "last_deadline": datetime.fromtimestamp(round(last), UTC) if last else None,
            "outline": f"{''.join(outline)}V{level}H{STEPS}V0Z",
        }
