"""Merging reports into jobs.

A `Batch` loads jobs with their attempts and allocations as `Record`s. `find_record` and `merge` apply a report to them
in memory, and the batch writes back what changed.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import msgspec
from django.db import models, transaction

from fleet.db import as_json, dialect, fingerprint, finite, save_all, storable
from fleet.providers.reports import ENDED_STATES, Event, Holding, JobKind, JobReport, JobState, Panel
from fleet.providers.utils.text import clean, clean_details, exact_minutes, web_address
from jobs.models import OLDEST_FIRST, Allocation, Attempt, Job, JobEvent, Loss
from jobs.usage import ledger
from jobs.usage.models import Resize

UNTIL_IT_RUNS = datetime(9000, 1, 1, tzinfo=UTC)  # the end of a pause that still lasts

MAX_EVENTS = 100  # the newest
MAX_PANEL_ROWS = 100
MAX_ALIASES = 2000
_TEXTS = (
    "native_id",
    "label",
    "attempt",
    "group",
    "name",
    "owner",
    "project",
    "partition",
    "native_state",
    "native_reason",
    "gpu_model",
    "parent",
    "waits_on",
)

# Where a record carries no restart count, runs this close together under one id, owner and name are one job.
REQUEUE_GAP = timedelta(hours=1)
_CUT_SHORT = (JobState.LOST, JobState.FAILED)

REQUEUED = "Requeued"
RESTARTED = "Restarted"
RESIZED = "Resized"
UNLISTED = {"listed": False, "fingerprint": 0, "missing_since": None, "last_seen_at": None, "recorded_outcome": None}
LONGEST_UNSEEN = timedelta(minutes=2)
_NOTED_STATES = (JobState.STARTING, JobState.SUSPENDED, JobState.STOPPING)
_BEFORE_RUNNING = (JobState.QUEUED, JobState.STARTING)


class Size(NamedTuple):
    gpus: int | None
    started_at: datetime | None
    waiting: bool  # again, after it had run
    ended_at: datetime | None


def size_of(job: Job, attempt: Attempt) -> Size:
    waiting = attempt.started_at is not None and job.started_at is None
    return Size(attempt.gpus, attempt.started_at, waiting, attempt.ended_at)


def note_resizes(changes: Iterable[tuple[Attempt, Size, Size, datetime]]) -> None:
    """Keeps a run's earlier sizes, which decide its hours where its provider names no nodes."""
    rows = []
    for attempt, before, now, at in changes:
        if before == now or before.started_at is None:
            continue
        pause = Resize.objects.filter(attempt=attempt, until=UNTIL_IT_RUNS)
        if before.waiting or before.ended_at:
            if now.started_at != before.started_at:
                pause.delete()  # its provider now dates the run itself
            elif not (now.waiting or now.ended_at):
                pause.update(until=at)
            elif before.ended_at and not now.ended_at and before.gpus is not None and not pause.exists():
                rows.append(Resize(attempt=attempt, until=before.ended_at, gpus=before.gpus))
                rows.append(Resize(attempt=attempt, until=UNTIL_IT_RUNS, gpus=0))
        elif before.gpus is not None and not now.ended_at and (now.waiting or now.gpus != before.gpus):
            rows.append(Resize(attempt=attempt, until=at, gpus=before.gpus))
            rows += [Resize(attempt=attempt, until=UNTIL_IT_RUNS, gpus=0)] if now.waiting else []
    Resize.objects.bulk_create(rows)


@dataclass
class Run:
    attempt: Attempt
    allocations: list[Allocation] = field(default_factory=list)


@dataclass
class Record:
    job: Job
    runs: list[Run] = field(default_factory=list)  # oldest first
    events: list[JobEvent] = field(default_factory=list)  # new ones only
    seen_until: datetime | None = None  # when its latest run was last known to go on, if a listing says
    resized_at: datetime | None = None  # when it came to hold what its latest report says
    parts: list[Resize] = field(default_factory=list)  # the sizes that history has just reported
    losses: list[Loss] = field(default_factory=list)  # new ones only


