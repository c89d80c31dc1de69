"""Writing to the ledger. The job store calls `record` in its own transaction, so a job and its usage go together.

Every write takes back from the totals what the run had added before, so doing one twice changes nothing.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import timedelta
from functools import cache, partial
from itertools import pairwise
from operator import attrgetter
from typing import Any

import msgspec
from django.conf import settings
from django.db import transaction
from django.db.models import Exists, F, Q, QuerySet, TextField
from django.db.models.functions import Cast
from django.dispatch import Signal
from django.utils import timezone
from msgspec.structs import astuple, replace

from fleet import projects
from fleet.batches import delete_in_steps, in_batches, work_off
from fleet.db import CHUNK, chunks, fingerprint, rewrite, write_rows
from fleet.models import Provider
from fleet.polling.freshness import current_providers
from jobs.models import RUN_ID, Allocation, Attempt, GpuSummary, GpuUse, Job
from jobs.usage import people
from jobs.usage.demand import DemandChanges
from jobs.usage.figures import KWH
from jobs.usage.live import Horizons
from jobs.usage.models import Backlog, DemandTotal, SeenName, Total, UsageInterval, UsageRun
from jobs.usage.periods import day_of, milliseconds, moment_of, month_of
from jobs.usage.runs import ROUNDING, UNCERTAIN, Interval, Run, clipped
from jobs.usage.sightings import Reader, Sighting, describe, note_size
from jobs.usage.totals import AMOUNTS, CHARGE, NAMES, Changes, with_amounts

KEPT_DAYS = 3660
MOST_METERED = 500  # live runs whose readings are taken in one poll: those that have waited longest

runs_checked = Signal()  # sent inside the transaction, with the `runs` that an upgrade or a second provider brought

_OF_RUN = ("id", *Run.__struct_fields__[1:-1])
_OF_INTERVAL = (*Interval.__struct_fields__, *AMOUNTS, "run", "provider", "kind", "seen", "currency", "live", "day")
_OF_WAITING = ("asked", "asked_model", "asked_partition", "cause", "cause_since", "earlier_causes")
_OF_PEAK = ("peak_mib", "card_mib", "peak_shared")
_OF_NAME = ("provider", "kind", "name")
_RUNS = UsageRun.objects.values_list(*_OF_RUN)
_INTERVALS = (
    UsageInterval.objects.exclude(condition=CHARGE)
    .order_by("since", "pk")
    .values_list("run", *Interval.__struct_fields__)
)
_decode_summaries = msgspec.json.Decoder(list[GpuSummary]).decode
_names = attrgetter(*NAMES)


def load(wanted: Q) -> dict[int, Run]:
    runs = {row[0]: Run(*row) for row in _RUNS.filter(wanted)}
    for ids in chunks([pk for pk, run in runs.items() if run.seen]):
        for pk, *values in _INTERVALS.filter(run__id__among=ids):
            runs[pk].intervals.append(Interval(*values))
    return runs


def save(before: Mapping[int, Run], after: Iterable[Run]) -> None:
    """A run that is in `before` alone is deleted."""
    zone, changes, gone = settings.TIME_ZONE, Changes(), dict(before)
    runs, intervals, demand = [], [], DemandChanges()
    names: dict[int, set[tuple[str, ...]]] = defaultdict(set)  # by provider
    recounting = set(Backlog.objects.filter(task=Backlog.RECOUNT).values_list("provider", flat=True))
    for run in after:
        times = [at for item in run.intervals for at in (item.since, item.until) if at]
        times += filter(None, (run.queued, run.started, run.until, run.seen))
        run.first_day, run.last_day = day_of(min(times), zone), day_of(max(times), zone)
        run.zone = "" if run.provider in recounting else zone  # its totals are being cleared
        note_size(run)
        if (old := gone.pop(run.attempt, None)) == run:
            continue
        changes.add(old, take_back=True) if old else None
        changes.add(run)
        demand.replace(old, run)
        runs.append(run)
        about = (run.attempt, run.provider, run.kind, run.seen, run.currency, run.until is None)
        for item, (*readings, cost) in with_amounts(run) if run.intervals or run.cost else ():
            cost_given = None if run.cost is None else cost
            intervals.append((*astuple(item), *readings, cost_given, *about, day_of(item.since, zone)))
        if run.outcome:
            names[run.provider].update(map(_names, (run, *run.intervals)))
    for run in gone.values():
        changes.add(run, take_back=True)
        demand.replace(run, None)
    for ids in chunks([run.attempt for run in runs if run.attempt in before]):
        UsageInterval.objects.filter(run__id__among=ids).delete()
    for ids in chunks(list(gone)):
        UsageRun.objects.filter(pk__in=ids).delete()
    write_rows(UsageRun, _OF_RUN, [astuple(run)[:-1] for run in runs if run.attempt in before])
    write_rows(UsageRun, _OF_RUN, [astuple(run)[:-1] for run in runs if run.attempt not in before], new=True)
    write_rows(UsageInterval, _OF_INTERVAL, intervals)
    changes.save()
    demand.save()
    _note_names(names)


def _note_names(names: Mapping[int, Iterable[tuple[str, ...]]]) -> None:
    by_kind = ((pk, *column) for pk, rows in names.items() for column in zip(NAMES, *rows, strict=True))
    if seen := {(pk, kind, name) for pk, kind, *all in by_kind for name in set(all) if name}:
        known = SeenName.objects.filter(kind__in=NAMES, name__among={name for _, _, name in seen})
        new = seen - set(known.values_list(*_OF_NAME))
        write_rows(SeenName, _OF_NAME, list(new))
        if named := [(pk, str(name)) for pk, kind, name in new if kind == "project"]:
            projects.note_names(named)
        if any(kind == "owner" for _, kind, _ in new):
            people.note_owners()


def amend(run_ids: Iterable[int], change: Callable[[Run], None]) -> None:
    for ids in chunks(sorted(set(run_ids))):
        before = load(Q(pk__in=ids))
        after = [replace(run) for run in before.values()]
        for run in after:
            change(run)
        save(before, after)


def record(
    provider: Provider, sightings: Sequence[Sighting], superseded: Collection[int], gap: timedelta, took: float = 0
) -> None:
    """`superseded`: the attempts that are not their job's latest. `gap`: the longest allowed time between polls."""
    before = load(Q(pk__among={seen.attempt.run_id for seen in sightings}))
    latest, identity = {seen.attempt.id: seen for seen in sightings}, cache(fingerprint)
    twins, new = _twins(provider), [seen for seen in latest.values() if seen.attempt.run_id not in before]
    ids = {identity(seen.job.native_id) for seen in (*new, *(it for it in sightings if twins or it.over))}
    ids |= {identity(seen.job.group) for seen in new if seen.job.group}
    before |= load(Q(identity__among=ids, provider__in=[provider.pk, *twins]) & ~Q(pk__among=set(before)))
    _find_counted(provider, new, before.values())
    runs = {pk: replace(run) for pk, run in before.items()}
    fronts = {seen.job.front_id for seen in latest.values() if seen.job.front_id and seen.attempt.run_id not in runs}
    projects = dict(Job.objects.filter(pk__in=fronts).values_list("pk", "project")) if fronts else {}
    reports = [seen.report for seen in sightings if seen.report and not seen.report.gpu_model]
    reader = Reader(provider.pk, {item.node for it in reports for item in it.holdings if not item.model}, gap, took)
    applied, outdated, provider_id = {}, [], provider.pk
    arrays = {(run.native_id, run.queued): run for run in before.values() if run.asked_model is not None}
    horizons = cache(lambda: Horizons(timezone.now()))
    for seen in sightings:
        job, pk = seen.job, seen.attempt.run_id
        if pk not in runs:
            runs[pk] = Run(pk, provider_id, identity(job.native_id), job.native_id, str(job.kind))
            runs[pk].hub_project, runs[pk].covered = projects.get(job.front_id or 0, ""), seen.attempt.covered
            if (queued := seen.attempt.queued_at) and (array := arrays.get((job.group, milliseconds(queued)))):
                seen = _as_task_of(array, runs[pk], seen, horizons)
        if twins and seen.report and not seen.over and milliseconds(seen.at) < runs[pk].seen:
            outdated.append(job.pk)  # another provider has seen the run since
        elif runs[pk].provider == provider_id or _takes_from_twin(runs[pk], seen):
            reader.apply(runs[pk], seen)
            applied[seen.attempt.id] = seen
    for pk, seen in applied.items():
        run, at = runs[seen.attempt.run_id], milliseconds(seen.at)
        describe(run, seen.job, seen.attempt, at, superseded=pk in superseded)
        run.seen = run.seen or at
    take_readings({pk: runs[seen.attempt.run_id] for pk, seen in applied.items() if seen.over})
    if twins:
        # A report that does not change confirms its run, which it may only do while the two agree.
        changed = {run.native_id for pk, run in runs.items() if pk in before and run.intervals != before[pk].intervals}
        disagreeing = Q(pk__in=outdated) | Q(provider__in=twins, native_id__in=changed, listed=True)
        Job.objects.filter(disagreeing).update(fingerprint=0)
        # Until a join is checked, two runs of an id may be copies of one, of which the best known must stay whole.
        joining = set(Backlog.objects.filter(task=Backlog.CHECK).values_list("provider", flat=True))
        _keep_apart(run for run in runs.values() if run.provider not in joining)
    alike = _by_id(runs.values())
    for seen in applied.values():
        if len(of_its_id := alike[seen.job.native_id]) > 1:
            _remove_overlaps(runs[seen.attempt.run_id], of_its_id)
    save(before, runs.values())


