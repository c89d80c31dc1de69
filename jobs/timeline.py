"""A job's timeline, the steps of its start, and what it holds on each node."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from statistics import median

from fleet.providers.reports import Event, JobKind, JobState, Stage
from jobs.efficiency.attribution import Link, still_held
from jobs.models import Attempt, Job, JobEvent, seconds_between

HELD_BACK = timedelta(minutes=1)  # the timeline shows minutes
RECENT_STARTS = 1000
ENOUGH_STARTS = 3
COMPARED_STARTS = 30
SLOW_FACTOR = 3
SLOW_MARGIN = 60  # seconds: three times a very short start is still no cause for alarm

_STAGE_LABELS = {
    Stage.REQUESTED: "Requested",
    Stage.WAITING: "Waiting for a GPU",
    Stage.ASSIGNED: "Placed on a node",
    Stage.PULLING: "Pulling the image",
    Stage.STARTING: "Starting",
    Stage.READY: "Ready",
    Stage.FAILED: "Failed",
}


@dataclass(frozen=True)
class TimelineEntry:
    at: datetime
    state: str
    text: str = ""


@dataclass
class NodeShare:
    node: str
    gpus: int | None
    models: list[str]
    indices: list[int]


def timeline(job: Job, attempts: list[Attempt]) -> list[TimelineEntry]:
    entries: list[TimelineEntry] = []
    events = list(job.events.all())
    for number, attempt in enumerate(attempts, start=1):
        nodes = list(dict.fromkeys(allocation.node for allocation in attempt.allocations.all()))
        where = ", ".join(nodes[:4]) + (f" and {len(nodes) - 4} more" if len(nodes) > 4 else "")
        held_back = attempt.queued_at and attempt.eligible_at and attempt.eligible_at - attempt.queued_at > HELD_BACK
        began = f"Started on {where}" if nodes else "Started"
        slow_start = _had_start_phase(job, attempt, events, latest=number == len(attempts))
        steps = (
            (attempt.queued_at, JobState.QUEUED, f"Attempt {number}" if len(attempts) > 1 else "Submitted"),
            (attempt.eligible_at if held_back else None, "", "Eligible to start. Its wait counts from here"),
            (attempt.started_at, JobState.STARTING if slow_start else JobState.RUNNING, began),
            (attempt.ready_at if slow_start else None, JobState.RUNNING, "Ready"),
            (attempt.ended_at, attempt.outcome, attempt.reason),
        )
        entries += [TimelineEntry(at, state, text) for at, state, text in steps if at]
    # Events are dated when we saw them, which can be after the provider's own time for the step that followed.
    ends = [attempt.ended_at for attempt in attempts if attempt.ended_at]
    for event in events:
        at = event.at
        if event.state == JobState.STOPPING and ends:
            at = min(at, min(ends, key=lambda end: abs(end - event.at)))
        entries.insert(0, TimelineEntry(at, event.state, event.text))
    return _without_repeats(sorted(entries, key=lambda entry: entry.at))


def _had_start_phase(job: Job, attempt: Attempt, events: Sequence[JobEvent], *, latest: bool) -> bool:
    """Whether it held its GPUs before it ran, as a server does while its image is pulled."""
    if attempt.started_at is None:
        return False
    if attempt.ready_at:
        return attempt.ready_at > attempt.started_at
    seen = (event.at for event in events if event.state == JobState.STARTING)
    return (latest and job.is_starting) or any(attempt.started_at <= at <= (attempt.ended_at or at) for at in seen)


def _without_repeats(entries: list[TimelineEntry]) -> list[TimelineEntry]:
    """A change of state that the provider dates and that we also saw is one entry, at the earlier time."""
    kept: list[TimelineEntry] = []
    last = None  # the place of the last entry with a state
    for entry in entries:
        if last is not None and kept[last].state == entry.state and not (kept[last].text and entry.text):
            kept[last] = replace(kept[last], text=kept[last].text or entry.text)
            continue
        last = len(kept) if entry.state else last
        kept.append(entry)
    return kept


def node_shares(attempt: Attempt) -> list[NodeShare]:
    shares: dict[str, NodeShare] = {}
    for allocation in attempt.allocations.all():
        if allocation.ended_at not in (None, attempt.ended_at):
            continue
        share = shares.setdefault(allocation.node, NodeShare(allocation.node, 0, [], []))
        share.gpus = None if share.gpus is None or allocation.gpus is None else share.gpus + allocation.gpus
        if allocation.gpu_model and allocation.gpu_model not in share.models:
            share.models.append(allocation.gpu_model)
        if allocation.gpu_index is not None:
            share.indices = sorted([*share.indices, allocation.gpu_index])
    use = getattr(attempt, "gpu_use", None)
    labelled = [summary for summary in use.summaries if summary.link == Link.LABEL] if use else []
    cards = defaultdict(set)
    for summary in labelled if attempt.ended_at else still_held(attempt, labelled):
        cards[summary.node].add(summary.index)
    for share in shares.values():  # the exporter's labels overrule the scheduler's numbers
        share.indices = sorted(cards[share.node]) or share.indices
    return list(shares.values())


@dataclass
class Step:
    stage: Stage
    words: str
    events: list[Event] = field(default_factory=list)


@dataclass(frozen=True)
class Start:
    """A job's start so far, and how it compares with earlier ones."""

    steps: list[Step]
    usual_seconds: float | None
    slow: bool


