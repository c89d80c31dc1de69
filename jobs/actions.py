"""Actions on jobs, the limits on extending, shortening and holding them, and starting a server."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache, partial
from typing import Any

import msgspec
from django.db import transaction
from django.db.models import Min, Q, Value
from django.db.models.functions import Greatest
from django.utils import timezone

from fleet import batches
from fleet.actions.targets import Forbidden, Invalid, Refusal, Subject, Targets, Verb, require, targets_named
from fleet.db import fingerprint
from fleet.models import Action, ActionPart, ActionState, ChangeCounter, Provider
from fleet.permissions import Actor
from fleet.providers.base import (
    NO_LONGER_LISTED,
    Ability,
    Adapter,
    Ceiling,
    Evidence,
    Order,
    Plan,
    anonymize_ceilings,
    ceiling_refusal,
    passed_ceilings,
)
from fleet.providers.registry import kinds
from fleet.providers.reports import ENDED_STATES, Holding, JobReport, JobState, WaitCause, Waiting
from fleet.providers.utils.text import clean, exact_minutes
from jobs.models import Job, Sweep, SweepKind
from jobs.reruns import ENDED, rerun_with_sweep, take_turn
from jobs.sync.ingest import store_jobs

MAX_EXTENSION = 525_600  # a year, in minutes
ASK_AN_OPERATOR = "Ask an operator for more."
ARRAY_START_GRACE = timedelta(minutes=5)  # an array's extension reaches a task that its provider dates so much earlier
_LIMIT_CHANGES = {"extend": "extended", "shorten": "shortened"}


def _inherited_actions(job: Job) -> Q:
    """A task keeps what was done while it still waited with the rest of its array."""
    if not job.group:
        return Q()
    waiting = job.provider.jobs.filter(native_id=job.group, group=job.group, owner=job.owner)
    first_start = job.attempts.aggregate(at=Min("started_at"))["at"] or timezone.now()
    return Q(target_id__in=waiting.values("pk"), requested_at__lte=first_start + ARRAY_START_GRACE)


def allowance_left(job: Job) -> int:
    """Minutes that researchers may still add. An extension whose outcome is open counts as spent."""
    ours = Q(target_id=job.pk) | _inherited_actions(job)
    spent = Action.objects.filter(ours, target_type="job", verb="extend", privileged=False)
    minutes = sum(
        params["minutes"] for params in spent.exclude(state=ActionState.FAILED).values_list("params", flat=True)
    )
    return max(0, int(job.provider.config()["max_extension_minutes"] - minutes))


def reservation_ceilings(actor: Actor, job: Job) -> list[Ceiling]:
    reservations = [reservation.as_report() for reservation in job.provider.reservations.all()]
    report = msgspec.structs.replace(job.as_report(), holdings=tuple(map(Holding, job.nodes)))
    found = job.provider.offline_adapter().reservation_ceilings(report, reservations)
    return anonymize_ceilings(found, private=not actor.sees_everyone)


def ceilings(actor: Actor, job: Job) -> list[Ceiling]:
    """Every known upper bound on the job's time limit, the lowest first."""
    found = [job.provider.offline_adapter().time_ceiling(job.as_report()), *reservation_ceilings(actor, job)]
    return sorted(filter(None, found), key=lambda ceiling: ceiling.minutes)


def ceilings_passed(actor: Actor, job: Job, minutes: int) -> list[Ceiling]:
    """The ceilings that adding so many minutes would pass, which takes an override."""
    return passed_ceilings(ceilings(actor, job), job.time_limit + minutes) if job.time_limit else []


@dataclass(frozen=True)
class Room:
    """The most that one person can add to a job without approval or an override."""

    minutes: int | None = None  # None where no limit is known
    why: str = ""

    def fits(self, minutes: int) -> bool:
        return self.minutes is None or minutes <= self.minutes


def _allowance_text(left: int) -> str:
    return f"You may add {f'only {exact_minutes(left)} more' if left else 'no more time'} to this job."


def room_to_extend(actor: Actor, job: Job) -> Room:
    """An extension that fits is one that `JobTargets.validate` accepts."""
    limit = job.time_limit
    found = [Room(max(0, item.minutes - limit), item.refusal(limit)) for item in ceilings(actor, job)] if limit else []
    if not actor.is_operator:
        found.append(Room(left := allowance_left(job), _allowance_text(left)))
    return min(found, key=lambda room: room.minutes or 0, default=Room())


def way_past_limit(actor: Actor) -> str:
    return "An operator can override the limit." if actor.is_operator else ASK_AN_OPERATOR


