"""Gives the running demo its past, newest first: ended jobs, usage and readings. Running it twice changes nothing.

Rows are inserted directly, in a fraction of the time that the ordinary stores take, since there is nothing to merge.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from functools import lru_cache
from itertools import groupby
from operator import add
from typing import Any

import msgspec
from django.db import connection, models, transaction
from django.utils import timezone
from msgspec.structs import replace

from dashboard.alerts.evaluation import evaluate
from dashboard.demo.causes import store_causes
from dashboard.demo.demand import cause_of, store_free_gpus
from dashboard.demo.node_history import store_node_history
from dashboard.demo.protocols.kubernetes import is_batch
from dashboard.demo.simulation.hardware import DAY, HISTORY_DAYS, HOUR, Node, Platform, Pool, Scenario, moment
from dashboard.demo.simulation.scheduler import World
from dashboard.demo.simulation.telemetry import host_at, memory_mib, power, read_card, temperature, use_at, usual_use
from dashboard.demo.simulation.workloads import PROFILES, End, Job, Role
from dashboard.demo.simulator import exporters_of
from dashboard.demo.visits import store_visits
from fleet.db import save_all
from fleet.metrics import history
from fleet.metrics.frames import (
    HALF,
    SINGLE,
    UNKNOWN,
    Frames,
    GpuColumn,
    HostColumn,
    merge_frames,
    pack,
    roll_up,
    unpack,
)
from fleet.metrics.history import FIVE_MINUTES, HOURLY, RAW, Tier
from fleet.models import ChangeCounter, Chunk, Fault, Feed, Machine, Provider, Series
from fleet.providers.reports import EndCause, Ending, Holding, JobKind, JobReport, JobState, Waiting
from jobs.efficiency.attribution import Link
from jobs.efficiency.summaries import sum_up
from jobs.failures.models import Failure
from jobs.failures.suspects.worker import review_now
from jobs.models import Allocation, Attempt, GpuSummary, GpuUse
from jobs.models import Job as StoredJob
from jobs.sync.ingest import store_jobs
from jobs.sync.sweeps.membership import slot_of
from jobs.usage import ledger
from jobs.usage.sightings import Sighting

_AS_REPORTED = (
    "native_id kind name owner project partition qos state native_state reason gpus gpu_model tasks nodes "
    "submitted_at started_at ended_at time_limit exit_code restarts ref"
)
_OF_LIKENESS = ("kind", "owner", "project", "name", "submitted_at")
_OF_ATTEMPT = "started_at ready_at ended_at reason gpus restarts"
_OF_USE = "gpus read_until idle_gpus idle_streak_seconds spark"

Columns = dict[str, Sequence[Any]]  # by field

Curve = list[float]  # a value for each time
Curves = list[Curve]  # a GPU's are in the order of GpuColumn
Held = list[tuple[Job, int]]  # the GPU's jobs, each with which of the job's GPUs it is

JOBS_AT_A_TIME = 500  # in one transaction, so that polls and actions need not wait long
UNMEASURED_ONE_IN, SUSPENDED_ONE_IN, UNSEEN_ONE_IN = 14, 23, 31
READING_LASTS = 90
_ENDS = {
    End.COMPLETED: (JobState.SUCCEEDED, "", None),
    End.FAILED: (JobState.FAILED, "Exit code {code}", None),
    End.OUT_OF_MEMORY: (JobState.FAILED, "Out of memory", EndCause.OUT_OF_MEMORY),
    End.TIMEOUT: (JobState.FAILED, "Reached its time limit", EndCause.TIME_LIMIT),
    End.NODE_FAIL: (JobState.FAILED, "A node failed", EndCause.NODE_FAILURE),
    End.CANCELLED: (JobState.STOPPED, "Cancelled", None),
}

NODES_AT_A_TIME = 12
RAW_EVERY = 60

Packed = dict[tuple[Series, int], bytes]  # chunks, by series and start

FULL_HISTORY_UP_TO = 1000  # GPUs
LAST_LOOK = 12 * HOUR  # before the epoch


# Bulk inserts


def insert_ended(provider: Provider, reports: Sequence[JobReport]) -> tuple[list[int], list[int]]:
    """Each report is a whole job that is not stored yet. Returns the keys of the jobs and of their attempts."""
    queued = [report.submitted_at for report in reports]
    jobs = insert(
        StoredJob,
        **_columns(reports, _AS_REPORTED),
        provider=[provider.pk] * len(reports),
        label=[report.label or report.native_id for report in reports],
        likeness=[slot_of(StoredJob(**{name: getattr(it, name) for name in _OF_LIKENESS})) for it in reports],
        queued_at=queued,
        observed_at=[timezone.now()] * len(reports),
    )
    outcomes = [report.state for report in reports]
    attempts = insert(
        Attempt, **_columns(reports, _OF_ATTEMPT), job=jobs, queued_at=queued, eligible_at=queued, outcome=outcomes
    )
    holds = [(pk, report, item) for pk, report in zip(attempts, reports, strict=True) for item in report.holdings]
    insert(
        Allocation,
        **_columns([report for _, report, _ in holds], "started_at ended_at"),
        **_columns([item for *_, item in holds], "node gpus"),
        attempt=[pk for pk, *_ in holds],
        gpu_model=[item.model for *_, item in holds],
    )
    failed = [(job, attempt, it) for job, attempt, it in zip(jobs, attempts, reports, strict=True) if it.ending]
    insert(
        Failure,
        **_columns([report for *_, report in failed], "ended_at exit_code"),
        job=[job for job, *_ in failed],
        attempt=[attempt for _, attempt, _ in failed],
        provider=[provider.pk] * len(failed),
        ending=[msgspec.json.encode(report.ending).decode() for *_, report in failed],
    )
    return jobs, attempts


def insert_uses(by_attempt: Mapping[int, GpuUse]) -> None:
    insert(GpuUse, **_columns(list(by_attempt.values()), _OF_USE), attempt=list(by_attempt))


def _columns(items: Sequence[object], names: str) -> Columns:
    return {name: [getattr(item, name) for item in items] for name in names.split()}


def insert(model: type[models.Model], **given: Sequence[Any]) -> list[int]:
    """Other fields get their defaults. Returns the new keys: the highest, since SQLite has one writer at a time."""
    if not (count := len(next(iter(given.values())))):
        return []
    columns: Columns = {}
    for field in model._meta.fields:
        if field.name in given:
            columns[f'"{field.column}"'] = _storable(field, given[field.name])
        elif not (field.primary_key or field.null):
            columns[f'"{field.column}"'] = [field.get_db_prep_save(field.get_default(), connection)] * count
    statement = f"INSERT INTO {model._meta.db_table} ({', '.join(columns)}) VALUES ({', '.join(['%s'] * len(columns))})"
    with connection.cursor() as cursor:
        cursor.executemany(statement, list(zip(*columns.values(), strict=True)))
    return sorted(model._default_manager.order_by("-pk").values_list("pk", flat=True)[:count])


def _storable(field: "models.Field[Any, Any]", values: Sequence[Any]) -> Sequence[Any]:
    if isinstance(field, models.JSONField):
        return [msgspec.json.encode(value).decode() for value in values]
    if isinstance(field, models.DateTimeField):
        return list(map(_stored_time, values))
    return values


@lru_cache(maxsize=4096)  # a job's few times recur in all its rows
def _stored_time(moment: Any) -> str | None:
    return connection.ops.adapt_datetimefield_value(moment)


# One GPU's readings over a period, computed job by job, which is faster than moment by moment


def sampled(pool: Pool, held: Held, times: range) -> tuple[Curves, Curves]:
    """The means and the peaks. One reading at each time serves as both."""
    curves = uses, memories, temperatures, watts = _unheld(pool, times)
    for job, rank in held:
        first, last = (max(0, -(-(at - times.start) // times.step)) for at in (job.ready, job.ended or times.stop))
        ready = job.ready
        read = [use_at(job, rank, at - ready) for at in times[first:last]]
        uses[first:last] = read
        memories[first:last] = [memory_mib(job, rank) / 1024] * len(read)
        temperatures[first:last] = map({use: temperature(use, rank) for use in set(read)}.__getitem__, read)
        watts[first:last] = map({use: power(pool, use) for use in set(read)}.__getitem__, read)
    return curves, curves


def hourly(pool: Pool, held: Held, times: range) -> tuple[Curves, Curves]:
    """The means and the peaks. A job counts in each step for the part of it that it ran."""
    means, peaks = _unheld(pool, times), _unheld(pool, times)
    unheld = [curve[0] for curve in means]
    for job, rank in held:
        end, memory = job.ended or times.stop, memory_mib(job, rank) / 1024
        rests = min(end, job.ready + job.idle_after)
        for since, until, uses in ((job.ready, rests, usual_use(job, rank)), (rests, end, (0, 0))):
            if shares := since < until and _shares(since, until, times):
                usual, most = ((use, memory, temperature(use, rank), power(pool, use)) for use in uses)
                for mean, peak, base, value, top in zip(means, peaks, unheld, usual, most, strict=True):
                    for step, share in shares:
                        mean[step] += (value - base) * share
                        if top > peak[step]:
                            peak[step] = top
    return means, peaks


def _unheld(pool: Pool, times: range) -> Curves:
    return [[value] * len(times) for value in read_card(pool, None, 0, 0)]


def _shares(since: int, until: int, times: range) -> list[tuple[int, float]]:
    """The steps that the time touches, and how much of each."""
    start, end = (
        (max(since, times.start) - times.start) / times.step,
        (min(until, times.stop) - times.start) / times.step,
    )
    return [
        (step, share)
        for step in range(int(start), int(end) + 1)
        if (share := min(end, step + 1) - max(start, step)) > 0
    ]


# Ended jobs with their usage, and the summaries of GPU use that polls would have made


def store_ended(jobs: Iterable[Job]) -> None:
    ordered = sorted(filter(_is_whole_job, jobs), key=lambda job: job.submitted)
    machines = dict(Machine.objects.values_list("name", "pk"))
    for platform in Platform:
        provider = Provider.objects.get(name=platform)
        for batch in _batches([job for job in ordered if job.platform is platform]):
            _store(provider, batch, machines)
    ChangeCounter.bump("jobs")


def _is_whole_job(job: Job) -> bool:
    """The pods of an indexed Job are one job, which the polls store."""
    return not job.sweep or job.platform is Platform.SLURM


def _store(provider: Provider, jobs: list[Job], machines: dict[str, int]) -> None:
    reports = {job: report_of(job) for job in jobs}
    measured = [job for job in jobs if (job.role or job.submitted % UNMEASURED_ONE_IN) and job.ended > job.ready]
    uses = {job: _summary(job, job.ended, machines) for job in measured}
    with transaction.atomic():
        provider.lock()
        # The provider may still list the newest jobs, and its own record of those is kept.
        native_ids = [report.native_id for report in reports.values()]
        stored = _attempts(provider, native_ids)
        # Only the ordinary store gathers jobs into sweeps.
        staged = [it for it in jobs if it.role is Role.STAGED and (reports[it].native_id, it.submitted) not in stored]
        if store_jobs(provider, [reports[job] for job in staged], timezone.now()):
            stored = _attempts(provider, native_ids)
        known = {job: stored[key] for job in jobs if (key := (reports[job].native_id, job.submitted)) in stored}
        _replace({attempt: uses[job] for job, attempt in known.items() if job in uses})
        new = [job for job in jobs if job not in known]
        job_ids, attempts = insert_ended(provider, [reports[job] for job in new])
        insert_uses({attempt: uses[job] for job, attempt in zip(new, attempts, strict=True) if job in uses})
        ends = [_sighting(provider, reports[job], *ids) for job, *ids in zip(new, job_ids, attempts, strict=True)]
        sightings = [seen for job, end in zip(new, ends, strict=True) for seen in _with_wait(job, end)]
        ledger.record(provider, sightings, (), timedelta())
    store_causes({pk: job for job, pk in [*known.items(), *zip(new, attempts, strict=True)] if reports[job].ending})


def _sighting(provider: Provider, report: JobReport, job_id: int, attempt_id: int) -> Sighting:
    label = report.label or report.native_id
    job = StoredJob(pk=job_id, provider=provider, native_id=report.native_id, label=label, kind=report.kind)
    attempt = Attempt(pk=attempt_id, started_at=report.started_at, ended_at=report.ended_at, gpus=report.gpus)
    attempt.outcome, attempt.queued_at, attempt.eligible_at = report.state, report.submitted_at, report.submitted_at
    return Sighting(job, attempt, report, timezone.now(), None, report.started_at, over=True)


def _with_wait(job: Job, end: Sighting) -> list[Sighting]:
    """As if polls had seen it in the queue from its submission to its start."""
    if job.platform is Platform.HUB or not end.report or job.submitted % UNSEEN_ONE_IN == 0:
        return [end]
    times = {"started_at": None, "ended_at": None, "ready_at": None, "accounted": False, "suspended_seconds": None}
    report = replace(end.report, state=JobState.QUEUED, waiting=Waiting(cause=cause_of(job)), holdings=(), **times)
    queued = Sighting(end.job, end.attempt, report, moment(job.submitted), None, None, over=False)
    return [queued, end._replace(last_seen=moment(job.started))]


def summarise_running(jobs: Iterable[Job]) -> None:
    """From each one's start to its nodes' last reading, where the next poll carries on."""
    running = list(filter(_is_whole_job, jobs))
    for site in (Platform.SLURM, Platform.KUBERNETES):
        provider = Provider.objects.get(name=site)
        for batch in _batches([job for job in running if job.platform.site == site]):
            with transaction.atomic():
                provider.lock()
                names = {node.name for job in batch for node, _ in job.slots}
                rows = Machine.objects.filter(name__in=names).values_list("name", "pk", "gpus_at")
                machines, read = {name: pk for name, pk, _ in rows}, {name: at for name, _, at in rows if at}
                attempts = _attempts(provider, [_holder_id(job) for job in batch], ended_at=None)
                uses: dict[int, GpuUse] = {}
                for job in batch:
                    attempt = attempts.get((_holder_id(job), job.submitted))
                    if attempt and all(node.name in read for node in job.by_node):
                        until = max(read[node.name] for node in job.by_node).timestamp()
                        uses |= {attempt: _summary(job, until, machines)} if until >= job.ready + 1 else {}
                _replace(uses)
    ChangeCounter.bump("metrics")


def _batches(jobs: list[Job]) -> list[list[Job]]:
    return [jobs[first : first + JOBS_AT_A_TIME] for first in range(0, len(jobs), JOBS_AT_A_TIME)]


def _holder_id(job: Job) -> str:
    return str(job.id) if job.platform is Platform.SLURM else job.uid("job" if is_batch(job) else "pod")


def _attempts(provider: Provider, native_ids: Sequence[str], **only: Any) -> dict[tuple[str, int], int]:
    rows = Attempt.objects.filter(job__provider=provider, job__native_id__in=native_ids, **only)
    found = rows.values_list("job__native_id", "queued_at", "pk")
    return {(native_id, int(queued_at.timestamp())): pk for native_id, queued_at, pk in found if queued_at}


def _replace(uses: dict[int, GpuUse]) -> None:
    GpuUse.objects.filter(attempt__in=list(uses)).delete()
    insert_uses(uses)
    ledger.meter(uses)


def report_of(job: Job) -> JobReport:
    assert job.end
    state, reason, cause = _ENDS[job.end]
    model = job.pool.listed_as
    report = JobReport(
        native_id=_holder_id(job),
        name=job.name,
        owner=job.person.name,
        project=job.person.project,
        partition=job.pool.partition,
        state=state,
        native_state=job.end.value,
        reason=reason.format(code=job.exit_code),
        exit_code=job.exit_code if job.end in (End.COMPLETED, End.FAILED) else None,
        gpus=job.gpus,
        gpu_model=model,
        holdings=tuple(Holding(node.name, len(indices), None, model) for node, indices in job.by_node.items()),
        submitted_at=moment(job.submitted),
        started_at=moment(job.started),
        ready_at=moment(job.ready) if job.startup else None,
        ended_at=moment(job.ended),
        time_limit=job.limit,
        restarts=0,
        listed=False,
    )
    if state is JobState.FAILED:
        blamed = (job.blow.node if job.blow else job.slots[0][0].name) if job.end is End.NODE_FAIL else ""
        report.ending = Ending(cause=cause, node=blamed, mem_mib=job.mem_mib // len(job.by_node))
    if job.platform is Platform.SLURM:
        report.qos, report.accounted, report.ref = "normal", True, {"stdout": job.output_path}
        was_suspended = not (job.role or job.submitted % SUSPENDED_ONE_IN)
        report.suspended_seconds = (job.ended - job.started) // 3 if was_suspended else 0
        if job.sweep:
            report.group, report.label = str(job.sweep.id), f"{job.sweep.id}_{job.task}"
            report.ref |= {"array": job.sweep.id, "task": job.task}
    else:
        report.end_is_guessed = job.submitted % UNSEEN_ONE_IN == 0  # as if it had ended during an outage
    # `ref` is the adapter's own: from these values it concludes that no action is possible on the job.
    if job.platform is Platform.KUBERNETES:
        report.name, report.label = job.kubernetes_name, f"{job.namespace}/job/{job.kubernetes_name}"
        report.native_state = "Complete" if job.end is End.COMPLETED else "Failed"
        report.ref = {"resource": "jobs", "name": report.name, "controller": "", "selector": {}, "gone": True}
        report.ref |= {"managed": False, "limit": None, "pod_limit": None}
    elif job.platform is Platform.HUB:
        # Named after its day, so that it is never taken for a run of a server that the hub still has.
        name = f"{job.name or 'notebook'}-{moment(job.submitted):%m%d}"
        report.native_id, report.name, report.kind = f"{job.person.name}/{name}", name, JobKind.SERVER
        report.partition, report.native_state, report.reason = PROFILES[job.gpus], "removed", ""
        report.ref = {"user": job.person.name, "server": name}
    return report


def _summary(job: Job, read_at: float, machines: dict[str, int]) -> GpuUse:
    """`read_at` keeps its fraction: alerts trust no summary that is older than its machine's last reading."""
    until = int(read_at)
    seconds = until - job.ready
    summaries = []
    for rank, (node, index) in enumerate(job.slots):
        level, _ = usual_use(job, rank)
        busy = min(seconds, job.idle_after) if level else 0
        joules = power(job.pool, level) * busy + power(job.pool, 0) * (seconds - busy)
        summary = GpuSummary(
            node=node.name,
            index=index,
            machine=machines.get(node.name, 0),
            link=Link.LABEL,
            samples=seconds // 15,
            seconds=seconds,
            util_seconds=round(level * busy),
            idle_seconds=seconds - busy,
            energy_wh=round(joules / 3600),
            peak_mem_mib=memory_mib(job, rank),
            mem_total_mib=job.pool.memory_mib,
            was_busy=busy > 0,
            at=read_at,
            until=until + READING_LASTS,
            util=use_at(job, rank, seconds - 1),
            idle_since=job.ready + busy if busy < seconds else None,
        )
        summaries.append(summary)
    use = GpuUse()
    since = max(job.ready, until - history.SPARKLINE_POINTS * history.SPARKLINE_STEP)
    for at in () if job.ended else range(since, until, history.SPARKLINE_STEP):
        mean = sum(use_at(job, rank, at - job.ready) for rank in range(job.gpus)) / job.gpus
        use.spark = history.advance_sparkline(use.spark, moment(at), mean)
    sum_up(use, summaries)
    return use


