"""How long a job is known to have lasted: as long as its provider listed it, or its hub the server that it ran."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from django.db.models import Exists, OuterRef, QuerySet

from fleet.models import Feed
from fleet.polling.stores import Poll
from fleet.providers.reports import LIVE_STATES, JobListing, JobState
from fleet.rows import chunks
from jobs.models import Attempt, Job, Loss
from jobs.store.merge import extend_lost
from jobs.store.pairing import CLOCK_SLACK
from jobs.store.record import Batch, Record

WINDING_DOWN = timedelta(minutes=2)  # how far apart the ends of a server and its job can be
FOLLOWED_EVERY = timedelta(minutes=10)  # each time rewrites the job's usage, which for 2,000 takes seconds


def last_listed(job: Job, feeds: Iterable[Feed]) -> datetime:
    """When a job that is listed was last known to be so."""
    polls = (feed.succeeded_at for feed in feeds if feed.provider_id == job.provider_id and job.kind in feed.job_kinds)
    return job.last_seen_at or max([job.observed_at, *filter(None, polls)])


def follow_given_up(poll: Poll, listing: JobListing) -> bool:
    """The jobs of an archived scheduler last while their hub shows them, or until the scheduler is back."""
    given_up = Loss.objects.filter(gone_by=None)
    ours = given_up.filter(attempt__job__provider=poll.provider, attempt__job__kind__in=listing.kinds)
    if listing.complete and ours.exists():
        ours.update(gone_by=poll.observed_at)
    if not any(report.runs_as for report in listing.jobs):
        return False
    served = given_up.filter(attempt__job__front__provider=poll.provider, attempt__job__front__state__in=LIVE_STATES)
    behind = served.filter(attempt__ended_at__lte=poll.observed_at - FOLLOWED_EVERY)
    return credit_time_seen_by_hubs(Job.objects.filter(pk__in=behind.values("attempt__job")), poll.observed_at)


def credit_time_seen_by_hubs(jobs: QuerySet[Job], given_up_at: datetime) -> bool:
    """A job that was lost while its provider was away lasted as long as its hub saw the server run."""
    again = Job.objects.filter(front=OuterRef("front"), native_id=OuterRef("native_id"))
    taken_over = Exists(again.exclude(provider=OuterRef("provider")))  # its scheduler is back under another name
    lost = jobs.filter(~taken_over, front__isnull=False, state=JobState.LOST).values_list("pk", flat=True)
    written = False
    for ids in chunks(list(lost)):
        batch = Batch(Job.objects.filter(pk__in=ids))
        bounds = dict(Loss.objects.filter(attempt__job__in=ids).values_list("attempt", "gone_by"))
        runs_of: dict[int | None, list[Attempt]] = {record.job.front_id: [] for record in batch.records}
        for run in (
            Attempt.objects.filter(job__in=list(runs_of), covered=True).select_related("job").order_by("queued_at")
        ):
            runs_of[run.job_id].append(run)
        feeds = list(Feed.objects.filter(provider__in={runs[0].job.provider_id for runs in runs_of.values() if runs}))
        for record in batch.records:
            own = record.runs[-1].attempt
            if own.pk in bounds and (served := _asked_for_by(own.queued_at, runs_of[record.job.front_id])):
                seen_until = served.ended_at or last_listed(served.job, feeds)
                _extend(record, served, min(seen_until, given_up_at), bounds[own.pk])
        written |= batch.save()
    return written


def _asked_for_by(moment: datetime | None, runs: list[Attempt]) -> Attempt | None:
    asked = (run for run in reversed(runs) if moment and run.queued_at and run.queued_at <= moment + CLOCK_SLACK)
    return next(asked, None)


def _extend(record: Record, served: Attempt, until: datetime, gone_by: datetime | None) -> None:
    own = record.runs[-1].attempt
    if gone_by and served.ended_at and served.ended_at > gone_by + WINDING_DOWN:
        return  # a hub keeps only its last end, and this one is a later run's
    until = min(until, gone_by or until)
    if own.ended_at and until > own.ended_at:
        began = served.started_at and max(served.started_at, own.ended_at)
        record.job.gpu_model = own.gpu_model = own.gpu_model or served.gpu_model
        extend_lost(record, own.started_at or (began if began and began <= until else None), until)