def _as_task_of(array: Run, task: Run, seen: Sighting, horizons: Callable[[], Horizons]) -> Sighting:
    """A task gets a run of its own only as it leaves its array, with which it has waited until then."""
    for name in _OF_WAITING:
        setattr(task, name, getattr(array, name))
    if seen.last_seen or array.started or array.until:
        return seen
    return seen._replace(last_seen=moment_of(max(array.seen, horizons().of(array)[0])))


def _twins(provider: Provider) -> set[int]:
    """Also those that are being deleted, since what is left of their runs stays with the cluster."""
    return set(Provider.objects.filter(cluster=provider.cluster).values_list("pk", flat=True)) - {provider.pk}


def _remove_overlaps(run: Run, alike: Iterable[Run]) -> None:
    """Times that shift make one run look like two. The provider's record stands, or else its later report."""
    for other in (it for it in alike if it is not run and it.provider == run.provider):
        worse, better = sorted((run, other), key=attrgetter("recorded", "attempt"))
        for held in (item for item in better.intervals if item.condition != UNCERTAIN):
            later = clipped(worse.intervals, held.until, None) if held.until else []
            worse.intervals = clipped(worse.intervals, 0, held.since) + later


def _by_id(runs: Iterable[Run]) -> dict[str, list[Run]]:
    alike = defaultdict(list)
    for run in runs:
        alike[run.native_id].append(run)
    return alike