# Past readings, written only at the resolutions that the demo still keeps for their age


def store_readings(nodes: Sequence[Node], jobs: Sequence[Job], start: int, end: int, finest: Tier) -> None:
    """Unless `finest` is raw, the two times are whole hours."""
    times = range(start, end, finest.step or RAW_EVERY)
    held: dict[tuple[Node, int], Held] = defaultdict(list)
    for job in jobs:
        if job.ready < end and (job.ended or end) > start:
            for rank, slot in enumerate(job.slots):
                held[slot].append((job, rank))
    read = hourly if finest is HOURLY else sampled
    for site in dict.fromkeys(node.pool.platform.site for node in nodes):
        provider = Provider.objects.get(name=exporters_of(site))
        found = Series.objects.filter(machine__site=site).select_related("machine")
        by_node = {series.machine.name: series for series in found if series.machine}
        here = [node for node in nodes if node.pool.platform.site == site and node.name in by_node]
        use, watts, gpus = [0.0] * len(times), [0.0] * len(times), sum(node.size for node in here)
        for first in range(0, len(here), NODES_AT_A_TIME):
            frames: dict[Series, Frames] = {}
            for node in here[first : first + NODES_AT_A_TIME]:
                cards = [read(node.pool, held[node, index], times) for index in range(node.size)]
                means, peaks = zip(*cards, strict=True)
                columns = _node_columns(node, means)
                highest = _node_columns(node, peaks) if finest is HOURLY else columns
                frames[by_node[node.name]] = _frames(times, columns, highest, finest)
                for card in means:
                    use = list(map(add, use, card[GpuColumn.UTIL_PCT]))
                    watts = list(map(add, watts, card[GpuColumn.POWER_W]))
            _write(provider, frames, finest)
        if gpus:
            fleet: Curves = [[gpus] * len(times), [total / gpus for total in use], [total / 1000 for total in watts]]
            series, _ = Series.objects.get_or_create(provider=provider)
            _write(provider, {series: _frames(times, fleet, fleet, finest)}, finest)
    ChangeCounter.bump("metrics")


