"""The energy of the whole fleet's cards, idle ones included, and what it comes to under each site's tariffs."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import date, datetime
from functools import cache
from typing import NamedTuple

import msgspec
from django.conf import settings

from fleet.db import snapshot
from fleet.metrics.power import HOUR as HOUR_SECONDS
from fleet.racks import in_natural_order
from jobs.capacity.cells import WHOLE, Cell, Cells
from jobs.capacity.metering import DAY, decode, metered_until
from jobs.capacity.models import EnergyDay, Tariff
from jobs.usage.figures import HOUR, KWH
from jobs.usage.periods import by_day, midnight, moment_of

Place = tuple[int, str, str | None]  # a day, a site and a row's key


class Energy(msgspec.Struct, frozen=True, gc=False):
    """None is not known, or not set. See docs/reference/capacity.md."""

    energy_kwh: float | None
    job_kwh: float | None
    idle_kwh: float | None
    undivided_kwh: float
    metered_gpu_hours: float
    unmetered_gpu_hours: float
    unmetered_job_gpu_hours: float
    facility_kwh: float | None
    kwh_without_pue: float
    co2_kg: float | None
    kwh_without_co2: float
    unpriced_kwh: float
    cost: dict[str, float]  # by currency


class EnergyLine(NamedTuple):
    key: str
    energy: Energy


class EnergyReport(NamedTuple):
    total: Energy
    lines: list[EnergyLine]  # the largest first
    tariffs: list[Tariff]  # those that were applied
    until: datetime | None  # up to when the readings are added up


@dataclass(slots=True)
class _Sum:
    kwh: float = 0
    metered: float = 0
    unmetered: float = 0
    divided: float = 0  # this and the next two are of the days on which it is known what jobs drew
    in_jobs: float = 0
    unmetered_jobs: float = 0
    with_pue: float = 0
    facility: float = 0
    with_co2: float = 0
    co2_kg: float = 0
    priced: float = 0
    cost: dict[str, float] = field(default_factory=dict)

    def charge(self, kwh: float, tariff: Tariff) -> None:
        """Where no PUE is set, the price and the emissions are those of the cards alone."""
        supplied = kwh * float(tariff.pue or 1)
        if tariff.pue is not None:
            self.with_pue += kwh
            self.facility += supplied
        if tariff.co2_g_per_kwh is not None:
            self.with_co2 += kwh
            self.co2_kg += supplied * float(tariff.co2_g_per_kwh) / 1000
        if tariff.per_kwh is not None:
            self.priced += kwh
            self.cost[tariff.currency] = self.cost.get(tariff.currency, 0) + supplied * float(tariff.per_kwh)

    def energy(self) -> Energy:
        """A run's energy is spread evenly over its days, so in a short period it can exceed what the cards drew."""
        divided = self.divided if self.in_jobs <= self.divided else 0
        return Energy(
            energy_kwh=self.kwh if self.metered else None,
            job_kwh=self.in_jobs if divided else None,
            idle_kwh=divided - self.in_jobs if divided else None,
            undivided_kwh=self.kwh - divided,
            metered_gpu_hours=self.metered,
            unmetered_gpu_hours=self.unmetered,
            unmetered_job_gpu_hours=self.unmetered_jobs,
            facility_kwh=self.facility if self.with_pue else None,
            kwh_without_pue=self.kwh - self.with_pue,
            co2_kg=self.co2_kg if self.with_co2 else None,
            kwh_without_co2=self.kwh - self.with_co2,
            unpriced_kwh=self.kwh - self.priced,
            cost=dict(sorted(self.cost.items())),
        )


