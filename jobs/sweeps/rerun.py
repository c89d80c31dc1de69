"""Rerunning the failed tasks of a sweep, or some that were picked out, as one action: which tasks, and the request."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from hashlib import blake2b
from typing import Any

import msgspec
from django.db.models import Count, Exists, F, OuterRef, Q, QuerySet

from fleet.actions.targets import Forbidden, Invalid, Refusal, Subject, Targets, Verb, targets_named
from fleet.models import Action, ActionPart, ActionState, Provider
from fleet.permissions import Actor
from fleet.providers.base import Ability, Adapter, Evidence
from fleet.providers.errors import told
from fleet.providers.reports import ENDED_STATES, Indexed, JobState
from fleet.providers.utils.text import clean
from jobs.models import Job, Sweep, SweepIndexes, SweepKind
from jobs.reruns import free_to_rerun, never_rerun, take_turn
from jobs.sweeps.failures import failed_tasks

MAX_TASKS = 10_000  # in one action. It is also the most jobs that Slurm holds by default
MAX_PICKED = 1_000
MAX_EXCLUDED = 100
SAMPLE = 200  # tasks that decide whether the button is enabled
BULKY = ("messages", "panels", "details", "aliases", "runs_as", "recorded_outcome")

RERUN_FAILED = Verb("rerun_failed", "Rerun failed", whole_group=True, in_bulk=False, own_params=("exclude_nodes",))
RERUN_TASKS = Verb("rerun_tasks", "Rerun", whole_group=True, in_bulk=False, own_params=("jobs", "exclude_nodes"))

ALL_RERUN = "Every failed task has been rerun already, or is being rerun."
CHANGED = "The tasks have changed since you looked, so nothing was done. Look again."


@dataclass
class Selection:
    """The tasks that a request would rerun now."""

    jobs: list[Job] = field(default_factory=list)
    consequences: Counter[str] = field(default_factory=Counter)
    blocked: Counter[str] = field(default_factory=Counter)  # the others, by reason
    more: int = 0  # beyond `MAX_TASKS`
    spends: bool = False

    @property
    def attempt(self) -> str:
        return attempt_of((job.pk, job.attempt) for job in self.jobs)

    @property
    def why_empty(self) -> str:
        return next(iter(self.blocked), ALL_RERUN)


def attempt_of(attempts: Iterable[tuple[int, str]]) -> str:
    """What the action is bound to. It begins with their number, so that tasks which fail later can be told apart."""
    ordered = sorted(attempts)
    return f"{len(ordered)}.{blake2b(msgspec.json.encode(ordered), digest_size=12).hexdigest()}"


def without(nodes: Iterable[str]) -> dict[str, list[str]]:
    """The parameters that leave out these nodes, the same however they were listed."""
    return {"exclude_nodes": names} if (names := sorted(set(nodes))) else {}


def failed_jobs(sweep: Sweep) -> QuerySet[Job]:
    """The failed indexes of an indexed job are all in its one row."""
    return sweep.jobs.all() if sweep.kind == SweepKind.INDEXED else sweep.jobs.filter(state=JobState.FAILED)


def _abilities(adapter: Adapter, sweep: Sweep, jobs: Iterable[Job]) -> Iterator[tuple[Job, Ability]]:
    stored = SweepIndexes.objects.filter(sweep=sweep).first() if sweep.kind == SweepKind.INDEXED else None
    indexed = msgspec.json.decode(stored.text, type=Indexed) if stored else None
    for job in jobs:
        report = job.as_report()
        report.indexed = indexed
        ability = adapter.batch_rerun_ability(report)
        if not (ability.blocked or job.ended):
            ability = Ability("It has not ended.")
        elif not ability.blocked and any(param.required for param in ability.params):
            ability = Ability("It needs values of its own, so rerun it alone.")
        yield job, ability


def _select(sweep: Sweep, jobs: QuerySet[Job], most: int = MAX_TASKS) -> Selection:
    """In the order of their ends."""
    found, rows = Selection(), jobs.defer(*BULKY).order_by(F("ended_at").asc(nulls_first=True), "pk")
    for job, ability in _abilities(sweep.provider.offline_adapter(), sweep, rows.iterator()):
        if ability.blocked:
            found.blocked[ability.blocked] += 1
            continue
        if len(found.jobs) == most:
            found.more = jobs.count() - most - found.blocked.total()
            break
        found.jobs.append(job)
        found.consequences[ability.consequence] += 1
        found.spends |= ability.spends
    return found


def select_failed(sweep: Sweep, most: int = MAX_TASKS) -> Selection:
    return _select(sweep, never_rerun(failed_jobs(sweep), sweep.provider), most)


def related_reruns(sweep: Sweep) -> QuerySet[Action]:
    """Those of its tasks, and those that made its tasks."""
    made = ActionPart.objects.exclude(new_job_id=None).filter(Exists(sweep.jobs.filter(pk=OuterRef("new_job_id"))))
    return Action.objects.filter(Q(target_id=sweep.pk) | Q(pk__in=made.values("action")), target_type="sweep")


def rerun_counts(sweep_ids: Collection[int]) -> dict[int, int]:
    """By sweep, the jobs that still show as failed although it has rerun them, as new jobs."""
    parts = ActionPart.objects.filter(action__target_type="sweep", action__target_id__in=sweep_ids)
    failed = Job.objects.filter(pk=OuterRef("job_id"), attempt=OuterRef("attempt"), state=JobState.FAILED)
    copied = parts.filter(Exists(failed), state=ActionState.CONFIRMED).exclude(new_job_id=None)
    return dict(copied.values_list("action__target_id").annotate(Count("pk")))


def excludable_nodes(sweep: Sweep) -> set[str]:
    """A provider's token may be unable to list nodes."""
    listed = set(sweep.provider.nodes.filter(retired_at=None).values_list("name", flat=True))
    return listed or {node for task in failed_tasks(sweep) for node in task.nodes}


