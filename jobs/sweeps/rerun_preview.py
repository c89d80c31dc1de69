"""What to know before Rerun failed: what will run, what it may cost, which nodes to leave out, and what will recur."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from django.utils import timezone

from fleet.actions.request import offers
from fleet.models import Action, ActionState
from fleet.permissions import Actor
from fleet.providers.errors import told
from fleet.providers.reports import JobState
from jobs.actions import rerun_limit
from jobs.failures.kinds import Kind
from jobs.failures.suspects.models import current_suspects
from jobs.models import Job, Sweep, SweepKind
from jobs.sweeps.failures import FailedTask, failed_tasks
from jobs.sweeps.rerun import (
    MAX_EXCLUDED,
    MAX_TASKS,
    RERUN_FAILED,
    Selection,
    excludable_nodes,
    failed_jobs,
    related_reruns,
    select_failed,
)
from jobs.sync.sweeps import indexed
from jobs.usage.prices import Prices

LIMIT_NOTES = 3
CHANCE = 0.01  # that any node of a sweep is ticked although all are alike
# A rerun changes nothing about the job.
_RECURRING = {
    Kind.TIME_LIMIT: "A rerun gets no more time, so it helps only if it resumes from a checkpoint.",
    Kind.HOST_MEMORY: "A rerun gets no more memory. Submit again with more instead.",
    Kind.GPU_MEMORY: "Lower the batch size first, or submit again for larger GPUs.",
    Kind.MISSING_MODULE: "Install the module first.",
    Kind.MISSING_FILE: "Put the file in place first.",
    Kind.IMAGE_PULL: "Make the image available first.",
    Kind.DISK_FULL: "Free some space first.",
    Kind.NAN_LOSS: "With the same settings and seed, the loss diverges again.",
    Kind.PROGRAM_ERROR: "Fix the program first.",
}


@dataclass(frozen=True)
class NodeChoice:
    name: str
    failed: int
    ended: int  # tasks of the sweep that succeeded or failed there
    why: str  # it should be left out; empty if nothing says so


@dataclass(frozen=True)
class Recurring:
    cause: Kind
    count: int
    advice: str


@dataclass(frozen=True)
class Preview:
    selection: Selection
    tasks: int
    left_alone: list[tuple[str, int]]  # the other failed jobs, by reason
    gpu_hours: float | None  # if every task runs to its time limit
    cost: dict[str, float]  # of those hours, by currency. Empty unless all have a price
    limit_notes: list[str]  # where the new runs may get another time limit
    why_no_exclusion: str
    nodes: list[NodeChoice]  # those to leave out first
    recurring: list[Recurring]


def preview(sweep: Sweep) -> Preview:
    selection, failed = select_failed(sweep), failed_tasks(sweep)
    chosen = {job.pk for job in selection.jobs}
    if sweep.kind == SweepKind.INDEXED:
        runs = indexed.runs_of(sweep.pk, sweep.state)
        tasks = sum(run.state is not JobState.SUCCEEDED for run in runs) if chosen else 0
        good = Counter(run.node for run in runs if run.state is JobState.SUCCEEDED)
    else:
        tasks = len(chosen)
        succeeded = sweep.jobs.filter(state=JobState.SUCCEEDED).values_list("nodes", flat=True)
        good = Counter(node for nodes in succeeded.iterator() for node in nodes)
    # The time limit of an indexed job can be that of one index, or of all.
    gpu_hours, cost = (None, {}) if sweep.kind == SweepKind.INDEXED else _most_used(selection.jobs)
    why = sweep.provider.offline_adapter().why_no_exclusion()
    nodes = [] if why else _node_choices(sweep, failed, good)
    bad = {node.name for node in nodes if node.why}  # a file can be missing, or a disk full, on one node alone
    causes = Counter(task.cause for task in failed if task.job in chosen and bad.isdisjoint(task.nodes))
    left_alone = [
        *selection.blocked.most_common(),
        ("Rerun already.", failed_jobs(sweep).count() - len(chosen) - selection.blocked.total() - selection.more),
        (f"One request takes {MAX_TASKS:,} tasks. Choose Rerun failed again for these.", selection.more),
    ]
    return Preview(
        selection,
        tasks,
        left_alone=[(why, count) for why, count in left_alone if count > 0],
        gpu_hours=gpu_hours,
        cost=cost,
        limit_notes=_limit_notes(sweep, selection.jobs),
        why_no_exclusion=why,
        nodes=nodes,
        recurring=[Recurring(Kind(it), n, _RECURRING[Kind(it)]) for it, n in causes.most_common() if it in _RECURRING],
    )


def why_not(actor: Actor, sweep: Sweep, selection: Selection) -> str:
    """As the button's offer, but from all the tasks."""
    offer = next((offer for offer in offers(actor, sweep) if offer.verb == RERUN_FAILED), None)
    if offer is None or offer.blocked:
        return offer.blocked if offer else "This action does not apply here."
    if not selection.jobs:
        return told(selection.why_empty, admin=actor.is_admin)
    return actor.why_forbidden(sweep, spends=selection.spends)


