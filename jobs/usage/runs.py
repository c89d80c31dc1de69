"""Reading from the job store what each attempt has used."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
from django.db.models import Exists, F, OuterRef, Q, QuerySet, Sum, TextField
from django.db.models.functions import Cast
from django.utils import timezone

from fleet.db import chunks
from fleet.models import Node
from fleet.polling.freshness import freshness
from fleet.providers.reports import LIVE_STATES, JobKind, JobState
from jobs.models import OLDEST_FIRST, Allocation, Attempt, GpuSummary, GpuUse
from jobs.usage.models import Entry, Resize
from jobs.usage.periods import EARLIEST, TIMESTAMP_TOLERANCE, believable, milliseconds

NO_GPU = "no GPU"  # the model of a job that asked for none


Machines = dict[tuple[int, str], int]  # the machine, by provider and node name

_decode_summaries = msgspec.json.Decoder(list[GpuSummary]).decode

_NAMES = ("provider_id", "native_id", "label", "name", "owner", "project")
_OF_JOB = (*_NAMES, "kind", "gpu_model", "tasks", "state", "observed_at")
_OWN = ("id", "job_id", "queued_at", "started_at", "ended_at", "outcome", "gpus", "cost", "currency")


class Span(NamedTuple):
    """How many GPUs of which model an attempt held, from when to when."""

    start: int  # epoch milliseconds
    end: int
    model: str
    gpus: int | None


class Hold(NamedTuple):
    """Allocations that are alike, added up."""

    start: int
    end: int | None
    model: str
    gpus: int | None


class Readings(msgspec.Struct, array_like=True, gc=False):
    """Over the whole attempt. Times are GPU-seconds."""

    measured: float
    used: float
    idle: float
    metered: float
    energy_wh: float


class Run(msgspec.Struct, array_like=True, gc=False):
    """One attempt, free of any time zone. Stored by position. Times are epoch milliseconds."""

    attempt: int
    provider: int
    native_id: str
    label: str
    name: str
    owner: str
    project: str
    model: str
    outcome: str  # a field of Figures
    tasks: int
    queued: int | None
    started: int | None
    until: int  # its end, or how long it is known to have lasted
    wait: int | None  # seconds
    spans: list[Span]
    cost: float | None = None
    currency: str = ""
    readings: Readings | None = None
    doubtful: bool = False  # its start or end cannot be true, so it counts for no time


decode_run = msgspec.json.Decoder(Run).decode


def ended_runs(job_ids: list[int]) -> list[Run]:
    attempts = Attempt.objects.filter(job__in=job_ids)
    latest = dict(attempts.order_by(*OLDEST_FIRST).values_list("job_id", "pk"))

    def ending(row: Any) -> tuple[datetime, str]:
        requeued = row.job__kind == JobKind.BATCH and latest[row.job_id] != row.id
        return row.ended_at, "requeued" if requeued else row.outcome

    def as_it_was(row: Any) -> Any:
        """A job has the model and project of its latest attempt, which need not be those of an earlier one."""
        if latest[row.job_id] == row.id:
            return row
        return row._replace(job__gpu_model=row.gpu_model, job__project=row.project)

    ended = attempts.exclude(ended_at=None)
    return _runs(ended, list(map(as_it_was, _rows(ended, "gpu_model", "project"))), ending)


def live_runs(wanted: Q, now: datetime, *, readings: bool = True) -> list[Run]:
    """The attempts that have not ended, each up to when it was last known to go on."""
    whole, of_batch_jobs = {}, {}
    for source in freshness(archived=True):
        known = whole[source.provider.pk] = source.as_of if source.stale else now
        feed = next((feed for feed in source.feeds if feed.name == "jobs"), None)
        of_batch_jobs[source.provider.pk] = known if feed is None else feed.succeeded_at if feed.stale else now

    def ending(row: Any) -> tuple[datetime, str]:
        by_provider = of_batch_jobs if row.job__kind in (JobKind.BATCH, JobKind.PROCESS) else whole
        known = row.job__last_seen_at or by_provider.get(row.job__provider_id) or row.job__observed_at
        running = row.job__state != JobState.QUEUED and (row.started_at or row.job__state != JobState.STARTING)
        return min(now, max(known, row.job__observed_at)), "running" if running else "waiting"

    latest = Q(queued_at=F("job__queued_at")) | Q(queued_at=None)
    attempts = Attempt.objects.filter(wanted, latest, job__state__in=LIVE_STATES, ended_at=None)
    return _runs(attempts, _rows(attempts, "job__last_seen_at"), ending, readings=readings)


def _rows(attempts: QuerySet[Attempt], *more: str) -> list[Any]:
    # Another job accounts for a covered server, and a deployment's own jobs for it.
    held_some = Exists(Resize.objects.filter(attempt=OuterRef("pk"), gpus__gt=0))
    counted = attempts.filter(covered=False).filter(~Q(job__kind=JobKind.SERVICE, gpus=0) | held_some)
    return list(counted.values_list(*_OWN, *(f"job__{name}" for name in _OF_JOB), *more, named=True))


def _runs(
    attempts: QuerySet[Attempt],
    rows: list[Any],
    ending: Callable[[Any], tuple[datetime, str]],
    *,
    readings: bool = True,
) -> list[Run]:
    if not rows:
        return []
    begun = attempts.exclude(started_at=None).values("pk")
    holds, resizes, measured = holds_of(begun), resizes_of(begun), _readings(begun) if readings else {}
    duplicates = inside_other_jobs([row.id for row in rows if row.job__kind == JobKind.PROCESS])
    runs, tomorrow = [], timezone.now() + timedelta(days=1)
    for row in rows:
        if row.id in duplicates:
            continue
        end, outcome = ending(row)
        queued, started = (moment and milliseconds(moment) for moment in (row.queued_at, row.started_at))
        dated = end.year >= EARLIEST.year and end <= tomorrow
        until, model = milliseconds(end if dated else row.job__observed_at), row.job__gpu_model
        model = NO_GPU if row.gpus == 0 else model
        if queued is not None and not believable(queued, until):
            queued = None
        spans, doubtful = [], not dated or (started is not None and not believable(started, until))
        doubtful |= row.ended_at is not None and started is not None and until < started - TIMESTAMP_TOLERANCE
        doubtful |= row.job__kind == JobKind.SERVER and (started, queued, outcome) == (None, until, "stopped")
        if started is not None and not doubtful:
            spans = spans_of(started, until, row.job__gpu_model, row.gpus, holds[row.id], resizes[row.id])
        runs.append(
            Run(
                attempt=row.id,
                provider=row.job__provider_id,
                native_id=row.job__native_id,
                label=row.job__label,
                name=row.job__name,
                owner=row.job__owner,
                project=row.job__project,
                model=max(spans, key=lambda span: (span.gpus or 0) * (span.end - span.start)).model if spans else model,
                outcome=outcome,
                tasks=row.job__tasks or 1 if started is None and outcome != "requeued" else 1,
                queued=queued,
                started=started,
                until=until,
                wait=None if doubtful else _wait(row.job__kind, outcome, queued, started, until),
                spans=spans,
                cost=row.cost,
                currency=row.currency,
                readings=None if doubtful else measured.get(row.id),
                doubtful=doubtful,
            )
        )
    return runs


def _wait(kind: str, outcome: str, queued: int | None, started: int | None, until: int) -> int | None:
    if queued is None or kind == JobKind.PROCESS or (kind == JobKind.SERVER and started == queued):
        return None  # a process has no queue, and that server's start was not seen
    if started is None and outcome in ("succeeded", "running"):
        return None  # it did start, but nobody says when
    return max(0, (until if started is None else started) - queued) // 1000


def spans_of(
    start: int, end: int, model: str, gpus: int | None, holds: Sequence[Hold], resizes: Sequence[tuple[int, int]]
) -> list[Span]:
    """Allocations decide where they count GPUs. Otherwise the attempt's own count at the time does."""
    if end <= start:
        return []
    # The first allocations begin with the run, even after its start was corrected.
    first = min((hold.start for hold in holds), default=start)
    timed = [(start if hold.start == first else hold.start, hold.end or end, hold) for hold in holds]
    changes = {at for begin, until, _ in timed for at in (begin, until)} | {until for until, _ in resizes}
    spans = []
    for begin, until in pairwise([start, *sorted(at for at in changes if start < at < end), end]):
        active = [hold for held_from, held_until, hold in timed if held_from <= begin < held_until]
        if holds and not active:
            continue  # it had given them back, as some providers' suspended jobs do
        if any(hold.gpus for hold in active) and all(hold.gpus is not None for hold in active):
            by_model: dict[str, int] = defaultdict(int)
            for hold in active:
                by_model[hold.model or model] += hold.gpus or 0
            spans += [Span(begin, until, name, count) for name, count in sorted(by_model.items()) if count]
        else:
            count = next((earlier for at, earlier in resizes if begin < at), gpus)
            if count == 0 and (gpus != 0 or resizes):
                continue  # it was waiting again, or scaled to nothing
            models = {hold.model or model for hold in active}
            spans.append(
                Span(begin, until, NO_GPU if count == 0 else models.pop() if len(models) == 1 else model, count)
            )
    return spans