class Batch:
    def __init__(self, jobs: Iterable[Job]) -> None:
        renew_outgrown_statistics()
        self.records = [Record(job, seen_until=job.last_seen_at) for job in jobs]
        by_job = {record.job.pk: record for record in self.records}
        allocations = defaultdict(list)
        for allocation in Allocation.objects.filter(attempt__job__in=list(by_job)):
            allocations[allocation.attempt_id].append(allocation)
        for attempt in Attempt.objects.filter(job__in=list(by_job)).order_by(*OLDEST_FIRST):
            by_job[attempt.job_id].runs.append(Run(attempt, allocations[attempt.pk]))
        self._before = {id(row): _values(row) for _, rows in self._tables() for row in rows}
        attempts = [run.attempt for record in self.records for run in record.runs]
        self._had_ended = {attempt.job_id for attempt in attempts if attempt.ended_at}
        self.changed_runs: list[tuple[Job, Attempt]] = []  # those that `save` wrote
        self._sizes = [
            (record, record.runs[-1], size_of(record.job, record.runs[-1].attempt))
            for record in self.records
            if record.runs
        ]

    def _tables(self) -> list[tuple[type[Any], Sequence[models.Model]]]:
        runs = [run for record in self.records for run in record.runs]
        return [
            (Job, [record.job for record in self.records]),
            (Attempt, [run.attempt for run in runs]),
            (Allocation, [allocation for run in runs for allocation in run.allocations]),
            (JobEvent, [event for record in self.records for event in record.events]),
        ]

    @transaction.atomic(savepoint=False)
    def save(self) -> bool:
        """Writes the rows that are new or differ, and their usage. True if there were any."""
        written: set[int] = set()
        for model, rows in self._tables():
            changed = [row for row in rows if row.pk is None or self._before[id(row)] != _values(row)]
            save_all(model, changed)
            written.update(map(id, changed))
        runs = ((record.job, run.attempt) for record in self.records for run in record.runs)
        self.changed_runs = [(job, attempt) for job, attempt in runs if id(attempt) in written]
        note_resizes(self._resizes())
        for part in (part for record in self.records for part in record.parts):
            if not Resize.objects.filter(attempt=part.attempt, until=part.until, gpus=part.gpus).exists():
                part.save()
                written.add(id(part.attempt))
        losses = {loss.attempt.pk: loss.gone_by for record in self.records for loss in record.losses}
        save_all(Loss, [Loss(attempt_id=attempt, gone_by=gone_by) for attempt, gone_by in losses.items()])
        ledger.record([record.job.pk for record in self.records if self._changes_usage(record, written)])
        return bool(written)

    def _changes_usage(self, record: Record, written: set[int]) -> bool:
        if record.job.pk not in self._had_ended and not any(run.attempt.ended_at for run in record.runs):
            return False  # the ledger holds only what has ended
        rows = [record.job, *(row for run in record.runs for row in (run.attempt, *run.allocations))]
        return not written.isdisjoint(map(id, rows))

    def _resizes(self) -> Iterator[tuple[Attempt, Size, Size, datetime]]:
        for record, run, before in self._sizes:
            if record.resized_at and run is record.runs[-1]:
                yield run.attempt, before, size_of(record.job, run.attempt), record.resized_at


def renew_outgrown_statistics() -> None:
    """A first poll fills these tables within one transaction, and joins them as it goes."""
    dialect().refresh_statistics([model._meta.db_table for model in (Job, Attempt, Allocation)])


def _values(row: models.Model) -> list[Any]:
    return [getattr(row, column.attname) for column in row._meta.fields]


# Telling another run of the same job from another job with a reused id.


def find_record(candidates: list[Record], report: JobReport) -> Record | None:
    newest_first = sorted(candidates, key=lambda record: (record.job.listed, record.job.pk or 2**63), reverse=True)
    exact = (record for record in newest_first if _run_queued_then(record, report))
    return next(exact, None) or next((record for record in newest_first if _continues(record, report)), None)