def room_to_shorten(job: JobReport) -> Room:
    """The most that can be taken off. The job keeps at least a minute to run."""
    if not job.time_limit:
        return Room(0, "The job has no time limit to shorten.")
    # The deadline shows the provider's own clock, which can count the wait and leave out suspensions.
    since = job.deadline - timedelta(minutes=job.time_limit) if job.deadline else job.started_at
    if since is None and job.state is not JobState.QUEUED:
        return Room(0, "It is not known how long the job has run, so nothing can be taken off.")
    used = min(job.time_limit, max(0, math.ceil((timezone.now() - since) / timedelta(minutes=1)))) if since else 0
    most = max(0, job.time_limit - used - 1)
    limit = exact_minutes(job.time_limit)
    has_used = "may have used" if job.state is JobState.SUSPENDED and not job.deadline else "has used"
    state = f"The job {has_used} {exact_minutes(used)} of its {limit}" if used else f"The time limit is {limit}"
    return Room(most, f"{state}, so {f'at most {exact_minutes(most)}' if most else 'nothing'} can be taken off.")


def way_back(actor: Actor, job: Job) -> str:
    """Whether time that is taken off can be added again.

    Shortening adds nothing to the allowance. If it did, a long job could pass the queue as a short one.
    """
    if "extend" not in (abilities := job.provider.offline_adapter().job_abilities(job.as_report())):
        return "The time cannot be added again here."
    if abilities["extend"].blocked:
        return "The time cannot be added again now."
    if actor.is_operator:
        return "Extend can add the time again, within the limits and reservations that apply then."
    if left := allowance_left(job):
        return f"You can add back up to {exact_minutes(left)} yourself, unless a limit or a reservation is in the way."
    return "Only an operator can add the time again."


def _check_shortening(job: JobReport, params: Mapping[str, Any]) -> None:
    if params.get("from_limit", job.time_limit) != job.time_limit:
        now = exact_minutes(job.time_limit) if job.time_limit else "none"
        raise Refusal(f"The time limit has changed since you looked. It is now {now}.")
    if not (room := room_to_shorten(job)).fits(params["minutes"]):
        raise Refusal(room.why)


def _is_held(wait: Waiting | None) -> bool:
    return bool(wait and (wait.held_by or wait.cause is WaitCause.HELD))


def _why_hold_stays(wait: Waiting | None, verb: str, *, operator: bool) -> str:
    """An owner who could put their hold in place of an operator's could then lift it."""
    if operator or verb not in ("hold", "unhold") or not wait or not _is_held(wait):
        return ""
    if wait.held_by == "owner":
        return "The job is already held. Only an operator can take the hold over." if verb == "hold" else ""
    return "Only an operator can lift or change this hold, because its owner did not place it."


def _projects_of_arrays(jobs: Sequence[Job]) -> dict[tuple[int, str], set[str]]:
    """By provider and array: the projects in which it has live tasks."""
    found = defaultdict(set)
    arrays = Sweep.objects.filter(kind=SweepKind.ARRAY, key__among={job.group for job in jobs if job.group})
    for provider, key, project in arrays.filter(Q(ended_at=None) | Q(outdated=True)).values_list(
        "provider", "key", "project"
    ):
        found[provider, key].add(project)
    return found


def _projects_taken_along(job: Job, verb: str) -> set[str]:
    """Of the other jobs that the action can reach: the rest of its array, or the other parts of `500+1`."""
    if verb == "stop_array":
        of_arrays = vars(job).get("projects_of_arrays") or partial(_projects_of_arrays, [job])
        return set(of_arrays().get((job.provider_id, job.group), ()))
    if not (whole := re.fullmatch(r"([0-9]+\+)[0-9]+", job.label)):
        return set()
    return set(job.provider.jobs.filter(listed=True, label__startswith=whole[1]).values_list("project", flat=True))


def _why_beyond_lead(actor: Actor, job: Job, verb: str) -> str:
    if actor.is_operator or actor.owns(job) or not actor.leads(job):
        return ""
    if all((job.provider_id, project) in actor.mandate for project in _projects_taken_along(job, verb)):
        return ""
    return "This would reach jobs in a project that you do not lead, so only its owner or an operator can do it."