def _keep_apart(runs: Iterable[Run]) -> None:
    """Two providers can divide a job into runs differently. A run holds nothing once the next with its id is queued."""
    in_order = sorted((it for it in runs if it.queued and not it.unchecked), key=attrgetter("native_id", "queued"))
    for run, after in pairwise(in_order):
        if after.queued and run.native_id == after.native_id and run.queued != after.queued and not run.recorded:
            lasting = [item for item in run.intervals if item.until is None and item.since < after.queued]
            run.intervals = clipped((item for item in run.intervals if item.until), 0, after.queued) + lasting


def _takes_from_twin(run: Run, seen: Sighting) -> bool:
    """Whether a second provider of the cluster has news. It takes over a live run that the first has lost sight of."""
    report = seen.report
    if report is None or seen.over:
        return bool(report and (run.until is None or run.outcome == "lost" or report.accounted))
    if run.recorded or milliseconds(seen.at) < run.seen:
        return False
    unseen = run.until or any(item.until is None and item.condition == UNCERTAIN for item in run.intervals)
    run.provider = seen.job.provider_id if unseen else run.provider
    return True


def abandoned_runs(provider: Provider, kinds: Sequence[str]) -> list[int]:
    """The live runs that it has just listed, of the providers of its cluster that have fallen silent."""
    if not (twins := _twins(provider)):
        return []
    horizons = Horizons(timezone.now()).by_kind
    silent = [pk for pk in twins if any(horizons.get((pk, kind), (0, True))[1] for kind in kinds)]
    seen = Attempt.objects.filter(job__provider=provider, job__listed=True, job__last_seen_at=None, ended_at=None)
    runs = UsageRun.objects.filter(provider__in=silent, until=None, kind__in=kinds, pk__in=seen.values(run=RUN_ID))
    return list(runs.values_list("pk", flat=True))