def find_run(record: Record, report: JobReport) -> Run | None:
    run = _run_queued_then(record, report) or _undated_run(record, report)
    if run is None or not report.listed or report.state is JobState.STOPPING:
        return run  # a run that is being requeued already carries the next one's restart count
    restarted = run.attempt.restarts is not None and (report.restarts or 0) > run.attempt.restarts
    began_again = run.attempt.started_at is not None and report.started_at != run.attempt.started_at
    return None if restarted and began_again else run


def _run_queued_then(record: Record, report: JobReport) -> Run | None:
    return next((run for run in reversed(record.runs) if run.attempt.queued_at == report.submitted_at), None)


def _undated_run(record: Record, report: JobReport) -> Run | None:
    """Where one side lacks the submit time, the start tells whether it is the same run."""
    if not record.runs or None not in (report.submitted_at, (attempt := record.runs[-1].attempt).queued_at):
        return None
    if attempt.started_at is None:
        return record.runs[-1] if attempt.ended_at is None and report.listed else None
    return record.runs[-1] if attempt.started_at == report.started_at else None


def _continues(record: Record, report: JobReport) -> bool:
    job = record.job
    if report.submitted_at is None or job.queued_at is None or job.submitted_at is None:
        return True
    if (job.owner, job.group) != (clean(report.owner), clean(report.group)):
        return False
    if (
        report.kind is JobKind.SERVER
        and report.submitted_at > job.queued_at
        and job.partition != clean(report.partition)
    ):
        return False  # start times are compared by the job's profile, so its attempts share one
    same_name = job.name == clean(report.name)
    if same_name and any(is_later_part(run, report) for run in record.runs):
        return True
    if same_name and report.goes_on and report.ended_at == job.submitted_at:
        return True  # the part before a resize, where the one after it was stored first
    if report.submitted_at > job.queued_at:
        if report.restarts is not None:
            return report.restarts >= max(1, job.restarts or 0)
        return same_name and (job.ended_at is None or report.submitted_at - job.ended_at < REQUEUE_GAP)
    if report.listed or job.restarts == 0:
        return False
    if same_name and report.state in _CUT_SHORT and (job.restarts or 0) >= len(record.runs):
        return True  # a run that it is known to have had; history reports the oldest first, however long ago that was
    return same_name and job.submitted_at - (report.ended_at or report.submitted_at) < REQUEUE_GAP


# Applying a report to its job.


def merge(record: Record, report: JobReport, observed_at: datetime) -> None:
    if run := run_of_part(record, report):
        merge_part(record, run, report, observed_at)
        if not report.goes_on:
            _merge_run(record, as_whole_run(record, run, report), observed_at)
        elif report.ended_at and run is not record.runs[-1] and is_stored_apart(record, report.ended_at):
            _close(run, report.ended_at, JobState.STOPPED, RESIZED)
        return
    _merge_run(record, report, observed_at)
    if report.goes_on and (run := run_of_part(record, report)):  # the first report of its run
        merge_part(record, run, report, observed_at)


def _merge_run(record: Record, report: JobReport, observed_at: datetime) -> None:
    job = record.job
    if report.listed and job.observed_at > observed_at:
        return
    as_given = fingerprint(report)
    run = find_run(record, report)
    is_new = run is None
    run = run or _add_run(record, report)
    if run is not record.runs[-1]:
        if not report.listed:
            _update_run(run, report, observed_at, superseded=True)
        return
    if not report.listed and not is_new:
        if job.listed and not job.ended and job.missing_since is None:
            # Only a complete listing can end a job. Keep the outcome for when one shows it gone.
            job.recorded_outcome = msgspec.to_builtins(storable_report(report))
            return
        if job.ended and job.state != JobState.LOST and report.state in (job.state, JobState.LOST):
            _update_run(run, report, observed_at, superseded=True)
            job.started_at, job.ended_at, job.gpus = run.attempt.started_at, run.attempt.ended_at, run.attempt.gpus
            return
    if not is_new:
        _note_changes(record, report, observed_at)
        report = _with_likely_end(record, report, observed_at)
    elif job.recorded_outcome:
        _apply_held_outcome(record, observed_at)
    record.resized_at = _ended_by(record, observed_at) if _holds_less(run, report) else observed_at
    record.seen_until = None
    report = _with_seen_times(report, run.attempt, not is_new and job.state in _BEFORE_RUNNING, observed_at)
    _update_run(run, report, record.resized_at, superseded=False)
    _update_job(record, report, same_run=not is_new)
    if report.listed:
        job.fingerprint, job.observed_at = as_given, observed_at
    else:
        job.fingerprint = 0