def _most_used(jobs: Sequence[Job]) -> tuple[float | None, dict[str, float]]:
    prices, today = Prices(), timezone.localdate().toordinal()
    hours: Counter[tuple[str, str, str]] = Counter()
    for job in jobs:
        if job.gpus is None or not job.time_limit:
            return None, {}
        hours[job.gpu_model, job.partition, job.qos] += job.gpus * job.time_limit
    cost: dict[str, float] = {}
    for which, minutes in hours.items():
        if (rate := prices.rate(*which, today)) is None:
            return hours.total() / 60, {}
        cost[rate[0]] = cost.get(rate[0], 0) + float(rate[1]) * minutes / 60
    return hours.total() / 60, cost


def _limit_notes(sweep: Sweep, jobs: Sequence[Job]) -> list[str]:
    """For the first few tasks whose limit was changed, or else for any one, which stands for all."""
    changes = Action.objects.filter(target_type="job", verb__in=("extend", "shorten"), state=ActionState.CONFIRMED)
    changed = set(changes.filter(target_id__in=sweep.jobs.values("pk")).values_list("target_id", flat=True))
    some = [job for job in jobs if job.pk in changed][:LIMIT_NOTES] or jobs[:1]
    return list(dict.fromkeys(filter(None, (rerun_limit(job, job.label) for job in some))))


def _node_choices(sweep: Sweep, failed: Sequence[FailedTask], good: Counter[str]) -> list[NodeChoice]:
    bad = Counter(node for task in failed for node in task.nodes)
    ended = bad + good
    del ended[""]
    suspects = {it.node.name for it in current_suspects().values() if it.node.provider.site == sweep.provider.site}
    earlier = _left_out_earlier(sweep)

    def why(name: str) -> str:
        if name in suspects:
            return "a suspect node"
        if _chance(bad[name], ended[name], bad.total(), ended.total()) < CHANCE / max(1, len(ended)):
            return "far more than its share"
        return "left out before" if name in earlier else ""

    found = [NodeChoice(name, bad[name], ended[name], why(name)) for name in {*bad, *earlier} & excludable_nodes(sweep)]
    return sorted(found, key=lambda node: (not node.why, -node.failed, node.name))[:MAX_EXCLUDED]


def _chance(failed_here: int, here: int, failed: int, total: int) -> float:
    """That so many of the failures fall on one node's tasks by luck: Fisher's exact test, one-sided."""

    def log_choose(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    ways = (
        log_choose(failed, k) + log_choose(total - failed, here - k) for k in range(failed_here, min(here, failed) + 1)
    )
    return sum(math.exp(way - log_choose(total, here)) for way in ways)


def _left_out_earlier(sweep: Sweep) -> set[str]:
    """By its own reruns, and by the one that made it. A copy does not inherit them from a requeue or another copy."""
    actions = related_reruns(sweep).exclude(state=ActionState.FAILED)
    return {name for params in actions.values_list("params", flat=True) for name in params.get("exclude_nodes", ())}