def rerun_limit(job: Job, name: str = "the job") -> str:
    """What a rerun does to the time limit, where it may not stay as it is. `500+0` takes its other parts along."""
    notes = [_rerun_limit(job, name)]
    if job.label == f"{job.native_id}+0":
        parts = job.provider.jobs.filter(listed=True, label__startswith=f"{job.native_id}+").exclude(pk=job.pk)
        notes += [_rerun_limit(part, part.label) for part in parts.order_by("pk") if _last_change(part)]
    return " ".join(filter(None, notes))


def _rerun_limit(job: Job, name: str) -> str:
    after = job.provider.offline_adapter().limit_after_rerun(job.as_report())
    if after is None or job.time_limit in (None, after.minutes):
        return ""
    gets = f"{exact_minutes(after.minutes)}, the limit of {after.source}"
    if change := _last_change(job):
        return f"Because {name} was {change}, its time limit will not stay as it is: the new run gets {gets}."
    # The provider does not say who last set a limit.
    return f"The job keeps its time limit, unless an operator has changed that: the new run then gets {gets}."


def _last_change(job: Job) -> str:
    """What gpudeck last did to this attempt's time limit, if anything."""
    ours = Q(target_id=job.pk, attempt=job.attempt) | (Q() if job.restarts else _inherited_actions(job))
    done = Action.objects.filter(ours, target_type="job", state=ActionState.CONFIRMED)
    verb = done.filter(verb__in=_LIMIT_CHANGES).order_by("-pk").values_list("verb", flat=True).first()
    return _LIMIT_CHANGES.get(verb or "", "")


def _attempt_key(attempt: str, ended: bool) -> str:
    """What an action is bound to. Who reruns a running job may not want that once it has ended, so that counts."""
    return attempt + ENDED if ended else attempt


class JobTargets(Targets[Job]):
    name = "job"
    model = Job
    verbs = (
        Verb("extend", "Extend", adds_up=True, own_params=("minutes", "override")),
        Verb("shorten", "Shorten", own_params=("minutes", "from_limit")),
        Verb("set_limit", "Change time limit", in_bulk=False),
        Verb("hold", "Hold"),
        Verb("unhold", "Unhold"),
        Verb("rerun", "Rerun", destructive=True, makes_job=True),
        Verb("stop", "Stop", destructive=True),
        Verb("stop_array", "Stop whole array", destructive=True, whole_group=True),
        Verb("delete", "Delete", destructive=True, in_bulk=False),
    )

    def subject(self, target: Job) -> Subject:
        attempt = _attempt_key(target.attempt, target.ended)
        return Subject(target.provider, str(target), target.owner, target.project, attempt, target.group)

    def prefetch(self, targets: Sequence[Job]) -> None:
        found = rerun_with_sweep([job for job in targets if job.sweep_id and job.ended])
        of_arrays = cache(partial(_projects_of_arrays, targets))  # only a lead's offers ask
        for job in targets:
            vars(job).update(rerun_already=found.get(job.pk, ""), projects_of_arrays=of_arrays)

    def abilities(self, adapter: Adapter, target: Job) -> dict[str, Ability]:
        abilities = adapter.job_abilities(target.as_report())
        if why := vars(target).get("rerun_already"):
            abilities = {**abilities, "rerun": Ability(why)}
        if target.missing_since:
            return dict.fromkeys(abilities, Ability("The job is no longer listed, and its outcome is being asked for."))
        return abilities

    def applies(self, target: Job, verb: str) -> bool:
        if verb in ("hold", "unhold"):
            return target.state == JobState.QUEUED and _is_held(target.wait) == (verb == "unhold")
        return verb != "shorten" or not target.ended

    def why_forbidden(self, actor: Actor, target: Job, verb: str) -> str:
        return _why_beyond_lead(actor, target, verb) or _why_hold_stays(target.wait, verb, operator=actor.is_operator)

    def validate(self, actor: Actor, target: Job, verb: str, params: Mapping[str, Any]) -> None:
        if verb not in _LIMIT_CHANGES:
            return
        minutes = params.get("minutes")
        if not isinstance(minutes, int) or not 1 <= minutes <= MAX_EXTENSION:
            what = "add" if verb == "extend" else "take off"
            raise Invalid(f"Give the minutes to {what}: a whole number from 1 to {MAX_EXTENSION:,}.")
        if verb == "shorten":
            _check_shortening(target.as_report(), params)
            return
        if not actor.is_operator:
            if params.get("override"):
                raise Forbidden("Only operators can go beyond the provider's limits.")
            if minutes > (left := allowance_left(target)):
                raise Forbidden(f"{_allowance_text(left)} {ASK_AN_OPERATOR}")
        if target.time_limit and not params.get("override") and (passed := ceilings_passed(actor, target, minutes)):
            raise Refusal(f"{ceiling_refusal(passed, target.time_limit)} {way_past_limit(actor)}")

    def bind(self, actor: Actor, action: Action, target: Job) -> list[ActionPart]:
        if action.verb == "rerun" and target.ended:
            take_turn()
            if why := rerun_with_sweep([target], twins_of=target.provider).get(target.pk):
                raise Refusal(why)
        return []

    def plan(self, adapter: Adapter, action: Action, order: Order, target: Job) -> Plan:
        if order.verb == "stop_array":  # the adapter reads the whole array again
            return adapter.plan_job(order, target.as_report())
        observed_at = timezone.now()
        fresh = adapter.read_job(target.as_report())
        # Storing waits for the site's lock, which a large poll can hold for seconds.
        if fresh and not _note_unchanged(target, fresh, observed_at):
            self.store(target.provider, Evidence(None, jobs=[fresh]), observed_at)
        job = _require_same_attempt(action, target, fresh)
        if forbidden := _why_hold_stays(job.waiting, order.verb, operator=order.privileged):
            raise Forbidden(forbidden)
        require(adapter.job_abilities(job), order.verb)
        if order.verb == "shorten":
            _check_shortening(job, order.params)
        return adapter.plan_job(order, job)

    def check(self, adapter: Adapter, action: Action, order: Order, target: Job) -> Evidence:
        return adapter.check_job(order, target.as_report(), action.expect)

    @transaction.atomic
    def store(self, provider: Provider, evidence: Evidence, observed_at: datetime) -> None:
        provider.lock()
        # One batch at most. Stopping an array can show many thousands of tasks, and the next poll stores the rest.
        if store_jobs(provider, evidence.jobs[: batches.FIRST], observed_at):
            ChangeCounter.bump("jobs")

    def note_effect(self, action: Action, evidence: Evidence) -> int | None:
        shown = _job_shown(self, action, evidence)
        return None if shown == action.target_id else shown  # a requeue keeps the job