def _apply_held_outcome(record: Record, observed_at: datetime) -> None:
    """History reported how a run ended before any listing showed the next one, and will not report it again."""
    held = msgspec.convert(record.job.recorded_outcome, JobReport)
    if (run := find_run(record, held)) and run is not record.runs[-1]:
        _update_run(run, held, observed_at, superseded=True)


def _with_likely_end(record: Record, report: JobReport, observed_at: datetime) -> JobReport:
    attempt = record.runs[-1].attempt
    if report.state not in ENDED_STATES or (report.ended_at and not report.end_is_guessed):
        return report
    began = report.started_at or attempt.started_at or record.job.observed_at
    ended_at = attempt.ended_at or max(_ended_by(record, report.ended_at or observed_at), began)
    return msgspec.structs.replace(report, ended_at=ended_at)


def _is_waiting(report: JobReport) -> bool:
    return report.state in _BEFORE_RUNNING and report.started_at is None


def _holds_less(run: Run, report: JobReport) -> bool:
    if report.state in ENDED_STATES:
        return False
    if _is_waiting(report):
        return True
    if held := sum(row.gpus or 0 for row in run.allocations if not row.ended_at):
        return sum(item.gpus or 0 for item in report.holdings) < held
    return report.gpus is not None and report.gpus < (run.attempt.gpus or 0)


def _with_seen_times(report: JobReport, attempt: Attempt, was_starting: bool, observed_at: datetime) -> JobReport:
    """Where a provider keeps no time for the beginning of a run, the moment when we saw it begin is used."""
    if report.state not in (JobState.RUNNING, JobState.SUSPENDED):
        return report
    seen = observed_at if was_starting else None
    # A server that was running before we first looked has run since about when it was asked for.
    asked = report.submitted_at if report.kind is JobKind.SERVER else None
    return msgspec.structs.replace(
        report,
        started_at=report.started_at or attempt.started_at or seen or asked,
        ready_at=report.ready_at or attempt.ready_at or seen,
    )


def _ended_by(record: Record, at_the_latest: datetime) -> datetime:
    """For an end that nobody dates. After an outage the latest possible time could be days out, and would be billed."""
    seen = record.seen_until
    return seen if seen and at_the_latest - seen > LONGEST_UNSEEN else at_the_latest


def end_as_lost(record: Record, reason: str, at: datetime) -> None:
    job = record.job
    job.ended_at = max(record.seen_until or at, job.started_at or job.queued_at or at)
    job.state, job.reason, job.native_reason = JobState.LOST, reason, ""
    job.deadline = job.estimated_start = None
    _close(record.runs[-1], job.ended_at, JobState.LOST, reason)


def extend_lost(record: Record, started_at: datetime | None, until: datetime) -> None:
    job, run = record.job, record.runs[-1]
    job.started_at = run.attempt.started_at = started_at
    job.ended_at = until
    _close(run, until, JobState.LOST, run.attempt.reason)


def unlist(record: Record) -> None:
    for name, value in UNLISTED.items():
        setattr(record.job, name, value)


