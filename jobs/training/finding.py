"""Finding the job that reports, by what it knows of itself."""

from django.db.models import F, Q

from fleet.actions.targets import Refusal
from fleet.people import Actor
from fleet.providers.reports import HOLDING_STATES
from jobs.models import Job


class NoSuchJob(Refusal):
    status = 404


def reporting_job(actor: Actor, provider: str, name: str) -> Job:
    """`name` is its native id, its label, or an alias such as namespace/pod."""
    jobs = Job.objects.select_related("provider", "front").order_by(F("ended_at").desc(nulls_first=True), "-pk")
    jobs = jobs.filter(provider__name=provider) if provider else jobs
    # Labels are looked for only among live jobs, which keeps this quick.
    holding = jobs.filter(state__in=HOLDING_STATES)
    found = list(holding.filter(Q(native_id=name) | Q(label=name)))
    found = found or [job for job in holding.exclude(aliases=[], runs_as=[]) if name in (*job.aliases, *job.runs_as)]
    found = found or (list(jobs.filter(native_id=name)[:1]) if provider else [])
    shown = {job.front or job for job in found}
    theirs = [job for job in shown if actor.may_see_inside(job.provider, job.owner)]
    theirs = theirs or (list(shown) if actor.sees_everyone else [])
    if not theirs:
        raise NoSuchJob(f"No running job is known as '{name}'. A new job shows after its provider's next poll.")
    if len(theirs) > 1:
        raise Refusal(f"Several jobs are known as '{name}'. Name the provider, or give the job's id.")
    return theirs[0]