def _node_columns(node: Node, cards: Sequence[Curves]) -> Curves:
    loads = [round(sum(uses) / node.size) for uses in zip(*(card[GpuColumn.UTIL_PCT] for card in cards), strict=True)]
    hosts = {load: [*map(round, host_at(node.name, load)), UNKNOWN, UNKNOWN] for load in set(loads)}
    of_host = map(list, zip(*(hosts[load] for load in loads), strict=True))
    return [*of_host, *(curve for card in cards for curve in card)]


def _frames(times: range, means: Curves, peaks: Curves, tier: Tier) -> Frames:
    columns = means if tier is RAW else [curve for pair in zip(means, peaks, strict=True) for curve in pair]
    return dict(zip(times, zip(*columns, strict=True), strict=True))


def _write(provider: Provider, frames: dict[Series, Frames], finest: Tier) -> None:
    packed = {} if finest is RAW else {finest: _packed(frames, finest)}
    if finest is FIVE_MINUTES:
        hours = {series: roll_up(each, HOURLY.step, raw=False) for series, each in frames.items()}
        packed[HOURLY] = _packed(hours, HOURLY)
    with transaction.atomic():
        provider.lock()
        if finest is RAW:
            current = Series.objects.filter(pk__in=[series.pk for series in frames])  # a poll may have added to them
            history.record({series: frames[series] for series in current})
            for series in (series for series in frames if series.machine_id):
                Machine.objects.filter(series=series).update(spark=_spark(frames[series]))
        for tier, chunks in packed.items():
            _add_chunks(tier, chunks)


