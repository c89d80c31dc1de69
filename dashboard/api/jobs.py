"""Jobs in the API: lists, logs, actions and their previews, and the reports of training runs."""

from collections import defaultdict
from datetime import datetime
from typing import Any

from django.db.models import Q
from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status
from pydantic import BaseModel, model_validator

from dashboard.alerts.extensions import suggest
from dashboard.api.actions import ACTION_REPLIES, ActionIn, ParamsIn, Problem, Verbs, act, verbs_of_each
from dashboard.api.auth import ApiRequest, ReportTokenAuth
from dashboard.api.causes import CauseOut, EarlierFailureOut
from dashboard.api.responses import ListQuery, Out, slice_of
from dashboard.api.waiting import BlockerOut, ForecastOut, PriorityOut, SoonerOut, describe_wait
from dashboard.templatetags.waiting import why_it_waits
from fleet import catalog
from fleet.actions.request import Offer, offers
from fleet.actions.targets import Forbidden, Invalid, Refusal, targets_of
from fleet.cache import one_version
from fleet.models import Action, Provider
from fleet.permissions import Actor
from fleet.polling.freshness import current_providers
from fleet.providers.errors import told
from fleet.providers.reports import JobKind, JobState, Stage, TrainingPoint
from jobs import logs
from jobs.actions import (
    Room,
    rerun_limit,
    reservation_ceilings,
    room_to_extend,
    room_to_shorten,
    way_back,
    way_past_limit,
)
from jobs.efficiency.advice import totals
from jobs.failures.evidence import attempts_of, earlier_failures, failure_of, log_locations, why_stuck
from jobs.failures.wording import cause_of
from jobs.filters import STATE_CHOICES, filter_jobs
from jobs.models import OLDEST_FIRST, Attempt, Job, Training
from jobs.permissions import visible_jobs
from jobs.queue.explanation import current_outlook
from jobs.sync.linking import backing_jobs
from jobs.training import MAX_STEP, outlook, report_training, reporting_job
from jobs.usage.costs import gpu_hours, total_cost, use_of

router = Router(tags=["jobs"])

NOT_LISTED = ("panels", "aliases", "runs_as", "recorded_outcome", "observed_at")

MAX_MATCHES = 20
TIMES = "A date or ISO 8601 time, in the server's zone if it has no offset, or a time such as `now-2days`"

training_router = Router(tags=["training"])

MAX_POINTS = 1000


class GpuUseOut(Out):
    mean_util_pct: float | None
    peak_mem_mib: float | None = Field(description="On any one GPU")
    energy_kwh: float | None
    idle_gpu_hours: float | None
    measured_pct: float | None = Field(description="The share of its GPU time that the others cover")


class EventOut(Out):
    message: str
    at: datetime | None
    stage: Stage | None
    warning: bool


class JobOut(Verbs):
    id: int
    provider: str
    native_id: str
    label: str = Field(description="The id as people write it: `7_2` for a task of an array")
    attempt: str
    kind: JobKind
    name: str
    owner: str | None
    project: str | None
    partition: str | None
    state: JobState
    native_state: str
    reason: str | None
    native_reason: str | None
    gpus: int | None = Field(description="For one task")
    gpu_model: str | None = Field(description="As the provider spells it")
    gpu_model_name: str | None = Field(description="The card's name in the catalog")
    gpu_model_label: str | None = Field(description="As pages show it, with its size or slice")
    tasks: int | None
    nodes: list[str]
    submitted_at: datetime | None
    eligible_at: datetime | None = Field(description="Since when only the queue has kept its latest attempt waiting")
    started_at: datetime | None
    ended_at: datetime | None
    deadline: datetime | None
    estimated_start: datetime | None = Field(description="The scheduler's own")
    forecast: ForecastOut | None
    why_it_waits: str | None = Field(description="Its `reason`, unless gpudeck can say more")
    time_limit_minutes: int | None
    run_seconds: float | None = Field(description="Of the latest attempt")
    gpu_hours: float | None = Field(description="Of the latest attempt")
    exit_code: int | None
    cause: CauseOut | None = Field(description="Of a job that failed, or that waits for an image that cannot be pulled")
    sweep_id: int | None
    restarts: int | None
    progress: float | None = Field(None, description="0 to 100, where the provider gives one")
    gpu_use: GpuUseOut | None = Field(description="Over all attempts; null if never measured")
    events: list[EventOut] = Field(description="The provider's own messages about the latest attempt")
    url: str | None
    last_activity: datetime | None
    cost: float | None = Field(
        description="So far, over all attempts: the provider's own figure, or else by our prices"
    )
    currency: str | None
    parent: str | None = Field(description="The `native_id` of the deployment that it belongs to")
    front_id: int | None = Field(description="The `id` of another provider's job that is the same workload")
    details: dict[str, str]
    stale: bool


