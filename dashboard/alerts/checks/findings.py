from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from dashboard.alerts.models import Alert, Severity
from dashboard.alerts.rules import Setting
from dashboard.alerts.scene import Scene
from dashboard.links import link
from fleet.providers.reports import JobKind
from fleet.providers.utils.text import clean
from jobs.models import Job


@dataclass(frozen=True, kw_only=True)
class Finding:
    key: str
    severity: Severity
    title: str
    anonymous_title: str
    detail: str = ""
    anonymous_detail: str = ""  # holds no provider's text, since that can name people
    path: str = ""
    provider_id: int | None = None
    job_id: int | None = None
    people: Sequence[int] = ()


@dataclass(frozen=True)
class Unknown:
    """Nothing current is known of this condition, so its alert stays as it is."""

    key: str


Findings = Iterator[Finding | Unknown]
Standing = Mapping[str, Alert]  # the kind's unresolved alerts, by key
Check = Callable[[Scene, Setting, Standing], Findings]


def noun(job: Job) -> str:
    return "server" if job.kind == JobKind.SERVER else "job"


def named(job: Job) -> str:
    return f"{noun(job).capitalize()} {clean(str(job), 100)}"


def count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def about_job(scene: Scene, job: Job, key: str, severity: Severity, what: str, detail: str, path: str = "") -> Finding:
    """`what` follows the job's name, and holds no provider text."""
    provider = scene.provider(job.provider_id)
    owner = scene.audience.owner(provider, job.owner)
    return Finding(
        key=key,
        severity=severity,
        title=f"{named(job)} {what}",
        anonymous_title=f"A {noun(job)} on {provider.name} {what}",
        detail=f"{detail} Owner: {job.owner or 'not known'}, on {provider.name}.".strip(),
        path=path or link("job", job.pk),
        provider_id=job.provider_id,
        job_id=job.pk,
        people=[owner.pk] if owner else [],
    )