def holds_of(attempts: QuerySet[Attempt, Any]) -> dict[int, list[Hold]]:
    alike = ("attempt_id", "node", "gpu_model", "started_at", "ended_at", "attempt__job__provider_id")
    rows = list(Allocation.objects.filter(attempt__in=attempts).values_list(*alike).annotate(count=Sum("gpus")))
    # Accounting often names the node and not the model. A node with one model tells.
    of_node = {}
    for names in chunks(sorted({node for _, node, model, *_, gpus in rows if not model and gpus != 0})):
        for node in Node.objects.filter(name__in=names).only("provider", "name", "gpus"):
            if len(models := {gpu["model"] for gpu in node.gpus}) == 1:
                of_node[node.provider_id, node.name] = models.pop()
    found = defaultdict(list)
    for attempt, name, model, start, end, provider, gpus in rows:
        model = model or of_node.get((provider, name), "")
        found[attempt].append(Hold(milliseconds(start), milliseconds(end) if end else None, model, gpus))
    return found


def resizes_of(attempts: QuerySet[Attempt, Any]) -> dict[int, list[tuple[int, int]]]:
    found = defaultdict(list)
    for resize in Resize.objects.filter(attempt__in=attempts).order_by("until", "pk"):
        if resize.gpus is not None:
            found[resize.attempt_id].append((milliseconds(resize.until), resize.gpus))
    return found