class JobDetail(JobOut):
    blocker: BlockerOut | None
    priority_parts: list[PriorityOut]
    suggestions: list[SoonerOut] = Field(description="Only for those who may act on it")
    earlier_failures: list[EarlierFailureOut] = Field(description="The last ten that a requeue or a retry followed")
    log_locations: list[str] = Field(description="Paths on the cluster, or commands, for those who may read the log")


class LogOut(Schema):
    text: str
    cut: bool = Field(description="Earlier output is left out")
    part: str
    parts: list[str] = Field(description="Where the job has several logs")


class JobList(Out):
    items: list[JobOut]
    next: str | None


class JobQuery(ListQuery):
    q: str = Field("", max_length=200, description="Parts of a name, id, owner, project or node, or a host list")
    state: str = Field("all", pattern=f"^({'|'.join(STATE_CHOICES)}|)$")
    owner: str = ""
    person: str = Field("", description="The `key` of a person, for their jobs under all their names")
    project: str = Field("", description="With the names that are joined to it, and the projects below it")
    partition: str = ""
    kind: str = ""
    node: str = ""
    model: str = Field("", max_length=255, description="A GPU model, in any spelling")
    since: str = Field("", max_length=64, description=f"Jobs that were waiting or running then or later. {TIMES}")
    until: str = Field("", max_length=64, description="The same, before that time. A date includes that day")
    sweep: str = Field("", description="The `id` of a sweep, for its tasks")
    cause: str = Field("", max_length=32, description="The `kind` of a cause, for the jobs that last failed of it")
    mine: bool = False
    gpu: bool = False


class ExtendIn(ActionIn):
    minutes: int = Field(strict=True, description="Time to add")
    override: bool = Field(False, description="Operators only: pass the provider's wall limits and reservations")


class ShortenIn(ActionIn):
    minutes: int = Field(strict=True, description="Time to take off")
    from_limit: int | None = Field(
        None,
        strict=True,
        ge=1,
        lt=2**31,
        description="The time limit as you saw it. If that has changed, nothing is done",
    )


def job_or_404(request: ApiRequest, job_id: int) -> Job:
    return get_object_or_404(visible_jobs(request.auth), pk=job_id)


def is_stale(job: Job, current: set[int]) -> bool:
    return not job.ended and (job.provider_id not in current or bool(job.missing_since or job.last_seen_at))


def _describe(request: ApiRequest, jobs: list[Job]) -> list[dict[str, Any]]:
    current, known = current_providers(), catalog.current()
    attempts = defaultdict(list)  # prefetching them would build a queryset for each job
    backing = backing_jobs(jobs)
    theirs = Attempt.objects.filter(job__in={*backing, *(job.pk for job in backing.values())})
    for attempt in theirs.select_related("gpu_use", "failure").order_by(*OLDEST_FIRST):
        attempts[attempt.job_id].append(attempt)
    uses = use_of(attempt for some in attempts.values() for attempt in some)
    costs = {job.pk: [(None, None), *total_cost(attempts[backing[job.pk].pk], uses).items()][-1] for job in jobs}
    with one_version():
        outlooks = {job.pk: current_outlook(job) for job in jobs}
        failures = {job.pk: failure_of(job, attempts[job.pk], attempts[backing[job.pk].pk]) for job in jobs}
        causes = {pk: cause_of(failure) for pk, failure in failures.items() if failure}
    optional = ("owner", "project", "partition", "reason", "native_reason", "gpu_model", "url", "parent")
    return [
        {
            **vars(job),
            **{name: getattr(job, name) or None for name in optional},
            **verbs,
            "provider": job.provider.name,
            "attempt": targets_of(job).subject(job).attempt,
            "gpu_model_name": known.model(job.gpu_model).name or None,
            "gpu_model_label": known.label(job.gpu_model) or None,
            "time_limit_minutes": job.time_limit,
            "run_seconds": job.run_seconds,
            "gpu_use": totals(attempts[job.pk], uses),
            "gpu_hours": gpu_hours(job, attempts[job.pk], uses),
            "eligible_at": attempts[job.pk][-1].eligible_at if attempts[job.pk] else None,
            "forecast": waits.forecast if (waits := outlooks[job.pk]) else None,
            "why_it_waits": (waits and why_it_waits(job, waits)) or None,
            "cause": causes.get(job.pk) or why_stuck(job, backing[job.pk]),
            "events": job.messages,
            **dict(zip(("currency", "cost"), costs[job.pk], strict=True)),
            "stale": is_stale(job, current),
        }
        for job, verbs in zip(jobs, verbs_of_each(request.auth, jobs), strict=True)
    ]


