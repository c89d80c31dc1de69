"""A job's story, and what it holds."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime

from fleet.providers.reports import JobState
from jobs.efficiency.attribution import Link, still_held
from jobs.models import Attempt, Job


@dataclass(frozen=True)
class Moment:
    at: datetime
    state: str
    text: str = ""


@dataclass
class NodeShare:
    node: str
    gpus: int | None
    models: list[str]
    indices: list[int]


def timeline(job: Job, attempts: list[Attempt]) -> list[Moment]:
    moments: list[Moment] = []
    for number, attempt in enumerate(attempts, start=1):
        nodes = list(dict.fromkeys(allocation.node for allocation in attempt.allocations.all()))
        where = ", ".join(nodes[:4]) + (f" and {len(nodes) - 4} more" if len(nodes) > 4 else "")
        steps = (
            (attempt.queued_at, JobState.QUEUED, f"Attempt {number}" if len(attempts) > 1 else "Submitted"),
            (attempt.started_at, JobState.RUNNING, f"Started on {where}" if nodes else "Started"),
            (attempt.ended_at, attempt.outcome, attempt.reason),
        )
        moments += [Moment(at, state, text) for at, state, text in steps if at]
    # Events are dated when we saw them, which can be after the provider's own time for the step that followed.
    ends = [attempt.ended_at for attempt in attempts if attempt.ended_at]
    for event in job.events.all():
        at = event.at
        if event.state == JobState.STOPPING and ends:
            at = min(at, min(ends, key=lambda end: abs(end - event.at)))
        moments.insert(0, Moment(at, event.state, event.text))
    return sorted(moments, key=lambda moment: moment.at)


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
