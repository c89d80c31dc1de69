"""Extension requests: asking an operator for more time than one may add oneself."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Literal

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from dashboard.accounts.models import User
from dashboard.alerts import notifications
from dashboard.alerts.context import EvaluationContext, EvaluationLease
from dashboard.alerts.kinds import REQUESTS
from dashboard.alerts.models import Delivery, ExtensionRequest, Phase, RequestState, show_on_job_page
from dashboard.alerts.notifications import Anonymous, Audience, Message, job_title
from dashboard.links import link
from fleet import audit
from fleet.actions.request import MAX_REASON, Offer, offers, request_action
from fleet.actions.targets import Forbidden, Invalid, Refusal, targets_of
from fleet.broker import enqueue_action
from fleet.models import ActionState
from fleet.permissions import Actor, Role
from fleet.providers.base import ceiling_refusal
from fleet.providers.utils.text import clean, exact_minutes
from jobs.actions import MAX_EXTENSION, ceilings_passed, room_to_extend
from jobs.models import Job

ANY_OPERATOR = Actor(None, "an operator", Role.OPERATOR)
MOST_A_DAY = 50  # by one person, since each one mails the operators


def attempt_of(job: Job) -> str:
    return targets_of(job).subject(job).attempt


def extend_offer(job: Job) -> Offer | None:
    return next((offer for offer in offers(ANY_OPERATOR, job) if offer.verb.name == "extend"), None)


def why_no_request(actor: Actor, job: Job) -> Refusal | None:
    if forbidden := actor.why_forbidden(job):
        return Forbidden(forbidden)
    offer = extend_offer(job)
    blocked = "The job has ended." if job.ended else offer.blocked if offer else "This job cannot be extended."
    return Refusal(blocked) if blocked else None


@dataclass(frozen=True)
class Suggestion:
    """How one person gets a job so much more time."""

    minutes: int
    step: Literal["extend", "override", "ask", "wait", ""]  # empty if they cannot
    why: str = ""  # it is not a plain extension


def suggest(actor: Actor, job: Job, minutes: int) -> Suggestion:
    minutes = min(minutes, MAX_EXTENSION)
    if actor.why_forbidden(job):
        return Suggestion(minutes, "")
    if refusal := why_no_request(actor, job):
        return Suggestion(minutes, "", f"{refusal} Have it save a checkpoint before its time is up.")
    blocked = next(offer.blocked for offer in offers(actor, job) if offer.verb.name == "extend")
    room = room_to_extend(actor, job)
    if not blocked and room.fits(minutes):
        return Suggestion(minutes, "extend")
    if actor.is_operator:
        return Suggestion(minutes, "override", room.why)
    asked = job.extension_requests.filter(state=RequestState.PENDING).exists()
    return Suggestion(minutes, "wait" if asked else "ask", blocked or room.why)


def past_ceiling(request: ExtensionRequest) -> str:
    """Why approving it takes an override, if it does."""
    passed = ceilings_passed(ANY_OPERATOR, request.job, request.minutes)
    return ceiling_refusal(passed, request.job.time_limit or 0) if passed else ""


def decision_context(item: ExtensionRequest) -> dict[str, Any]:
    """What an operator must know before the one click."""
    return {"item": item, "offer": extend_offer(item.job), "past_ceiling": past_ceiling(item)}


def _text(text: str, what: str) -> str:
    if len(text) > MAX_REASON:
        raise Invalid(f"{what} is at most {MAX_REASON} characters.")
    return clean(text, MAX_REASON)


@transaction.atomic
def ask(actor: Actor, job: Job, minutes: int, reason: str, attempt: str | None = None) -> ExtensionRequest:
    job = Job.objects.select_for_update(no_key=True).get(pk=job.pk)
    if refusal := why_no_request(actor, job):
        raise refusal
    if not 1 <= minutes <= MAX_EXTENSION:
        raise Invalid(f"Give the minutes to add: a whole number from 1 to {MAX_EXTENSION:,}.")
    if not (reason := _text(reason, "A reason")):
        raise Invalid("Give a reason.")
    if attempt not in (None, attempt_of(job)):
        raise Refusal("It has changed since you looked, so nothing was asked for. Look again.")
    if waiting := job.extension_requests.filter(state=RequestState.PENDING).first():
        if (waiting.user_id, waiting.minutes, waiting.reason) == (actor.user_id, minutes, reason):
            return waiting
        raise Refusal(f"A request for {exact_minutes(waiting.minutes)} is waiting already. Withdraw that one first.")
    today = timezone.now() - timedelta(days=1)
    if ExtensionRequest.objects.filter(user=actor.user_id, requested_at__gt=today).count() >= MOST_A_DAY:
        raise Refusal(f"You can make at most {MOST_A_DAY} requests in a day.")
    request = job.extension_requests.create(
        attempt=attempt_of(job), user_id=actor.user_id, requester=actor.name, minutes=minutes, reason=reason
    )
    _record("ask", request, None, reason)
    notifications.post(_message(request, Phase.OPEN), Audience().recipients(REQUESTS.name))
    show_on_job_page()
    return request


def _record(verb: str, request: ExtensionRequest, was: RequestState | None, reason: str = "") -> None:
    audit.record(
        verb,
        "request",
        request,
        {"state": was},
        {"state": request.state},
        label=f"{exact_minutes(request.minutes)} more for {request.job}",
        provider_id=request.job.provider_id,
        concerns=request.user_id,
        reason=reason,
    )


def _message(request: ExtensionRequest, phase: Phase) -> Message:
    asks, path = f"asks for {exact_minutes(request.minutes)} more", link("extension_requests")
    prefix, label, body, anonymous_body = "", "Approve or decline", f"Reason: {request.reason}", ""
    if phase == Phase.RESOLVED:
        prefix, label = "Resolved: ", ""
        body = anonymous_body = f"The request is no longer waiting: it is {request.state}."
    return Message(
        REQUESTS.name,
        f"{prefix}{request.requester} {asks}: {job_title(request.job)}",
        body,
        path,
        label,
        key=notifications.key_of("request", request.pk, request.requested_at),
        phase=phase,
        anonymous=Anonymous(f"{prefix}Someone {asks} on {request.job.provider.name}", anonymous_body, path),
    )


def _pending(request: ExtensionRequest) -> ExtensionRequest:
    """The lock makes two operators decide one after the other, so the time is added once."""
    request = ExtensionRequest.objects.select_for_update().get(pk=request.pk)
    if request.state != RequestState.PENDING:
        by = f" by {request.decided_by}" if request.decided_by else ""
        raise Refusal(f"This request is no longer waiting: it is {request.state}{by}.")
    return request


def _close(request: ExtensionRequest, state: RequestState, by: str = "", note: str = "") -> None:
    request.state, request.decided_by, request.decided_at, request.note = state, by, timezone.now(), note
    request.save()
    end = _message(request, Phase.RESOLVED)
    notifications.drop(Delivery.objects.filter(key=end.key), f"The request was no longer waiting: it is {state}.")
    notifications.post(end, notifications.notified_receivers([end.key]).get(end.key, ()))


def _require_operator(actor: Actor) -> None:
    if forbidden := actor.why_forbidden(None):
        raise Forbidden(forbidden)


def approve(actor: Actor, request: ExtensionRequest, *, source: str, override: bool = False) -> None:
    _require_operator(actor)
    with transaction.atomic():
        request = _pending(request)
        if not (lapsed := _lapse_if_over(request)):
            request.action = request_action(
                actor,
                request.job,
                "extend",
                source=source,
                params={"minutes": request.minutes} | ({"override": True} if override else {}),
                reason=clean(f"Asked for by {request.requester}: {request.reason}", MAX_REASON),
                attempt=request.attempt,
                key=f"extension request {request.pk}",
                enqueue=False,
            )
            _close(request, RequestState.APPROVED, actor.name)
            _record("approve", request, RequestState.PENDING)
            transaction.on_commit(partial(enqueue_action, request.action.pk))
        show_on_job_page()
    if lapsed:
        raise Refusal(f"{request.note} The request has lapsed.")


@transaction.atomic
def decline(actor: Actor, request: ExtensionRequest, note: str = "") -> None:
    _require_operator(actor)
    request = _pending(request)
    _close(request, RequestState.DECLINED, actor.name, _text(note, "A note"))
    _record("decline", request, RequestState.PENDING, request.note)
    _notify_of_outcome(
        request, "Declined", f"{actor.name} declined the request of {request.requester}. {request.note}".strip()
    )
    show_on_job_page()


@transaction.atomic
def withdraw(actor: Actor, request: ExtensionRequest) -> None:
    if actor.user_id != request.user_id and actor.why_forbidden(request.job):
        raise Forbidden("Only whoever asked, or may act on its job, can withdraw a request.")
    request = _pending(request)
    _close(request, RequestState.WITHDRAWN, actor.name)
    _record("withdraw", request, RequestState.PENDING)
    show_on_job_page()


def _is_over(request: ExtensionRequest) -> bool:
    return request.job.ended or attempt_of(request.job) != request.attempt


def _lapse_if_over(request: ExtensionRequest) -> bool:
    if not _is_over(request):
        return False
    what = "ended" if request.job.ended else "been requeued or replaced"
    _close(request, RequestState.LAPSED, note=f"The job has {what}.")
    _notify_of_outcome(request, "Lapsed", f"{request.note} Nobody had decided on the request.")
    return True


def _notify_of_outcome(request: ExtensionRequest, outcome: str, body: str) -> None:
    subject = f"{outcome}: {exact_minutes(request.minutes)} more for {job_title(request.job)}"
    both = User.objects.filter(Q(pk=request.user_id) | Q(username=request.decided_by))
    notifications.post(Message("decisions", subject, body, link("job", request.job_id)), both)


def follow_up(lease: EvaluationLease, context: EvaluationContext) -> None:
    """Lapses requests whose attempt is over, and reports an approval once it is known whether the time was added."""
    open_ones = Q(state=RequestState.PENDING) | Q(state=RequestState.APPROVED, outcome_told=False)
    for request in ExtensionRequest.objects.filter(open_ones).select_related("job__provider", "action"):
        action = request.action
        if request.state == RequestState.PENDING and _is_over(request):
            with lease.writing():
                still = ExtensionRequest.objects.select_for_update().filter(pk=request.pk, state=RequestState.PENDING)
                if locked := still.first():
                    _lapse_if_over(locked)
        elif action and action.due_at is None:
            added = {ActionState.CONFIRMED: "Approved", ActionState.FAILED: "Approved, but not added"}
            outcome = added.get(ActionState(action.state), "Approved, with an unknown outcome")
            with lease.writing():
                ExtensionRequest.objects.filter(pk=request.pk).update(outcome_told=True)
                _notify_of_outcome(
                    request, outcome, f"{request.decided_by} approved what {request.requester} asked. {action.message}"
                )