@router.get("/jobs", response=JobList)
def list_jobs(request: ApiRequest, query: Query[JobQuery]) -> dict[str, Any]:
    jobs = filter_jobs(request.auth, **query.model_dump(exclude={"limit", "cursor"}))
    items, cursor = slice_of(jobs.defer(*NOT_LISTED).prefetch_related("provider"), query, newest_first=True)
    return {"items": _describe(request, items), "next": cursor}


@router.get("/jobs/{int:job_id}", response={200: JobDetail, 404: Problem})
def get_job(request: ApiRequest, job_id: int) -> dict[str, Any]:
    job = job_or_404(request, job_id)
    locations = log_locations(request.auth, job, backing_jobs([job])[job.pk])
    of_failures = {"log_locations": locations, "earlier_failures": earlier_failures(attempts_of(job))}
    return _describe(request, [job])[0] | describe_wait(request.auth, job) | of_failures


@router.get("/jobs/{int:job_id}/log", response={200: LogOut, 403: Problem, 404: Problem, 409: Problem})
def get_log(request: ApiRequest, job_id: int, part: str = "") -> dict[str, Any]:
    """The last 256 KiB, for the job's owner and operators."""
    job = job_or_404(request, job_id)
    if not logs.may_read_log(request.auth, job):
        raise Forbidden(logs.why_not_theirs(request.auth, job))
    work = backing_jobs([job])[job.pk]
    if why_not := logs.why_no_log(request.auth, job, work):
        raise Refusal(why_not)
    log = logs.read_log(work, part)
    if log.error:
        raise Refusal(told(log.error, admin=request.auth.is_admin))
    return {**vars(log), "text": "".join(f"{line}\n" for line in log.lines)}


@router.post("/jobs/{int:job_id}/stop", response=ACTION_REPLIES)
def stop_job(request: ApiRequest, job_id: int, body: ActionIn | None = None) -> Status[Action]:
    """Of an array, only this row's tasks."""
    return act(request, job_or_404(request, job_id), "stop", body)


@router.post("/jobs/{int:job_id}/stop_array", response=ACTION_REPLIES)
def stop_array(request: ApiRequest, job_id: int, body: ActionIn | None = None) -> Status[Action]:
    return act(request, job_or_404(request, job_id), "stop_array", body)


@router.post("/jobs/{int:job_id}/extend", response=ACTION_REPLIES)
def extend_job(request: ApiRequest, job_id: int, body: ExtendIn) -> Status[Action]:
    override = {"override": True} if body.override else {}
    return act(request, job_or_404(request, job_id), "extend", body, minutes=body.minutes, **override)


@router.post("/jobs/{int:job_id}/shorten", response=ACTION_REPLIES)
def shorten_job(request: ApiRequest, job_id: int, body: ShortenIn) -> Status[Action]:
    """The limit must stay above the time that the job has run."""
    params = body.model_dump(include={"minutes", "from_limit"}, exclude_none=True)
    return act(request, job_or_404(request, job_id), "shorten", body, **params)


@router.post("/jobs/{int:job_id}/hold", response=ACTION_REPLIES)
def hold_job(request: ApiRequest, job_id: int, body: ActionIn | None = None) -> Status[Action]:
    """Keeps a waiting job from starting."""
    return act(request, job_or_404(request, job_id), "hold", body)


@router.post("/jobs/{int:job_id}/unhold", response=ACTION_REPLIES)
def unhold_job(request: ApiRequest, job_id: int, body: ActionIn | None = None) -> Status[Action]:
    """Only an operator can lift an operator's hold."""
    return act(request, job_or_404(request, job_id), "unhold", body)


@router.post("/jobs/{int:job_id}/rerun", response=ACTION_REPLIES)
def rerun_job(request: ApiRequest, job_id: int, body: ParamsIn | None = None) -> Status[Action]:
    """On a running job, this kills the run."""
    return act(request, job_or_404(request, job_id), "rerun", body)