def _add_run(record: Record, report: JobReport) -> Run:
    job, queued_at = record.job, report.submitted_at
    run = Run(Attempt(job=job, queued_at=queued_at, restarts=report.restarts))
    earlier = [
        old for old in record.runs if not (queued_at and old.attempt.queued_at and old.attempt.queued_at > queued_at)
    ]
    if earlier and queued_at and is_later_part(earlier[-1], report) and earlier[-1].attempt.ended_at != queued_at:
        _close(earlier[-1], queued_at, JobState.STOPPED, RESIZED)
    elif earlier and earlier[-1].attempt.outcome in ("", JobState.LOST):
        previous = earlier[-1].attempt
        latest = (queued_at if queued_at != previous.queued_at else None) or job.observed_at
        end = previous.ended_at or _ended_by(record, latest)
        why = RESTARTED if report.kind is JobKind.SERVER else REQUEUED
        _close(earlier[-1], max(end, previous.started_at or end), JobState.STOPPED, why)
    record.runs.insert(len(earlier), run)
    job.submitted_at = record.runs[0].attempt.queued_at
    return run


def _update_run(run: Run, report: JobReport, observed_at: datetime, *, superseded: bool) -> None:
    """`superseded`: the report is history about a run that we have already, so it only corrects and fills in."""
    attempt = run.attempt
    attempt.queued_at = attempt.queued_at or report.submitted_at
    # As a run winds down, its provider forgets the GPUs that it held, and may overwrite its start time.
    winding_down = report.state in ENDED_STATES or report.state is JobState.STOPPING
    if not (report.state is JobState.STOPPING and attempt.started_at):
        attempt.started_at = report.started_at or attempt.started_at  # one that waits again keeps the time that it ran
    attempt.ready_at = report.ready_at or attempt.ready_at
    _update_names(attempt, report, superseded=superseded)
    if finite(report.cost) is not None:
        attempt.cost, attempt.currency = report.cost, clean(report.currency, 16)
    if report.gpus is not None and not (winding_down and run.allocations and attempt.gpus is not None):
        attempt.gpus = report.gpus
    if attempt.started_at and not _is_waiting(report) and not (winding_down and run.allocations):
        _hold(run, report.holdings, attempt.started_at, observed_at)
    if report.state not in ENDED_STATES:
        attempt.ended_at, attempt.outcome, attempt.reason = None, "", ""
        if _is_waiting(report) or not attempt.started_at:
            _release(run.allocations, observed_at)
        return
    outcome, reason = report.state, clean(report.reason, 1000)
    if superseded and outcome is JobState.LOST:
        if attempt.outcome in (JobState.SUCCEEDED, JobState.FAILED):
            return  # it had ended by itself; this record dates its end at the later requeue
        outcome = JobState(attempt.outcome) if attempt.outcome not in ("", JobState.LOST) else JobState.STOPPED
    if superseded and outcome == attempt.outcome:
        reason = attempt.reason or reason
    _close(run, report.ended_at or attempt.ended_at or observed_at, outcome, reason)


def _update_names(attempt: Attempt, report: JobReport, *, superseded: bool) -> None:
    for name in ("gpu_model", "project"):
        known, reported = getattr(attempt, name), clean(getattr(report, name))
        setattr(attempt, name, known or reported if superseded else reported or known)
    attempt.runs_as = list(dict.fromkeys([*attempt.runs_as, *map(clean, report.runs_as[:MAX_ALIASES])]))[:MAX_ALIASES]


def _hold(run: Run, holdings: tuple[Holding, ...], started_at: datetime, observed_at: datetime) -> None:
    if run.attempt.outcome == JobState.LOST:  # it was only missing from the listing for a while
        for allocation in run.allocations:
            if allocation.ended_at == run.attempt.ended_at:
                allocation.ended_at = None
    wanted = {(clean(item.node), item.index, clean(item.model), item.gpus): None for item in holdings}
    held = {(row.node, row.gpu_index, row.gpu_model, row.gpus): row for row in run.allocations if not row.ended_at}
    since = max(observed_at, started_at) if run.allocations else started_at
    _release([row for key, row in held.items() if key not in wanted], since)
    run.allocations += [
        Allocation(attempt=run.attempt, node=node, gpu_index=index, gpu_model=model, gpus=gpus, started_at=since)
        for node, index, model, gpus in wanted
        if (node, index, model, gpus) not in held
    ]


def _release(allocations: list[Allocation], at: datetime) -> None:
    for allocation in allocations:
        allocation.ended_at = allocation.ended_at or max(at, allocation.started_at)