def _packed(new: dict[Series, Frames], tier: Tier) -> Packed:
    parts: dict[tuple[Series, int], Frames] = {}
    for series, frames in new.items():
        for start, times in groupby(frames, lambda at: at - at % tier.span):
            parts[series, start] = {at: frames[at] for at in times}
    return {(series, start): pack(frames, _number(series)) for (series, start), frames in parts.items()}


def _number(series: Series) -> str:
    return HALF if series.machine_id else SINGLE


def _add_chunks(tier: Tier, packed: Packed) -> None:
    """What a stored chunk already has stays."""
    by_pk, starts = {series.pk: series for series, _ in packed}, {start for _, start in packed}
    stored = list(Chunk.objects.filter(series__in=list(by_pk), step=tier.step, start__in=starts))
    for chunk in stored:
        series = by_pk[chunk.series_id]
        added = unpack(packed.pop((series, chunk.start)))
        chunk.data = pack(merge_frames(unpack(chunk.data), added, raw=False), _number(series))
    save_all(Chunk, stored)
    keys, starts_in_order = [series.pk for series, _ in packed], [start for _, start in packed]
    insert(Chunk, series=keys, step=[tier.step] * len(packed), start=starts_in_order, data=list(packed.values()))


def _spark(frames: Frames) -> dict[str, object]:
    line: dict[str, object] = {}
    for at in sorted(frames)[-history.SPARKLINE_POINTS * history.SPARKLINE_STEP // RAW_EVERY :]:
        uses = frames[at][len(HostColumn) :: len(GpuColumn)]
        line = history.advance_sparkline(line, moment(at), sum(uses) / len(uses))
    return line


# The backfill itself


def history_days(gpus: int) -> int:
    """Fewer for a large fleet, whose month would take gigabytes."""
    return min(HISTORY_DAYS, math.ceil(HISTORY_DAYS * FULL_HISTORY_UP_TO / gpus))


def wait_for_first_polls() -> None:
    while Feed.objects.filter(essential=True, succeeded_at=None, due_at__isnull=False).exists():
        time.sleep(0.1)


class Backfill:
    def __init__(self, scenario: Scenario) -> None:
        self.world, self.now = World(scenario), scenario.epoch
        self.past, self.days = self.world.past, history_days(scenario.gpus)
        hour = self.now - self.now % HOUR
        self.start = hour - self.days * DAY
        self.five_minutes_from, self.raw_from = max(self.start, hour - FIVE_MINUTES.kept), hour - RAW.kept
        self.jobs = [job for lane in self.past.lanes for job in self.past.on(lane, self.start, self.now)]
        self.jobs += [job for job in self.past.staged.values() if job.started]

    def last_day(self) -> None:
        """What the first pages show."""
        summarise_running(self.world.running.values())
        self._date_faults()
        self._readings(self.five_minutes_from, self.raw_from, FIVE_MINUTES)
        self._readings(self.raw_from, self.now, RAW)
        self._ended(self.now - DAY, self.now)
        review_now()
        evaluate(everything=True)  # or the idle holder's alert would come up to half a minute late
        store_visits(moment(self.now - LAST_LOOK))

    def earlier_days(self) -> None:
        store_node_history(moment(self.start), self.past.outages)
        store_free_gpus(self.world.nodes.values(), self.jobs, self.past.outages, self.start, self.now)
        self._readings(self.start, self.five_minutes_from, HOURLY)
        self._ended(self.now - self.days * DAY, self.now - DAY)
        review_now()

    def _readings(self, start: int, end: int, finest: Tier) -> None:
        if start < end:
            store_readings(list(self.world.nodes.values()), self.jobs, start, end, finest)

    def _ended(self, start: int, end: int) -> None:
        store_ended(job for job in self.jobs if start <= job.ended < end)

    @transaction.atomic
    def _date_faults(self) -> None:
        for node in self.world.nodes.values():
            if node.xids and node.drained_at:
                Fault.objects.filter(machine__name=node.name).update(seen_at=moment(node.drained_at - 20))