def _readings(attempts: QuerySet[Attempt, Any]) -> dict[int, Readings]:
    found = {}
    for attempt, text in GpuUse.objects.filter(attempt__in=attempts).values_list("attempt", Cast("gpus", TextField())):
        summaries = _decode_summaries(text)
        powered = [summary for summary in summaries if summary.energy_wh]
        found[attempt] = Readings(
            measured=sum(summary.seconds for summary in summaries),
            used=sum(summary.util_seconds for summary in summaries) / 100,
            idle=sum(summary.idle_seconds for summary in summaries),
            metered=sum(summary.seconds for summary in powered),
            energy_wh=sum(summary.energy_wh or 0 for summary in powered),
        )
    return found


def inside_other_jobs(attempt_ids: Sequence[int]) -> set[int]:
    """The processes that began on a machine while another provider's job held GPUs there.

    A process that nvidia-smi sees inside a scheduler's job is that job, and counts once.
    """
    found = set()
    for ids in chunks(attempt_ids):
        own = Allocation.objects.filter(attempt__in=ids)
        places = list(own.values_list("attempt", "attempt__job__provider", "node", "started_at"))
        machines = _machines_of({node for _, _, node, _ in places})
        if not machines:
            continue
        recent = Q(ended_at=None) | Q(ended_at__gt=min(start for *_, start in places))
        others = Allocation.objects.filter(recent).exclude(gpus=0).exclude(attempt__job__kind=JobKind.PROCESS)
        held = defaultdict(set)
        for there in _on_nodes(machines, others):
            for provider, node, start, end in there.values_list(
                "attempt__job__provider", "node", "started_at", "ended_at"
            ):
                if machine := machines.get((provider, node)):
                    held[machine].add((start, end))
        for attempt, provider, node, at in places:
            if any(start <= at and (end is None or at < end) for start, end in held[machines.get((provider, node), 0)]):
                found.add(attempt)
    return found


def miscounted_processes(job_ids: Sequence[int]) -> list[int]:
    """The ended processes that were judged before these jobs or their ends were reported, and judged wrongly."""
    held = Allocation.objects.filter(attempt__job__in=job_ids).exclude(attempt__job__kind=JobKind.PROCESS)
    places = list(held.values_list("node", "started_at"))
    if not places:
        return []
    processes = Allocation.objects.filter(
        attempt__job__kind=JobKind.PROCESS,
        attempt__ended_at__isnull=False,
        ended_at__gte=min(start for _, start in places),
    )
    jobs: dict[int, int] = {}
    for there in _on_nodes(_machines_of({node for node, _ in places}), processes):
        jobs.update(there.values_list("attempt", "attempt__job"))
    inside = inside_other_jobs(list(jobs))
    counted = {pk for ids in chunks(list(jobs)) for pk in Entry.objects.filter(pk__in=ids).values_list("pk", flat=True)}
    return sorted({job for attempt, job in jobs.items() if (attempt in inside) == (attempt in counted)})


def _machines_of(names: set[str]) -> Machines:
    """Every provider's node for the machines of these nodes.

    Read step by step: as subqueries, PostgreSQL repeats them for each row while its statistics are out of date.
    """
    machines_by_node = {}
    for some in chunks(sorted(names)):
        machines = set(Node.objects.filter(name__in=some).values_list("machine", flat=True))
        for provider, name, pk in Node.objects.filter(machine__in=machines).values_list("provider", "name", "machine"):
            machines_by_node[provider, name] = pk
    return machines_by_node


def _on_nodes(machines_by_node: Machines, allocations: QuerySet[Allocation]) -> list[QuerySet[Allocation]]:
    return [allocations.filter(node__in=names) for names in chunks(sorted({name for _, name in machines_by_node}))]