def _close(run: Run, at: datetime, outcome: JobState, reason: str) -> None:
    attempt = run.attempt
    for allocation in run.allocations:
        if allocation.ended_at is None or allocation.ended_at == attempt.ended_at or allocation.ended_at > at:
            allocation.ended_at = max(at, allocation.started_at)
    attempt.ended_at, attempt.outcome, attempt.reason = at, outcome, reason


def _note_changes(record: Record, report: JobReport, at: datetime) -> None:
    job = record.job
    resumed = job.state in (JobState.SUSPENDED, JobState.STARTING) and report.state is JobState.RUNNING
    if report.state != job.state and (report.state in _NOTED_STATES or resumed):
        record.events.append(JobEvent(job=job, at=at, state=report.state))
    if report.listed and job.time_limit and report.time_limit and report.time_limit != job.time_limit:
        text = f"Time limit changed from {exact_minutes(job.time_limit)} to {exact_minutes(report.time_limit)}"
        record.events.append(JobEvent(job=job, at=at, text=text))


def _update_job(record: Record, report: JobReport, *, same_run: bool) -> None:
    job, run = record.job, record.runs[-1]
    report = storable_report(report)
    keep = same_run and (report.state in ENDED_STATES or report.state is JobState.STOPPING)
    # Waiting tasks that were cancelled forget which they were; ones that ran have become a single task.
    same_tasks = keep and job.attempt == report.attempt
    for name in ("attempt", "group", "kind", "state", "native_state", "reason", "native_reason"):
        setattr(job, name, getattr(report, name))
    for name in ("deadline", "estimated_start", "exit_code", "waits_on"):
        setattr(job, name, getattr(report, name))
    for name in ("name", "owner", "project", "partition", "gpu_model", "tasks", "time_limit", "restarts"):
        if not keep or getattr(report, name) not in (None, ""):
            setattr(job, name, getattr(report, name))
    for name in ("url", "last_activity", "parent", "aliases", "runs_as", "panels"):
        if not keep or getattr(report, name):
            value = getattr(report, name)
            setattr(job, name, as_json(value) if isinstance(value, tuple) else value)
    if report.events is not None or not same_run:
        job.messages = as_json(report.events or ())
    if report.events is not None or report.progress is not None or not same_run or not job.is_starting:
        job.progress = report.progress
    if not same_tasks:
        job.label = report.label or report.native_id
    last_held = [row.node for row in run.allocations if row.ended_at in (None, run.attempt.ended_at)]
    job.nodes = list(dict.fromkeys(last_held)) if keep and last_held else report.nodes
    job.gpus, job.queued_at = run.attempt.gpus, run.attempt.queued_at
    job.submitted_at = record.runs[0].attempt.queued_at
    job.started_at, job.ended_at = None if _is_waiting(report) else run.attempt.started_at, run.attempt.ended_at
    job.details = report.details if report.listed else {**job.details, **report.details}
    job.ref = {**job.ref, **report.ref} if same_tasks and not report.listed else report.ref
    job.listed = report.listed
    job.missing_since = job.last_seen_at = job.recorded_outcome = None


def storable_report(report: JobReport) -> JobReport:
    """The report made safe to store and show, and cut to size."""
    progress = finite(report.progress)
    return msgspec.structs.replace(
        report,
        **{name: clean(getattr(report, name)) for name in _TEXTS},
        reason=clean(report.reason, 1000).removesuffix("."),
        holdings=tuple(Holding(clean(item.node), item.gpus, item.index, clean(item.model)) for item in report.holdings),
        progress=progress if progress is not None and 0 <= progress <= 100 else None,
        events=report.events and tuple(map(_event, report.events[-MAX_EVENTS:])),
        training=(),
        cost=finite(report.cost),
        url=report.url and web_address(report.url),
        aliases=tuple(map(clean, report.aliases[:MAX_ALIASES])),
        runs_as=tuple(map(clean, report.runs_as[:MAX_ALIASES])),
        panels=tuple(map(_panel, report.panels)),
        details=clean_details(report.details),
        ref=storable(report.ref),
    )


