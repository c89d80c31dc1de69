"""What is coming to each node: the reservations and maintenance that are under way or ahead."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import takewhile
from typing import NamedTuple

from django.utils import timezone

from fleet.cache import shared
from fleet.clusters import once
from fleet.db import fingerprint
from fleet.models import Node, Provider, Reservation
from fleet.permissions import Actor
from fleet.providers.reports import ReservationReport
from fleet.providers.utils import hostlist
from fleet.reservations import Shown, shown_to

Period = tuple[datetime, datetime | None]


class Booking(NamedTuple):
    """A reservation as one viewer may see it, with the times of its present or next occurrence."""

    shown: Shown
    report: ReservationReport  # it names people, so it is never shown
    starts_at: datetime
    ends_at: datetime | None

    @property
    def row(self) -> Reservation:
        return self.shown.row

    @property
    def under_way(self) -> bool:
        return not self.row.floating and self.starts_at <= timezone.now()

    @property
    def hosts(self) -> str:
        return hostlist.compress(self.row.nodes)

    def periods(self, since: datetime, until: datetime) -> Iterator[Period]:
        """Its occurrences that touch the span. A floating one never begins, so it has none."""
        if not self.row.floating:
            yield from takewhile(lambda period: period[0] < until, self.report.occurrences(since))


class _Standing(NamedTuple):
    rows: list[Reservation]
    reports: list[ReservationReport]
    by_node: Mapping[tuple[str, str], Sequence[int]]  # their ids, by cluster and node
    version: int


@shared("nodes", "facts")
def _standing() -> _Standing:
    """It has names in it, which leave this module only through `shown_to`."""
    listed = once(Reservation.objects.filter(provider__archived_at=None), "name")
    rows = list(listed.order_by("pk").prefetch_related("provider"))
    reports, by_node = [row.as_report() for row in rows], defaultdict(list)
    for row in rows:
        for name in row.nodes:
            by_node[row.provider.cluster, name].append(row.pk)
    fixed = [(row.pk, row.listed, row.reason, it) for row, it in zip(rows, reports, strict=True) if not row.floating]
    return _Standing(rows, reports, dict(by_node), fingerprint(fixed))


def upcoming_version() -> int:
    """It changes with any reservation but a floating one, whose times move at every poll."""
    return _standing().version


class Upcoming:
    """For one viewer. `bookings` are those that are not over by `after`, the soonest first."""

    def __init__(self, actor: Actor, after: datetime | None = None) -> None:
        standing, after = _standing(), after or timezone.now()
        found = [
            Booking(shown, report, *period)
            for shown, report in zip(shown_to(actor, standing.rows), standing.reports, strict=True)
            if (period := (report.starts_at, None) if report.floating else next(report.occurrences(after), None))
        ]
        found.sort(key=lambda it: (max(it.starts_at, after), not it.row.maintenance, it.starts_at))
        self.bookings = [it for it in found if not it.row.floating]
        self.floating = [it for it in found if it.row.floating]
        self._places = {it.row.pk: place for place, it in enumerate(self.bookings)}
        self._by_node = standing.by_node
        self._maintained = {row.pk for row in standing.rows if row.maintenance and row.has_begun}

    def on(self, provider: Provider, *nodes: str) -> list[Booking]:
        """The bookings of any of these nodes, the soonest first."""
        ids = {pk for name in nodes for pk in self._by_node.get((provider.cluster, name), ())}
        return [self.bookings[place] for place in sorted(self._places[pk] for pk in ids if pk in self._places)]

    def of(self, node: Node) -> list[Booking]:
        return [] if node.retired_at else self.on(node.provider, node.name)

    def in_maintenance(self, provider: Provider, node: str) -> bool:
        """Whether a reservation for maintenance holds the node now, whatever `after` is."""
        return not self._maintained.isdisjoint(self._by_node.get((provider.cluster, node), ()))


def sees_what_all_see(actor: Actor) -> bool:
    """Whether a page with reservations is the same as for anyone of their role: none is hidden, or marked as theirs."""
    for_people = [row for row in _standing().rows if not row.maintenance]
    return actor.sees_everyone and not any(shown.mine for shown in shown_to(actor, for_people))


def foremost(bookings: Sequence[Booking], most: int) -> list[Booking]:
    """The first few, in their order, except that other people's never crowd out maintenance or the viewer's own."""
    ranked = sorted(bookings, key=lambda it: (it.row.floating, not it.row.maintenance, not it.shown.mine))
    chosen = {it.row.pk for it in ranked[:most]}
    return [it for it in bookings if it.row.pk in chosen]