def steps_of(job: Job, events: Sequence[Event]) -> list[Step]:
    """A message that marks no step belongs to the one before it."""
    steps: list[Step] = []
    last_pull = max((at for at, event in enumerate(events) if event.stage is Stage.PULLING), default=0)
    for at, event in enumerate(events):
        before = steps[-1].stage if steps else Stage.REQUESTED
        stage = event.stage or before
        if stage is Stage.STARTING and at < last_pull:  # a volume or a helper container, not yet the job itself
            stage = Stage.PULLING if before is Stage.PULLING else Stage.ASSIGNED
        if not steps or steps[-1].stage != stage:
            steps.append(
                Step(stage, "Waiting for a node" if stage is Stage.WAITING and job.gpus == 0 else _STAGE_LABELS[stage])
            )
        steps[-1].events.append(event)
    return steps


def starts_of(jobs: Sequence[Job], backing: dict[int, Job]) -> dict[int, Start]:
    """By id, for those that are starting."""
    if not (starting := [job for job in jobs if job.is_starting]):
        return {}
    past = _past_starts({job.provider_id for job in starting if job.kind == JobKind.SERVER})
    found = {}
    for job in starting:
        alike = past[job.provider_id, job.partition, job.gpus][:COMPARED_STARTS]
        usual = median(alike) if job.kind == JobKind.SERVER and len(alike) >= ENOUGH_STARTS else None
        taken = seconds_between(job.queued_at, None) or 0
        slow = usual is not None and taken > max(SLOW_FACTOR * usual, usual + SLOW_MARGIN)
        found[job.pk] = Start(steps_of(job, job.provider_events or backing[job.pk].provider_events), usual, slow)
    return found


def _past_starts(provider_ids: set[int]) -> dict[tuple[int, str, int | None], list[float]]:
    """Seconds from request to ready, newest first, by provider, profile and GPUs."""
    servers = Job.objects.filter(kind=JobKind.SERVER, provider__in=provider_ids).order_by("-pk").values("pk")
    done = Attempt.objects.filter(job__in=servers[:RECENT_STARTS], ready_at__isnull=False)
    rows = done.order_by("-ready_at").values_list("job__provider", "job__partition", "gpus", "queued_at", "ready_at")
    found = defaultdict(list)
    for provider_id, profile, gpus, queued_at, ready_at in rows[:RECENT_STARTS]:
        if (seconds := seconds_between(queued_at, ready_at)) is not None:
            found[provider_id, profile, gpus].append(seconds)
    return found