def take_over(provider: Provider, run_ids: Iterable[int]) -> None:
    horizons = Horizons(timezone.now())

    def change(run: Run) -> None:
        if run.until is None:
            if not any(item.until is None and item.condition == UNCERTAIN for item in run.intervals):
                run.seen = max(run.seen, horizons.of(run)[0])  # the new provider's last good poll may be older
            run.provider = provider.pk

    amend(run_ids, change)


def _find_counted(provider: Provider, new: Sequence[Sighting], runs: Iterable[Run]) -> None:
    """Points these attempts to the runs that they are: those of a pruned job, or of another provider of the cluster."""
    alike, pairs = _by_id(runs), []
    for job, attempt, *_ in (seen for seen in new if seen.job.native_id in alike):
        times = [milliseconds(at) if at else None for at in (attempt.queued_at, attempt.started_at, attempt.ended_at)]
        pairs += [(far, run, attempt) for run in alike[job.native_id] if (far := _distance(run, *times)) is not None]
    if not pairs:
        return
    stored = Attempt.objects.filter(job__provider=provider, job__native_id__in={run.native_id for _, run, _ in pairs})
    taken, found = set(stored.values_list(RUN_ID, flat=True)), {}
    for _, run, attempt in sorted(pairs, key=lambda pair: pair[0]):
        if run.attempt not in taken and attempt.pk not in found:
            taken.add(run.attempt)
            attempt.counted_as = found[attempt.pk] = run.attempt
    rewrite(Attempt, ["counted_as"], list(found.items()))


def _distance(run: Run, queued: int | None, started: int | None, until: int | None) -> int | None:
    """None unless a run of the same id with these times is this one. Ids are reused, but never for two at once."""
    if not (queued or started or until or run.until):
        return 0  # nothing dates it, and both are live
    if started and run.started:
        apart = abs(started - run.started)
        overlap = max(started, run.started) < min(until or math.inf, run.until or max(run.seen, started))
        return apart if overlap or apart <= ROUNDING else None
    return ROUNDING + apart if queued and run.queued and (apart := abs(queued - run.queued)) <= ROUNDING else None


def cover(since: Mapping[int, int]) -> None:
    """By run, from when a scheduler is the billing source of its GPUs."""

    def change(run: Run) -> None:
        kept = clipped(run.intervals, 0, since[run.attempt])
        run.covered, run.outcome, run.intervals = True, run.outcome if kept else "", kept

    amend(since, change)


def name_after_servers(servers: Mapping[int, int]) -> None:
    """Takes the run of a hub's server by that of the job which it runs as."""
    names = {pk: run for ids in chunks(list(servers.values())) for pk, run in load(Q(pk__in=ids)).items()}
    served = set()

    def change(run: Run) -> None:
        server = names.get(servers[run.attempt], run)
        owner, run.hub_project = server.owner, run.hub_project or server.project
        run.owner, run.project = run.owner or owner, run.hub_project or run.project
        project = {"project": run.hub_project} if run.hub_project else {}
        run.intervals = [replace(item, owner=item.owner or owner, **project) for item in run.intervals]
        if owner and run.owner == owner and run.provider != server.provider:
            served.add((run.provider, server.provider, owner))

    amend(servers, change)
    people.note_served(served)