def _event(event: Event) -> Event:
    return msgspec.structs.replace(event, message=clean(event.message, 1000))


def _panel(panel: Panel) -> Panel:
    rows = tuple(tuple(clean(cell, 2000) for cell in row) for row in panel.rows[:MAX_PANEL_ROWS])
    cut = f" (the first {MAX_PANEL_ROWS} of {len(panel.rows):,})" if len(panel.rows) > MAX_PANEL_ROWS else ""
    return Panel(clean(panel.title) + cut, tuple(map(clean, panel.columns)), rows)


# A run that was resized. Slurm's accounting ends its record then, and begins another at that moment.


def is_later_part(run: Run, report: JobReport) -> bool:
    began, at = run.attempt.started_at, report.submitted_at
    if report.listed or began is None or at is None or at != report.started_at:
        return False
    return (run.attempt.queued_at or began) < at and began <= at <= (run.attempt.ended_at or at)


def run_of_part(record: Record, report: JobReport) -> Run | None:
    """The run that this report is only a part of."""
    if report.listed or not (report.started_at and report.ended_at):
        return None
    if own := next((run for run in reversed(record.runs) if run.attempt.queued_at == report.submitted_at), None):
        return own if report.goes_on else None
    run = next((run for run in reversed(record.runs) if is_later_part(run, report)), None)
    return run if run and (report.goes_on or _went_on(record, run, report.started_at)) else None


def _went_on(record: Record, run: Run, at: datetime) -> bool:
    """Otherwise what began then may be another run, which did not have to wait."""
    attempt = run.attempt
    if at < (attempt.ended_at or at) or any(part.attempt is attempt and part.until == at for part in record.parts):
        return True
    return attempt.pk is not None and Resize.objects.filter(attempt=attempt, until=at).exists()


def merge_part(record: Record, run: Run, report: JobReport, observed_at: datetime) -> None:
    """A part corrects what its run held meanwhile."""
    job, start, end = record.job, report.started_at, report.ended_at
    assert start and end
    _hold_throughout(run, report, start, end)
    if run.attempt.started_at is None:  # it was last seen waiting
        run.attempt.started_at = start
        for row in run.allocations:
            row.ended_at = run.attempt.ended_at and row.ended_at
    if run.attempt.ended_at:
        run.attempt.ended_at = max(run.attempt.ended_at, end)
    # Accounting does not say how many were on each node.
    record.parts.append(Resize(attempt=run.attempt, until=end, gpus=report.gpus))
    if report.gpus is not None and not report.goes_on:
        run.attempt.gpus = report.gpus
    if run is record.runs[-1]:
        job.ended_at = run.attempt.ended_at or job.ended_at
        job.observed_at = max(job.observed_at, seen := min(end, observed_at))
        job.last_seen_at = job.last_seen_at and max(job.last_seen_at, seen)
        record.seen_until = max(record.seen_until or seen, seen)


def is_stored_apart(record: Record, at: datetime) -> bool:
    """Whether the part that began then is an attempt of its own, as older data can have it."""
    return any(run.attempt.queued_at == run.attempt.started_at == at for run in record.runs[1:])


def as_whole_run(record: Record, run: Run, last_part: JobReport) -> JobReport:
    """So the run stays one attempt, with one wait, one end and all its readings."""
    times = {"submitted_at": run.attempt.queued_at, "started_at": run.attempt.started_at}
    return msgspec.structs.replace(last_part, attempt=record.job.attempt, **times)


def _hold_throughout(run: Run, part: JobReport, start: datetime, end: datetime) -> None:
    held = {clean(holding.node): holding for holding in part.holdings}
    for row in run.allocations:
        if row.node in held:
            row.ended_at = row.ended_at and max(row.ended_at, end)
        elif row.started_at <= start < (row.ended_at or end):
            row.ended_at = start
    for node in sorted(held.keys() - {row.node for row in run.allocations}):
        size = {"gpu_model": clean(held[node].model), "gpus": held[node].gpus}
        run.allocations.append(Allocation(attempt=run.attempt, node=node, started_at=start, ended_at=end, **size))