@router.post("/jobs/{int:job_id}/set_limit", response=ACTION_REPLIES)
def set_time_limit(request: ApiRequest, job_id: int, body: ParamsIn) -> Status[Action]:
    return act(request, job_or_404(request, job_id), "set_limit", body)


@router.post("/jobs/{int:job_id}/delete", response=ACTION_REPLIES)
def delete_job(request: ApiRequest, job_id: int, body: ParamsIn) -> Status[Action]:
    """Removes it from its platform for good."""
    return act(request, job_or_404(request, job_id), "delete", body)


# Previews: which job a name means, and what an action would do to it. A client shows this before it acts.


class PreviewQuery(Schema):
    verb: str = Field(max_length=32)
    job: str = Field("", max_length=255, description="Exactly its `label` or `native_id`")
    id: int | None = Field(None, ge=1, lt=2**63, description="gpudeck's own id, instead")
    provider: str = Field("", max_length=64)


class PreviewOut(Schema):
    id: int
    provider: str
    label: str
    native_id: str
    name: str
    owner: str
    state: JobState
    gpus: int | None
    tasks: int | None
    nodes: list[str]
    deadline: datetime | None
    time_limit: int | None = Field(description="In minutes")
    stale: bool
    attempt: str = Field(description="Send it with the action")
    verb_label: str
    blocked: str | None = Field(description="Why this caller cannot do it now")
    consequence: str
    spends: bool
    most_minutes: int | None = Field(
        description="Of `extend` and `shorten`: the most that this caller can add or take off, where there is a limit"
    )
    limit: str = Field(description="Why no more, and how to get it")
    params: list[dict[str, Any]]


class PreviewList(Schema):
    items: list[PreviewOut]
    next: None = None


@router.get("/jobs/preview", response=PreviewList, operation_id="dashboard_api_preview_preview_action")
def preview_action(request: ApiRequest, query: Query[PreviewQuery]) -> dict[str, Any]:
    """The jobs that go by a name, 20 at most. Where a provider has reused the name, only its newest."""
    if bool(query.job) == (query.id is not None):
        raise Invalid("Give either `job` or `id`.")
    names = list(Provider.objects.values_list("name", flat=True))
    if query.provider and query.provider not in names:
        raise Invalid(f"There is no such provider. There are: {', '.join(names) or 'none'}.")
    which = Q(label=query.job) | Q(native_id=query.job) if query.job else Q(pk=query.id)
    matches = []
    for name in [query.provider] if query.provider else names:
        named = filter_jobs(request.auth, provider=name).filter(which).prefetch_related("provider")
        matches += _newest(list(named.order_by("-pk")[: 10 * MAX_MATCHES]))
    current = current_providers()
    return {"items": [_describe_effect(request, job, query.verb, current) for job in matches[:MAX_MATCHES]]}


def _newest(jobs: list[Job]) -> list[Job]:
    """Of each label: its live jobs, or else the one that was submitted last."""
    found = []
    for label in dict.fromkeys(job.label for job in jobs):
        same = [job for job in jobs if job.label == label]
        latest = max(same, key=lambda job: (job.submitted_at or job.observed_at, job.pk))
        found += [job for job in same if not job.ended] or [latest]
    return found


def _consequence(actor: Actor, job: Job, offer: Offer) -> str:
    notes = [offer.consequence]
    if offer.verb.name == "rerun" and not offer.blocked:
        notes.append(rerun_limit(job))
    if offer.verb.name == "shorten" and not offer.blocked:
        notes.append(way_back(actor, job))
    if offer.verb.name == "extend" and not offer.blocked:
        nearest = sorted(reservation_ceilings(actor, job), key=lambda ceiling: ceiling.minutes)[:1]
        notes += [ceiling.refusal(job.time_limit or 0) for ceiling in nearest]
    return " ".join(filter(None, notes))


def _room(actor: Actor, job: Job, verb: str) -> Room:
    if verb == "shorten":
        return room_to_shorten(job.as_report())
    room = room_to_extend(actor, job) if verb == "extend" else Room()
    return Room(room.minutes, room.why and f"{room.why} {way_past_limit(actor)}")


def _describe_effect(request: ApiRequest, job: Job, verb: str, current: set[int]) -> dict[str, Any]:
    offer = next((offer for offer in offers(request.auth, job) if offer.verb.name == verb), None)
    room = _room(request.auth, job, verb) if offer and not offer.blocked else Room()
    return {
        **vars(job),
        "most_minutes": room.minutes,
        "limit": room.why,
        "provider": job.provider.name,
        "stale": is_stale(job, current),
        "attempt": targets_of(job).subject(job).attempt,
        "verb_label": offer.label if offer else verb,
        "blocked": offer.blocked or None if offer else "Its provider has no such action for it.",
        "consequence": _consequence(request.auth, job, offer) if offer else "",
        "spends": bool(offer and offer.spends),
        "params": [vars(param) for param in offer.params] if offer else [],
    }


