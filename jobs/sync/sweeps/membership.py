"""Which sweep a job belongs to. The answer depends on the jobs alone, and not on the order in which they are stored."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from fleet.db import chunks, fingerprint, save_all
from fleet.models import Provider
from fleet.providers.reports import Indexed, JobKind
from jobs.models import MAY_JOIN_BURST, Job, Sweep, SweepKind
from jobs.sync.sweeps import indexed as indexed_jobs
from jobs.sync.sweeps.counting import NUMBER, note_changes

BURST_GAP = timedelta(minutes=1)  # at most, from one submission to the next
BURST_SIZE = 10  # at least
_GAP_SECONDS = BURST_GAP.total_seconds()

identity_of = attrgetter("kind", "group", "parent", "owner", "project", "name", "submitted_at")


@lru_cache(maxsize=1024)
def _likeness(owner: str, project: str, name: str) -> int:
    return fingerprint([owner, project, re.split(NUMBER, name)])


def likeness_of(job: Job) -> int | None:
    """Equal for one person's batch jobs in one project whose names differ only in their numbers."""
    if job.kind != JobKind.BATCH or job.group or job.parent or not (job.owner and job.name and job.submitted_at):
        return None
    return _likeness(job.owner, job.project, job.name)


def _slot(likeness: int, at: datetime, step: int = 0) -> int:
    """One number for a likeness and a minute, so that an index finds a job's neighbours and few others."""
    return likeness ^ (int(at.timestamp() // _GAP_SECONDS) + step)


def slot_of(job: Job) -> int | None:
    """What is stored as its `likeness`."""
    return None if (likeness := likeness_of(job)) is None else _slot(likeness, _submitted(job))


class _Link(NamedTuple):
    """A part of a chain of submissions: a job in memory, the id of a stored one, or a whole burst."""

    first: datetime
    last: datetime
    item: Job | int | Sweep


def _chains(links: Iterable[_Link]) -> Iterator[list[_Link]]:
    chain: list[_Link] = []
    until = None
    for link in sorted(links, key=attrgetter("first")):
        if until and link.first - until > BURST_GAP:
            yield chain
            chain = []
        chain.append(link)
        until = max(until or link.last, link.last)
    if chain:
        yield chain


def chained_until(jobs: Iterable[Job]) -> dict[int, datetime]:
    """By id, for those of these jobs in no sweep that are chained to a like one: when their chain last gained a job."""
    slots = {
        _slot(likeness, _submitted(job), step): likeness
        for job in jobs
        if (likeness := likeness_of(job)) is not None
        for step in range(-1, BURST_SIZE)
    }
    links = defaultdict(list)
    loose = Job.objects.filter(MAY_JOIN_BURST, likeness__among=set(slots))
    for pk, provider, slot, at in loose.values_list("pk", "provider", "likeness", "submitted_at"):
        if slot is not None and at:
            links[provider, slots[slot]].append(_Link(at, at, pk))
    chains = (chain for its in links.values() for chain in _chains(its) if len(chain) > 1)
    return {link.item: chain[-1].last for chain in chains for link in chain if isinstance(link.item, int)}


class Placement:
    """Places the jobs of one transaction that are new, or whose identity has changed.

    `add` each, `assign` their sweeps in memory, save the jobs, and `finish`. Other jobs are moved only at the end, or
    saving could write their old sweep back.
    """

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._sweeps = Sweep.objects.filter(provider=provider)
        self._tasks: list[tuple[Job, bool]] = []
        self._indexed: list[tuple[Job, Indexed]] = []
        self._alike: dict[int, list[Job]] = defaultdict(list)
        self._members: list[tuple[Job, Sweep]] = []
        self._left: set[int] = set()
        self._broken: set[int] = set()  # bursts that a job has left
        self._stored_members: list[tuple[list[int], Sweep]] = []
        self._merged: list[tuple[Sweep, Sweep]] = []  # a burst, and the one that it has become a part of
        self._reused: list[tuple[Sweep, Sweep]] = []  # an array, and a later one with its id

    def add(self, job: Job, *, requeued: bool, indexed: Indexed | None = None) -> None:
        """`requeued`: its first known attempt was not its first, so it was submitted earlier than it says."""
        may_be_indexed = job.sweep_id and job.likeness is None and not (job.group or indexed)
        whose = {"owner": job.owner, "project": job.project}
        if may_be_indexed and self._sweeps.filter(pk=job.sweep_id or 0, kind=SweepKind.INDEXED).update(**whose):
            return  # it stays so when a report says nothing of its indexes
        if job.sweep_id:
            (self._left if job.likeness is None else self._broken).add(job.sweep_id)
        job.sweep_id = job.likeness = None
        if indexed:
            self._indexed.append((job, indexed))
        elif job.group:
            self._tasks.append((job, requeued))
        elif (likeness := likeness_of(job)) is not None:
            job.likeness = slot_of(job)
            self._alike[likeness].append(job)

    def assign(self) -> None:
        self._assign_arrays()
        self._assign_indexed()
        self._assign_bursts()
        save_all(Sweep, list({id(sweep): sweep for _, sweep in self._members}.values()))
        for job, sweep in self._members:
            job.sweep_id = sweep.pk

    def finish(self, written: Iterable[Job]) -> None:
        changed = {job.sweep_id for job in written if job.sweep_id} | self._left | self._broken
        for ids, sweep in self._stored_members:
            _move(ids, sweep)
        for part, whole in self._merged:
            part.jobs.update(sweep=whole)
            self._broken = {whole.pk if pk == part.pk else pk for pk in self._broken}
            part.delete()
        for earlier, later in self._reused:
            earlier.jobs.filter(submitted_at__gte=later.submitted_at).update(sweep=later)
            changed.add(earlier.pk)
        for pk in self._broken:
            changed.update(self._split(pk))
        changed.update(
            job.sweep_id for job, indexed in self._indexed if job.sweep_id and indexed_jobs.store(job, indexed)
        )
        note_changes(changed)

    def _new(self, kind: SweepKind, key: object, like: Job | Sweep, at: datetime) -> Sweep:
        """All its tasks have its owner and its project, which decide who may see them and act on them."""
        whose = {"provider": self._provider, "owner": like.owner, "project": like.project}
        return Sweep(kind=kind, key=str(key), submitted_at=at, last_submitted_at=at, **whose)

    def _assign_arrays(self) -> None:
        """Ids are reused, but all the tasks of an array have its submit time until they are requeued.

        A task that is known only from after a requeue belongs to the last array with its id that came before it.
        Tasks that are moved to another project become a sweep of their own.
        """
        known = defaultdict(list)
        stored = self._sweeps.filter(kind=SweepKind.ARRAY, key__among={job.group for job, _ in self._tasks})
        for sweep in stored.order_by("submitted_at") if self._tasks else ():
            known[sweep.key, sweep.owner, sweep.project].append(sweep)
        for job, requeued in sorted(self._tasks, key=lambda task: _submitted(task[0])):
            arrays = known[job.group, job.owner, job.project]
            at, exact = _submitted(job), job.submitted_at and not requeued
            before = next((it for it in reversed(arrays) if it.submitted_at <= at), None)
            if before and (before.submitted_at == at or not exact):
                sweep = before
            elif not before and arrays and arrays[0].only_requeued:
                sweep = arrays[0]
                sweep.submitted_at = at
            else:
                sweep = self._new(SweepKind.ARRAY, job.group, job, at)
                sweep.only_requeued = True
                arrays.insert(arrays.index(before) + 1 if before else 0, sweep)
                self._reused += [(before, sweep)] if before and before.pk else []
            sweep.only_requeued = sweep.only_requeued and not exact
            sweep.last_submitted_at = max(sweep.last_submitted_at, at)
            self._members.append((job, sweep))

    def _assign_indexed(self) -> None:
        stored = self._sweeps.filter(kind=SweepKind.INDEXED, pk__among=self._left)
        known = {sweep.key: sweep for sweep in stored} if self._indexed else {}
        for job, _ in self._indexed:
            sweep = known.get(job.native_id) or self._new(SweepKind.INDEXED, job.native_id, job, _submitted(job))
            sweep.owner, sweep.project = job.owner, job.project
            self._members.append((job, sweep))

    def _assign_bursts(self) -> None:
        links = {key: [_Link(_submitted(it), _submitted(it), it) for it in jobs] for key, jobs in self._alike.items()}
        if not links:
            return
        self._add_loose_neighbours(links)
        times = [link.first for its in links.values() for link in its]
        start, end = min(times) - BURST_GAP, max(times) + BURST_GAP
        bursts = self._sweeps.filter(kind=SweepKind.BURST, key__among=set(map(str, links)))
        for sweep in bursts.filter(last_submitted_at__gte=start, submitted_at__lte=end):
            links[int(sweep.key)].append(_Link(sweep.submitted_at, sweep.last_submitted_at, sweep))
        for key, its in links.items():
            for chain in _chains(its):
                self._join(key, chain)

    def _add_loose_neighbours(self, links: dict[int, list[_Link]]) -> None:
        """The stored jobs in no sweep that may be chained to these. Such a chain is too short for a burst."""
        moving, asked = {job.pk for jobs in self._alike.values() for job in jobs}, set[int]()
        found = [(key, link.first) for key, its in links.items() for link in its]
        for _ in range(BURST_SIZE):
            slots = {
                slot: key for key, at in found for step in (-1, 0, 1) if (slot := _slot(key, at, step)) not in asked
            }
            if not slots:
                return
            asked.update(slots)
            loose, found = Job.objects.filter(MAY_JOIN_BURST, likeness__among=set(slots)), []
            for pk, provider, its_slot, at in loose.values_list("pk", "provider", "likeness", "submitted_at"):
                if provider == self._provider.pk and pk not in moving and its_slot is not None and at:
                    links[slots[its_slot]].append(_Link(at, at, pk))
                    found.append((slots[its_slot], at))

    def _join(self, key: int, chain: list[_Link]) -> None:
        jobs = [link.item for link in chain if isinstance(link.item, Job)]
        bursts = sorted((link.item for link in chain if isinstance(link.item, Sweep)), key=attrgetter("pk"))
        if not jobs or (not bursts and len(chain) < BURST_SIZE):
            return
        sweep = bursts[0] if bursts else self._new(SweepKind.BURST, key, jobs[0], chain[0].first)
        sweep.submitted_at, sweep.last_submitted_at = chain[0].first, max(link.last for link in chain)
        self._members += [(job, sweep) for job in jobs]
        self._stored_members.append(([link.item for link in chain if isinstance(link.item, int)], sweep))
        self._merged += [(part, sweep) for part in bursts[1:]]

    def _split(self, pk: int) -> list[int]:
        """Chains what is left of a burst anew, and returns the ids of its parts. The longest keeps the burst's own."""
        burst, parts = self._sweeps.get(pk=pk), list[int]()
        links = [_Link(at, at, job) for job, at in burst.jobs.values_list("pk", "submitted_at") if at]
        for chain in sorted(_chains(links), key=len, reverse=True):
            sweep = None
            if len(chain) >= BURST_SIZE:
                sweep = self._new(SweepKind.BURST, burst.key, burst, chain[0].first) if parts else burst
                sweep.submitted_at, sweep.last_submitted_at = chain[0].first, chain[-1].last
                sweep.save()
                parts.append(sweep.pk)
            if sweep is not burst:
                _move([link.item for link in chain if isinstance(link.item, int)], sweep)
        if not parts:
            burst.delete()
        return parts


def _submitted(job: Job) -> datetime:
    return job.submitted_at or job.observed_at


def _move(ids: list[int], sweep: Sweep | None) -> None:
    for some in chunks(ids):
        Job.objects.filter(pk__in=some).update(sweep=sweep)