def name_models(provider: Provider, names: Sequence[str], **signal: Any) -> None:
    """Runs can be stored before their nodes, which then tell their model. A long history is left to `catch_up`."""
    held = _unnamed(provider.pk).values_list("attempt", flat=True)
    ids = [pk for some in chunks(names) for pk in held.filter(node__in=some)[: CHUNK + 1]]
    if len(ids) <= CHUNK:
        _name_models(provider.pk, ids)
    else:
        Backlog.objects.update_or_create(provider=provider, task=Backlog.NAME, defaults={"done_until": 0})


def _unnamed(provider_id: int) -> QuerySet[Allocation]:
    return Allocation.objects.filter(attempt__job__provider=provider_id, gpu_model="").exclude(attempt__gpus=0)


def _name_models(provider_id: int, attempt_ids: Sequence[int]) -> None:
    """By all of a run's nodes, which may be stored in different batches."""
    nodes = defaultdict(set)
    attempts = Attempt.objects.filter(pk__in=attempt_ids, allocations__gpu_model="")
    for pk, node in attempts.values_list(RUN_ID, "allocations__node"):
        nodes[pk].add(node)
    reader = Reader(provider_id, {node for some in nodes.values() for node in some})

    def named(run: Run, item: Interval) -> Interval:
        sizes = {reader.size("", node, moment_of(item.since), item.devices) for node in nodes[run.attempt]}
        if item.model or len(sizes) > 1:
            return item
        model, gpus = sizes.pop()
        run.model = run.model or model
        return replace(item, model=model, gpus=gpus if item.gpus == item.devices else item.gpus)

    amend(nodes, lambda run: setattr(run, "intervals", [named(run, item) for item in run.intervals]))


def _name_all(entry: Backlog, stop_at: float) -> None:
    """In the order of the attempts. More nodes may arrive meanwhile, and then it starts again."""
    still, done = Backlog.objects.filter(pk=entry.pk), entry.done_until
    left = _unnamed(entry.provider_id).filter(attempt__gt=done).order_by("attempt")

    def name(ids: Sequence[int]) -> None:
        nonlocal done
        if still.filter(done_until=done).update(done_until=ids[-1]):
            _name_models(entry.provider_id, ids)
            done = ids[-1]

    if ids := list(left.values_list("attempt", flat=True).distinct()[: 10 * CHUNK]):
        in_batches(ids, name, Provider.lock_all, stop_at)
    else:
        with transaction.atomic():
            Provider.lock_all()
            still.filter(done_until=done).delete()


def to_meter(attempt_ids: Collection[int]) -> list[int]:
    """Those whose turn it is, of the live attempts that have new readings."""
    if len(attempt_ids) <= MOST_METERED:
        return list(attempt_ids)
    run_ids = dict(Attempt.objects.filter(ended_at=None).exclude(counted_as=None).values_list("pk", RUN_ID))
    read_at = dict(UsageRun.objects.filter(until=None, holding=True).values_list("pk", "read_at"))
    return sorted(sorted(attempt_ids, key=lambda pk: read_at.get(run_ids.get(pk) or pk, math.inf))[:MOST_METERED])


def meter(attempt_ids: Collection[int]) -> None:
    """Takes these attempts' readings into the ledger."""
    for ids in chunks(list(attempt_ids)):
        run_ids = dict(Attempt.objects.filter(pk__in=ids).exclude(counted_as=None).values_list("pk", RUN_ID))
        before = load(Q(pk__in=[run_ids.get(pk, pk) for pk in ids]))
        runs = {pk: replace(run) for pk, run in before.items()}
        take_readings({pk: runs[run_ids.get(pk, pk)] for pk in ids if run_ids.get(pk, pk) in runs})
        save(before, runs.values())