def energy_report(cells: Cells) -> EnergyReport:
    zone, sums, applied = settings.TIME_ZONE, defaultdict[str | None, _Sum](_Sum), set[Tariff]()
    with snapshot():
        until, drawn, tariff_of = 1000 * metered_until(), _drawn(cells), _tariffs()
    if not until:
        return EnergyReport(_Sum().energy(), [], [], None)
    ledger = _by_site(cells, until)
    # The cards of a partition also run the jobs of the others that share its nodes.
    by_partition = cells.shared_nodes and bool(cells.keys.scope.partition)
    for day, site, key in sorted({*drawn, *ledger}, key=lambda place: place[:2]):
        if midnight(day, zone) >= until:
            continue
        (kwh, metered), (cell, installed) = drawn.get((day, site, key), (0, 0)), ledger.get((day, site, key), _NO_NODES)
        own = sums[key]
        own.kwh += kwh
        own.metered += metered
        own.unmetered += max(0, round(installed / HOUR - metered, 6))
        jobs_known = cell.compared_installed and (cell.energy or not (cell.held or cell.has_uncounted))
        shared = by_partition or (cells.shared_nodes and cells.by == "partition" and key is not WHOLE)
        if metered and jobs_known and not shared and midnight(day + 1, zone) <= until:
            own.divided += kwh
            own.in_jobs += cell.energy / KWH
            own.unmetered_jobs += max(0, cell.held - cell.metered) / HOUR
        if metered and (tariff := tariff_of(site, day)):
            own.charge(kwh, tariff)
            applied.add(tariff)
    total = sums.pop(WHOLE, _Sum()).energy()
    lines = [EnergyLine(key or "", own.energy()) for key, own in sums.items() if own.metered or own.unmetered]
    lines.sort(key=lambda it: (-(it.energy.energy_kwh or 0), in_natural_order(it.key)))
    return EnergyReport(total, lines, sorted(applied, key=lambda it: (it.site, it.since)), moment_of(until))


_NO_NODES = Cell(), 0.0


def _by_site(cells: Cells, until: int) -> dict[Place, tuple[Cell, float]]:
    """The sums of the clusters that have nodes, and the time of their cards up to `until`."""
    found: dict[Place, tuple[Cell, float]] = {}
    for (day, cluster), own in cells.found.items():
        if (day, cluster) not in cells.days.sums:
            continue
        start = max(midnight(day, settings.TIME_ZONE), cells.days.known_since[cluster])
        end = min(midnight(day + 1, settings.TIME_ZONE), cells.days.now)
        part = max(0, min(until, end) - start) / max(1, end - start)
        for key, cell in own.items():
            place, installed = (day, cells.providers[cluster].site, key), part * (cell.installed + cell.unknown)
            other = found.get(place)
            found[place] = (Cell.of((cell, other[0])), installed + other[1]) if other else (cell, installed)
    return found


def _drawn(cells: Cells) -> dict[Place, list[float]]:
    """The kWh, and the card-hours that they were read for."""
    keys, found = cells.keys, defaultdict[Place, list[float]](lambda: [0, 0])
    first, after = (at // 1000 for at in keys.scope.edges)
    rows = EnergyDay.objects.filter(provider__in=list(keys.providers), start__gt=first - DAY, start__lt=after)
    for provider_id, start, packed in rows.values_list("provider", "start", "cards"):
        provider, alike = keys.providers[provider_id], decode(packed)
        for day, since, until in _local_days(start, first, after):
            for cards in alike:
                kwh, hours = _between(cards.watt_hours, since, until) / 1000, _between(cards.hours, since, until)
                for key in (
                    cells.rows_of(cells.days.clusters[provider_id], cards.partitions, cards.model) if hours else ()
                ):
                    own = found[day, provider.site, key]
                    own[0] += kwh
                    own[1] += hours
    return found


def _local_days(start: int, first: int, after: int) -> Iterator[tuple[int, float, float]]:
    """Each that a day of UTC has a part of, with the hours of that day at which the part begins and ends."""
    at = max(start, first)
    for day, length in by_day(1000 * at, 1000 * min(start + DAY, after), settings.TIME_ZONE):
        since, at = at, at + length // 1000
        yield day, (since - start) / HOUR_SECONDS, (at - start) / HOUR_SECONDS


def _between(hourly: list[float], since: float, until: float) -> float:
    """In some time zones a day begins within an hour of UTC."""
    whole = sum(hourly[int(since) : int(until)]) - hourly[int(since)] * (since % 1)
    return whole + hourly[int(until)] * (until % 1) if until % 1 else whole


def _tariffs() -> Callable[[str, int], Tariff | None]:
    by_site = defaultdict(list)
    for tariff in Tariff.objects.all():
        by_site[tariff.site].append(tariff)

    @cache
    def tariff_of(site: str, day: int) -> Tariff | None:
        begun = bisect_right(by_site[site], date.fromordinal(day), key=lambda it: it.since)
        return by_site[site][begun - 1] if begun else None

    return tariff_of