def _require_a_node_left(provider: Provider, jobs: Sequence[Job], excluded: set[str]) -> None:
    nodes = list(provider.nodes.filter(retired_at=None).values_list("name", "partitions", "gpus_total"))
    for partition, needs_gpus in {(job.partition, bool(job.gpus)) for job in jobs}:
        usable = {
            name
            for name, partitions, gpus in nodes
            if (partition in partitions or not partitions) and not (needs_gpus and gpus == 0)
        }
        if usable and usable <= excluded:
            raise Invalid("That leaves out every node that the tasks can use, so they would never start.")


class SweepTargets(Targets[Sweep]):
    name = "sweep"
    model = Sweep
    verbs = (RERUN_FAILED, RERUN_TASKS)

    def subject(self, target: Sweep) -> Subject:
        label = target.label if target.label.endswith(f"/{target.name}") else f"{target.label} {target.name}".strip()
        return Subject(target.provider, label, target.owner, target.project)

    def abilities(self, adapter: Adapter, target: Sweep) -> dict[str, Ability]:
        picked = {RERUN_TASKS.name: Ability()} if target.kind == SweepKind.ARRAY else {}
        return {RERUN_FAILED.name: self._rerun_failed(adapter, target), **picked}

    def _rerun_failed(self, adapter: Adapter, sweep: Sweep) -> Ability:
        """Pages ask often, so it looks at the newest tasks only. A request looks at all."""
        if not sweep.failed:
            return Ability("No task has failed.")
        newest = never_rerun(failed_jobs(sweep), sweep.provider).defer(*BULKY).order_by("-pk")[:SAMPLE]
        blocked = []
        for _, ability in _abilities(adapter, sweep, newest):
            if not ability.blocked:
                return Ability(spends=ability.spends)
            blocked.append(ability.blocked)
        return Ability() if len(blocked) == SAMPLE else Ability(next(iter(blocked), ALL_RERUN))

    def validate(self, actor: Actor, target: Sweep, verb: str, params: Mapping[str, Any]) -> None:
        if verb == RERUN_TASKS.name and not 1 <= len(params.get("jobs", ())) <= MAX_PICKED:
            raise Invalid(f"Name from 1 to {MAX_PICKED:,} tasks.")
        if not (excluded := params.get("exclude_nodes")):
            return
        if why := target.provider.offline_adapter().why_no_exclusion():
            raise Invalid(f"{why} Rerun without leaving out nodes, or ask an operator to take the node out of service.")
        if len(excluded) > MAX_EXCLUDED:
            raise Invalid(f"Leave out at most {MAX_EXCLUDED} nodes.")
        if unknown := sorted(set(excluded) - excludable_nodes(target)):
            raise Invalid(f"{target.provider.name} has no node named '{clean(unknown[0], 60)}'.")

    def bind(self, actor: Actor, action: Action, target: Sweep) -> list[ActionPart]:
        take_turn()
        found = _bind_picked(action, target) if action.verb == RERUN_TASKS.name else _bind_failed(action, target)
        if not found.jobs:
            raise Refusal(told(found.why_empty, admin=actor.is_admin))
        if forbidden := actor.why_forbidden(target, spends=found.spends):
            raise Forbidden(forbidden)
        if excluded := action.params.get("exclude_nodes"):
            _require_a_node_left(target.provider, found.jobs, set(excluded))
        action.expect = {"left_alone": found.blocked.total() + found.more}
        return [ActionPart(action=action, job_id=job.pk, attempt=job.attempt) for job in found.jobs]

    def store(self, provider: Provider, evidence: Evidence, observed_at: datetime) -> None:
        targets_named("job").store(provider, evidence, observed_at)


def _bind_failed(action: Action, sweep: Sweep) -> Selection:
    """Tasks that have failed since the person looked are left for another request."""
    if not action.attempt:
        return select_failed(sweep)
    seen = action.attempt.partition(".")[0]
    found = select_failed(sweep, min(int(seen), MAX_TASKS) if seen.isdecimal() and int(seen) else 1)
    if found.jobs and found.attempt != action.attempt:
        raise Refusal(CHANGED)
    return found


def _bind_picked(action: Action, sweep: Sweep) -> Selection:
    picked = sweep.jobs.filter(pk__in=action.params["jobs"])
    rows = list(picked.values_list("pk", "attempt", "state"))
    if missing := set(action.params["jobs"]) - {pk for pk, *_ in rows}:
        raise Invalid(f"Job {min(missing)} is not a task of this sweep.")
    if action.attempt not in ("", attempt_of((pk, attempt) for pk, attempt, _ in rows)):
        raise Refusal(CHANGED)
    if any(state not in ENDED_STATES for *_, state in rows):
        raise Refusal("Only tasks that have ended can be rerun together.")
    found = _select(sweep, free_to_rerun(picked, sweep.provider))
    if taken := len(rows) - len(found.jobs) - found.blocked.total():
        found.blocked["They have been rerun with their sweep already, or are being rerun."] = taken
    return found