def _job_shown(targets: Targets[Any], action: Action, evidence: Evidence) -> int | None:
    """The id of the job that confirms a rerun or a start."""
    verb = targets.verb(action.verb)
    if not (verb and verb.makes_job and evidence.jobs):
        return None
    return stored_id(action.provider, evidence.jobs[-1])


def stored_id(provider: Provider, job: JobReport) -> int | None:
    alike = provider.jobs.filter(native_id=clean(job.native_id))
    return alike.order_by("-listed", "-pk").values_list("pk", flat=True).first()


def _note_unchanged(job: Job, fresh: JobReport, observed_at: datetime) -> bool:
    """Notes when it was seen, even so: if the action ends the job and nobody dates that, it ran until now."""
    same = Job.objects.filter(pk=job.pk, fingerprint=fingerprint(fresh), last_seen_at=None)
    return fresh.vouched and bool(same.update(observed_at=Greatest("observed_at", Value(observed_at))))


def _require_same_attempt(action: Action, target: Job, fresh: JobReport | None) -> JobReport:
    """The job to act on, provided that it is still the attempt that the person saw."""
    if fresh is None and target.listed:
        raise Refusal(NO_LONGER_LISTED)
    job = fresh or target.as_report()
    if _attempt_key(job.attempt, job.state in ENDED_STATES) != action.attempt:
        what = "ended" if action.attempt == job.attempt else "been restarted, requeued or replaced"
        raise Refusal(f"The job has {what} since you looked.")
    return job


class ProviderTargets(Targets[Provider]):
    """Starting a new server is an action on its provider."""

    name = "provider"
    model = Provider
    verbs = (Verb("start_server", "Start a server", makes_job=True),)

    def subject(self, target: Provider) -> Subject:
        owner = target.offline_adapter().token_owner() if target.kind in kinds() else None
        return Subject(target, target.name, owner, project="")

    def abilities(self, adapter: Adapter, target: Provider) -> dict[str, Ability]:
        return adapter.provider_abilities()

    def plan(self, adapter: Adapter, action: Action, order: Order, target: Provider) -> Plan:
        return adapter.plan_provider(order)

    def check(self, adapter: Adapter, action: Action, order: Order, target: Provider) -> Evidence:
        return adapter.check_provider(order, action.expect)

    def store(self, provider: Provider, evidence: Evidence, observed_at: datetime) -> None:
        targets_named("job").store(provider, evidence, observed_at)

    def note_effect(self, action: Action, evidence: Evidence) -> int | None:
        return _job_shown(self, action, evidence)