def meter_one(instance: GpuUse, **signal: Any) -> None:
    """A platform's own readings can arrive after the end of their run."""
    meter([instance.attempt_id])


def take_readings(runs: Mapping[int, Run]) -> None:
    if not runs:
        return
    uses = GpuUse.objects.filter(attempt__id__among=runs).values_list("attempt", Cast("gpus", TextField()))
    for attempt, text in uses:
        run, summaries = runs[attempt], _decode_summaries(text)
        measured = round(1000 * sum(item.seconds for item in summaries))
        if attempt == run.attempt or measured > run.measured:  # a second provider may have seen less of it
            run.measured, run.used = measured, round(10 * sum(item.util_seconds for item in summaries))
            run.idle = round(1000 * sum(item.idle_seconds for item in summaries))
            run.metered = round(1000 * sum(item.seconds for item in summaries if item.energy_wh))
            run.energy = round(sum(item.energy_wh or 0 for item in summaries) * KWH / 1000)
        read = [item for item in summaries if item.peak_mem_mib is not None]
        if read and (attempt == run.attempt or run.peak_mib is None or measured >= run.measured):
            fullest = max(read, key=lambda item: item.peak_mem_mib or 0)
            run.peak_mib, run.card_mib = fullest.peak_mem_mib, fullest.mem_total_mib
            run.peak_shared = any(item.shared or item.part is not None for item in read)
        run.read_at = round(1000 * max((item.at for item in summaries), default=0))


def catch_up(seconds: float = math.inf) -> bool:
    """Does what an upgrade, a twin, late nodes, a recount or a new time zone has left. False if not done in time."""
    stop_at, zone = time.monotonic() + seconds, settings.TIME_ZONE
    # Unlike "not equal", the last two use the index.
    kinds = ((Q(unchecked=True), "pk"), (Q(zone__lt=zone), "zone"), (Q(zone__gt=zone), "zone"))
    while True:
        entry = Backlog.objects.filter(task__in=(Backlog.CHECK, Backlog.RECOUNT, Backlog.NAME)).first()
        for due, order in kinds:
            if ids := list(UsageRun.objects.filter(due).order_by(order).values_list("pk", flat=True)[: 10 * CHUNK]):
                break
        if not (entry or ids) or time.monotonic() > stop_at:
            return not (entry or ids)
        if entry:
            (_name_all if entry.task == Backlog.NAME else _prepare)(entry, stop_at)
        else:
            in_batches(ids, partial(_check_due, due), Provider.lock_all, stop_at)


def _prepare(entry: Backlog, stop_at: float) -> None:
    """Marks a provider's runs as due. A recount then clears its totals, to which nothing is added meanwhile."""
    runs, still = UsageRun.objects.filter(provider=entry.provider_id), Backlog.objects.filter(pk=entry.pk)
    # Another process may finish first, and go on to count them again.
    runs, totals = runs.filter(Exists(still)), Total.objects.filter(Exists(still), provider=entry.provider_id)
    demand = DemandTotal.objects.filter(Exists(still), provider=entry.provider_id)
    steps: list[tuple[QuerySet[Any], Callable[[Sequence[int]], object]]] = [
        (runs.filter(zone__gt=""), lambda ids: runs.filter(pk__in=ids).update(zone="")),
        (totals, lambda ids: totals.filter(pk__in=ids).delete()),
        (demand, lambda ids: demand.filter(pk__in=ids).delete()),
    ]
    if entry.task == Backlog.CHECK:
        steps = [(runs.filter(unchecked=False), lambda ids: runs.filter(pk__in=ids).update(unchecked=True))]
    if all(work_off(rows, step, Provider.lock_all, stop_at) for rows, step in steps):
        with transaction.atomic():
            Provider.lock_all()
            still.delete()


def _check_due(due: Q, ids: Sequence[int]) -> None:
    _check(load(due & Q(pk__in=ids)))


