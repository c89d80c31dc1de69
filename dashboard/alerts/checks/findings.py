"""What a check finds, and what the checks of jobs share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from dashboard.alerts.context import EvaluationContext
from dashboard.alerts.models import Alert, RuleSettings, Severity
from dashboard.alerts.notifications import job_noun, job_title
from dashboard.links import link
from jobs.models import Job


@dataclass(frozen=True)
class Detail:
    """An alert's explanation. A time in it stays a value, so that each reader can get it in their own zone."""

    text: str = ""
    time: datetime | None = None  # it follows `text`, after a space
    rest: str = ""


@dataclass(frozen=True, kw_only=True)
class Finding:
    key: str
    severity: Severity
    title: str
    anonymous_title: str
    detail: Detail = Detail()
    anonymous_detail: str = ""  # holds no provider's text, since that can name people
    path: str = ""
    path_label: str = ""  # in a message
    provider_id: int | None = None
    job_id: int | None = None
    sweep_id: int | None = None
    node_id: int | None = None
    gpus: int | None = None  # at stake
    people: Sequence[int] = ()
    leads: Sequence[int] = ()  # told too, but they see the alert only while they lead
    topics: Sequence[str] = ()  # whose subscribers hear of it too, besides those of its kind


@dataclass(frozen=True)
class Unknown:
    """Nothing current is known of this condition, so its alert stays as it is."""

    key: str


Findings = Iterator[Finding | Unknown]
Unresolved = Mapping[str, Alert]  # the kind's unresolved alerts, by key
Check = Callable[[EvaluationContext, RuleSettings, Unresolved], Findings]


def about_job(context: EvaluationContext, job: Job, key: str, severity: Severity, what: str, detail: Detail) -> Finding:
    """`what` follows the job's name, and holds no provider text."""
    provider = context.provider(job.provider_id)
    owner = context.audience.owner(provider, job.owner)
    return Finding(
        key=key,
        severity=severity,
        title=f"{job_title(job)} {what}",
        anonymous_title=f"A {job_noun(job)} on {provider.name} {what}",
        detail=replace(detail, rest=f"{detail.rest} Owner: {job.owner or 'not known'}, on {provider.name}."),
        path=link("job", job.pk),
        provider_id=job.provider_id,
        job_id=job.pk,
        people=[owner.pk] if owner else [],
    )


def gpus_asked(job: Job) -> int | None:
    """One row can stand for all the waiting tasks of an array."""
    return None if job.gpus is None or job.tasks is None else job.gpus * job.tasks


def primary_job(context: EvaluationContext, job: Job) -> Job:
    """The live server that runs as this job, or else the job itself."""
    front = job.front
    return front if front and not front.ended and front.provider_id in context.sources else job


def has_current_report(context: EvaluationContext, job: Job) -> bool:
    jobs = job, primary_job(context, job)
    return all(item.provider_id in context.current and not (item.missing_since or item.last_seen_at) for item in jobs)
