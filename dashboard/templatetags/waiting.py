"""How a forecast and a blocker read, on every page."""

from datetime import datetime, timedelta

from django import template
from django.conf import settings
from django.contrib.humanize.templatetags.humanize import ordinal
from django.utils import timezone
from django.utils.html import format_html

from dashboard.templatetags.display import when
from fleet.providers.reports import WaitCause
from jobs.models import Job
from jobs.queue.blockers import Blocker, BlockerKind
from jobs.queue.outlook import Forecast, JobOutlook

register = template.Library()

_BRIEFLY = {
    BlockerKind.HELD: "Held",
    BlockerKind.DEPENDENCY: "Waits for another job",
    BlockerKind.BEGIN_TIME: "Set to start later",
    BlockerKind.ARRAY_LIMIT: "Its array runs as many tasks as it allows",
    BlockerKind.QUOTA: "Waits for a quota",
    BlockerKind.RESERVATION: "A reservation is in its way",
    BlockerKind.NODES: "Nodes that it needs are out of service",
    BlockerKind.PRIORITY: "Other jobs are ahead",
    BlockerKind.RESOURCES: "Waits for resources to come free",
    BlockerKind.REQUEST: "It asks for what it cannot have",
    BlockerKind.OTHER: "Waits for something other than GPUs",
    BlockerKind.UNKNOWN: "Waits for the scheduler",
}


def _by(moment: datetime) -> str:
    return (
        "any minute" if moment < timezone.now() + timedelta(minutes=1) else format_html("by {}", when(moment, "near"))
    )


@register.filter
def forecast_text(forecast: Forecast | None) -> str:
    """As in "Probably by 14:20; nine times in ten by 17:00". Empty if there is none."""
    if forecast is None:
        return ""
    if forecast.start_p90 is None:
        return format_html("The scheduler's estimate: {}", when(forecast.start_p50, "near"))
    likely, latest = _by(forecast.start_p50), _by(forecast.start_p90)
    if likely == latest:
        return format_html("Nine times in ten {}", latest)
    return format_html("Probably {}; nine times in ten {}", likely, latest)


@register.filter
def place_text(place: int | None) -> str:
    return "" if place is None else "next in line" if place == 1 else f"{ordinal(place)} in line"


@register.filter
def blocker_text(blocker: Blocker, names: bool = False) -> str:
    """A few words. A reservation's name can be a person's, so only maintenance is named unless `names` allows it."""
    if blocker.never:
        return "It can never start as it is"
    if blocker.own:
        return f"Waits for its reservation {blocker.name if names else ''}".rstrip()
    if blocker.kind is BlockerKind.RESERVATION and blocker.name and (names or blocker.maintenance):
        return f"{'Maintenance' if blocker.maintenance else 'Reservation'} {blocker.name} is in its way"
    if blocker.kind is BlockerKind.HELD and blocker.name:
        return "Held by its owner" if blocker.name == "owner" else "Held by an operator"
    if blocker.kind is BlockerKind.PRIORITY and (ahead := (blocker.place or 1) - 1):
        return "1 job is ahead" if ahead == 1 else f"{ahead:,} jobs are ahead"
    return _BRIEFLY[blocker.kind]


@register.filter
def why_never(job: Job, blocker: Blocker) -> str:
    if blocker.kind is BlockerKind.RESERVATION:
        return "Reservations leave no gap that is long enough"
    if blocker.kind is BlockerKind.DEPENDENCY and blocker.name:
        return f"Job {blocker.name} did not end as it requires"
    if blocker.kind is BlockerKind.QUOTA and job.wait and job.wait.cause is WaitCause.QUOTA:
        return "It asks for more than the whole quota"
    return job.reason


@register.filter
def why_it_waits(job: Job, outlook: JobOutlook | None) -> str:
    """The provider's reason, unless ours says more. It is the same for every reader."""
    if outlook is None:
        return job.reason
    blocker = outlook.blocker
    if blocker.too_large:
        return "It can never start: it asks for more GPUs than its nodes have"
    if blocker.never:
        return f"It can never start as it is. {why_never(job, blocker)}".rstrip()
    if blocker.kind is BlockerKind.DEPENDENCY and blocker.name:
        return f"Waiting for job {blocker.name}"
    named = blocker.kind is BlockerKind.RESERVATION and blocker.name
    counted = blocker.kind is BlockerKind.PRIORITY and (blocker.place or 1) > 1
    if named or counted or (blocker.kind is BlockerKind.NODES and job.wait and job.wait.cause is not WaitCause.NODES):
        return blocker_text(blocker, names=not settings.PRIVATE_JOBS)
    return job.reason