def _check(before: dict[int, Run]) -> None:
    """Of the runs that several providers of one cluster have counted, the best known stays."""
    clusters, current = dict(Provider.objects.values_list("pk", "cluster")), current_providers()
    if len(set(clusters.values())) < len(clusters):
        before = load(Q(identity__in={run.identity for run in before.values() if run.unchecked})) | before
    dropped = {}  # the run that stands for each

    def rank(run: Run) -> tuple[int, ...]:
        known = run.until or 0 if run.outcome == "lost" else 2**62
        return known, run.recorded, run.until is not None, run.provider in current, -run.provider

    kept: dict[tuple[str, str], list[tuple[Run, set[int]]]] = defaultdict(list)
    for run in sorted(before.values(), key=rank, reverse=True):
        alike = kept[clusters[run.provider], run.native_id]
        others = (item for item in alike if run.provider not in item[1])
        near = [
            (far, *item)
            for item in others
            if (far := _distance(item[0], run.queued, run.started, run.until)) is not None
        ]
        if not near:
            alike.append((replace(run, unchecked=False), {run.provider}))
            continue
        _, best, providers = min(near, key=lambda item: item[0])
        providers.add(run.provider)
        for name in (*AMOUNTS[:-1], *_OF_PEAK) if run.measured > best.measured else ():
            setattr(best, name, getattr(run, name))
        for name in _OF_WAITING if best.asked_model is None and run.asked_model is not None else ():
            setattr(best, name, getattr(run, name))
        dropped[run.attempt] = best.attempt
    for names in chunks(list({before[pk].native_id for pk in dropped})):
        counted = Attempt.objects.filter(job__native_id__in=names).values_list("pk", RUN_ID)
        rewrite(Attempt, ["counted_as"], [(pk, dropped[old]) for pk, old in counted if old in dropped])
    save(before, [run for alike in kept.values() for run, _ in alike])
    runs_checked.send(UsageRun, runs=[run for run in before.values() if run.unchecked])


def check_cluster(cluster: str, **signal: Any) -> None:
    """Providers have turned out to be one cluster. Each pair of runs has one from a provider other than the first."""
    later = list(Provider.objects.filter(cluster=cluster).order_by("pk").values_list("pk", flat=True))[1:]
    Backlog.objects.bulk_create(Backlog(provider_id=pk, task=Backlog.CHECK) for pk in later)


def hand_over(provider: Provider, rows: QuerySet[Any], **signal: Any) -> None:
    """A deleted provider's rows are about to go. Usage belongs to the cluster, so it stays if that has another."""
    twins = Provider.objects.filter(cluster=provider.cluster, deleting=False).exclude(pk=provider.pk)
    if rows.model is UsageRun and (heir := twins.order_by(F("archived_at").desc(nulls_first=True), "pk").first()):
        ids = list(rows.values_list("pk", flat=True))
        if Backlog.objects.filter(task=Backlog.CHECK).exists() or UsageRun.objects.filter(unchecked=True).exists():
            # Two copies of a run can be told only while they have different providers.
            _check(load(Q(identity__in=rows.values("identity"), provider__cluster=provider.cluster)))
        amend(ids, lambda run: setattr(run, "provider", heir.pk))


def recount() -> None:
    """Makes the totals again. No interval changes."""
    with transaction.atomic():
        Provider.lock_all()
        Backlog.objects.bulk_create(Backlog(provider=it, task=Backlog.RECOUNT) for it in Provider.objects.only("pk"))
    catch_up()


def first_kept_day() -> int:
    return month_of(timezone.localdate().toordinal() - max(KEPT_DAYS, settings.RETENTION_DAYS + 1))


def prune() -> None:
    delete_in_steps(UsageRun.objects.filter(last_day__lt=first_kept_day()).exclude(until=None))
    cuts = ("provider", "owner", "project", "model", "all")
    delete_in_steps(Total.objects.filter(cut__in=cuts, monthly__in=(0, 1), start__lt=first_kept_day()))
    delete_in_steps(DemandTotal.objects.filter(monthly__in=(0, 1), start__lt=first_kept_day()))