# Training reports


class PointIn(Schema):
    model_config = {"extra": "forbid"}

    step: int = Field(ge=0, le=MAX_STEP)
    total_steps: int | None = Field(None, ge=1, le=MAX_STEP)
    epoch: float | None = None
    loss: float | None = Field(None, description='NaN may be given bare, or as "NaN"')
    eval_loss: float | None = None
    learning_rate: float | None = None
    accuracy: float | None = None
    reward: float | None = None
    grad_norm: float | None = None
    elapsed_seconds: float | None = None
    remaining_seconds: float | None = None


class ReportIn(BaseModel):
    """A lone point may be sent in its place."""

    model_config = {"extra": "forbid"}

    points: list[PointIn] = Field(min_length=1, max_length=MAX_POINTS)

    @model_validator(mode="before")
    @classmethod
    def lone_point(cls, given: Any) -> Any:
        return {"points": [given]} if isinstance(given, dict) and "step" in given else given


class Receipt(Schema):
    job_id: int
    step: int | None


class SuggestionOut(Schema):
    minutes: int = Field(description="The shortfall, and 15 minutes for a last checkpoint")
    step: str = Field(
        description="For this caller: `extend`, `override` (extend past a limit), `ask` (request an extension), "
        "`wait` (a request is pending), or empty if there is no way"
    )
    why: str


class TrainingOut(Schema):
    step: int | None
    total_steps: int | None
    percent: float | None
    last_loss: float | None
    loss_points: int = Field(description="As stored: a curve is thinned to about 2,000 points")
    has_nan: bool
    stalled_since: datetime | None
    finishes_at: datetime | None = Field(description="An estimate")
    shortfall_minutes: int | None = Field(description="By how much that passes the job's deadline")
    suggestion: SuggestionOut | None = Field(description="Where there is a shortfall")
    curves: dict[str, list[tuple[int, float | None]]] = Field(description="Step and value; null stands for NaN")


class JobName(Schema):
    native_id: str = Field(min_length=1, max_length=255, description="Or its label, or NAMESPACE/POD")
    provider: str = Field("", max_length=64, description="Needed where the id alone fits several jobs")


REPORT_REPLIES = {200: Receipt, 403: Problem, 404: Problem, 409: Problem, 422: Problem, 429: Problem}


def _store_report(request: ApiRequest, job: Job, body: ReportIn) -> dict[str, Any]:
    if not request.auth.may_report_for(job):
        raise Forbidden("Only the job's owner or an operator can report for it.")
    training = report_training(job, [TrainingPoint(**point.model_dump()) for point in body.points])
    return {"job_id": job.pk, "step": training.step}


@training_router.post(
    "/jobs/{int:job_id}/metrics",
    response=REPORT_REPLIES,
    auth=ReportTokenAuth(),
    operation_id="dashboard_api_training_report",
)
def report(request: ApiRequest, job_id: int, body: ReportIn) -> dict[str, Any]:
    """Repeats are harmless. At most 1,000 points a request, and 60 requests a minute for one job."""
    return _store_report(request, job_or_404(request, job_id), body)


@training_router.post(
    "/jobs/metrics",
    response=REPORT_REPLIES,
    auth=ReportTokenAuth(),
    operation_id="dashboard_api_training_report_by_name",
)
def report_by_name(request: ApiRequest, name: Query[JobName], body: ReportIn) -> dict[str, Any]:
    """For a job that knows only its provider's id for it."""
    return _store_report(request, reporting_job(request.auth, name.provider, name.native_id), body)


@training_router.get(
    "/jobs/{int:job_id}/metrics",
    response={200: TrainingOut, 404: Problem},
    operation_id="dashboard_api_training_get_training",
)
def get_training(request: ApiRequest, job_id: int) -> dict[str, Any]:
    job = job_or_404(request, job_id)
    training = get_object_or_404(Training, attempt=job.attempts.order_by(*OLDEST_FIRST).last())
    view = outlook(job, training, current=job.provider_id in current_providers())
    suggestion = suggest(request.auth, job, view.needed_minutes) if view.needed_minutes else None
    return {**vars(view), "suggestion": suggestion, "has_nan": view.has_nan, "curves": training.curves}
