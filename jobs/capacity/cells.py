"""The sums of a scope for each day, cluster and row of a report."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial

import msgspec
from django.conf import settings

from fleet.catalog import Fit
from jobs.capacity.days import Days, Shares, Sums
from jobs.capacity.demand.queued import Queued
from jobs.capacity.scope import Keys
from jobs.usage.periods import day_of

WHOLE = None  # the key of all rows together, in which a node of several partitions counts once
_NO_SUMS, _NOT_COMPARED = Sums(), Shares(0)

_Kinds = tuple[tuple[tuple[str, ...], str], ...]  # the partitions and the model of each kind of node


class Cell(msgspec.Struct, gc=False):
    """In the units of `jobs.usage.figures`."""

    installed: float = 0  # and seen
    reserved: float = 0
    down: float = 0
    planned: float = 0
    unknown: float = 0
    compared_installed: float = 0
    held: float = 0
    uncertain: float = 0
    unsized: float = 0
    measured: float = 0
    used: float = 0
    metered: float = 0
    energy: float = 0
    compared_held: float = 0  # this and the next four were on the nodes of `compared_installed`
    compared_measured: float = 0
    compared_used: float = 0
    draining: float = 0
    held_reserved: float = 0
    unplaced: float = 0  # may have been held on those nodes, by jobs that count in other rows
    listed: float = 0  # the part of `installed` that is of today, on clusters whose jobs are known at present
    queued: float = 0
    queued_unknown: float = 0  # not 0 if jobs of unknown size waited, or nothing dates some waits

    @classmethod
    def of(cls, cells: Iterable["Cell"]) -> "Cell":
        return cls(*map(sum, zip(*map(msgspec.structs.astuple, cells), strict=True)))

    @property
    def has_uncounted(self) -> bool:
        """If so, a sum of nothing does not mean that nothing was held."""
        return bool(self.unsized or self.unplaced)


class Cells:
    def __init__(self, keys: Keys, by: str, days: Days, queued: Iterable[Queued]) -> None:
        self.keys, self.by, self.days = keys, by, days
        self.providers = {cluster: keys.providers[pk] for pk, cluster in days.clusters.items()}  # any one for each
        self.found: dict[tuple[int, str], dict[str | None, Cell]] = defaultdict(lambda: defaultdict(Cell))
        self.unnamed = 0.0  # held on the scope's clusters by jobs that name no one model, which its rows may lack
        self.shared_nodes = False  # some are in several partitions
        self.rows_of, self._of_job = cache(self._rows_of), cache(self._of_job_once)
        self._today = day_of(days.now, settings.TIME_ZONE)
        self._doubts = cache(self._doubts_among)
        for place, sums in days.sums.items():
            self._add_nodes(place, sums)
        for place in days.held:
            self._add_jobs(place)
        for day, provider_id, partition, model, time, unsized, undated in queued:
            if cluster := days.clusters.get(provider_id):
                for key in self.rows_of(cluster, (partition,), model):
                    cell = self.found[day, cluster][key]
                    cell.queued += time
                    cell.queued_unknown += unsized + undated

    def _rows_of(self, cluster: str, partitions: tuple[str, ...], model: str) -> tuple[str | None, ...]:
        """The keys that such a node or job counts under."""
        keys, provider_id = self.keys, self.providers[cluster].pk
        covered = [name for name in partitions or ("",) if keys.covers(provider_id, name, model)]
        self.shared_nodes |= bool(covered) and len(partitions) > 1
        return (WHOLE, *{keys.key(self.by, provider_id, name, model) for name in covered}) if covered else ()

    def _of_job_once(self, cluster: str, partition: str, model: str) -> tuple[tuple[str | None, ...], bool, bool]:
        """Its keys, whether it surely ran on the scope's nodes, and whether it may have and names no one model."""
        wanted, known = self.keys.scope, self.keys.catalog
        keys = self.rows_of(cluster, (partition,), model)
        sure = not wanted.model or known.fit(wanted.model, model) > Fit.ONE_OF_SEVERAL
        vague = not model or (bool(keys) and len({it.name for it in known.models(model)}) > 1)
        return keys, sure, vague and wanted.partition.casefold() in ("", partition.casefold())

    def _doubts_among(self, cluster: str, kinds: _Kinds) -> Callable[[str, str], set[str | None]]:
        return cache(partial(self._in_doubt, cluster, kinds))

    def _in_doubt(self, cluster: str, kinds: _Kinds, partition: str, model: str) -> set[str | None]:
        """The keys of the nodes that such a job may have run on, where it does not count as having done so."""
        known, wanted = self.keys.catalog, partition.casefold()
        names = {it.name for it in known.models(model)}
        within = [((partition,), its) for listed, its in kinds if wanted in map(str.casefold, listed)] or kinds
        there = [kind for kind in within if known.model(kind[1]).name in names] or within
        keys, sure, _ = self._of_job(cluster, partition, model)
        return {key for kind in there for key in self.rows_of(cluster, *kind)}.difference(keys if sure else ())

    def _add_nodes(self, place: tuple[int, str], sums: Sums) -> None:
        listed = place[0] == self._today and place[1] in self.days.listing
        for nodes in sums.nodes:
            for key in self.rows_of(place[1], nodes.partitions, nodes.model):
                cell = self.found[place][key]
                cell.installed += nodes.in_service + nodes.reserved + nodes.down + nodes.planned
                cell.reserved += nodes.reserved
                cell.down += nodes.down
                cell.planned += nodes.planned
                cell.unknown += nodes.unknown
                cell.compared_installed += nodes.compared
                cell.listed = cell.installed if listed else 0

    def _add_jobs(self, place: tuple[int, str]) -> None:
        sums, cells = self.days.sums.get(place, _NO_SUMS), self.found[place]
        in_doubt = self._doubts(place[1], tuple((it.partitions, it.model) for it in sums.nodes))
        has_nodes = WHOLE in cells and cells[WHOLE].compared_installed > 0
        for what, (held, uncertain, unsized, measured, used, metered, energy) in self.days.held[place].items():
            keys, sure, vague = self._of_job(place[1], *what)
            _, compared, draining, reserved = sums.jobs.get(what, _NOT_COMPARED)
            self.unnamed += held * compared if vague and has_nodes else 0
            for key in in_doubt(*what):
                cells[key].unplaced += held * compared
            for key in keys:
                cell = cells[key]
                cell.held += held
                cell.uncertain += uncertain
                cell.unsized += unsized
                cell.measured += measured
                cell.used += used
                cell.metered += metered
                cell.energy += energy
                if sure and cell.compared_installed:
                    cell.compared_held += held * compared
                    cell.compared_measured += measured * compared
                    cell.compared_used += used * compared
                    cell.draining += held * draining
                    cell.held_reserved += held * reserved
