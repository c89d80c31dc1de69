"""The jobs that a listing no longer shows: when they were last seen, and how they ended."""

from collections.abc import Set
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

import msgspec
from django.db.models import QuerySet, Value
from django.db.models.functions import Greatest

from fleet.db import chunks
from fleet.models import Provider
from fleet.polling.engine import Poll
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import ENDED_STATES, LIVE_STATES, JobListing, JobReport
from jobs.models import Job, Loss
from jobs.sync.linking import last_listed, save_and_join
from jobs.sync.merge import UNLISTED, Batch, Record, end_as_lost, merge, unlist

OUTCOME_SECONDS = 5  # of one poll; the rest are asked for in the next
OUTCOME_TIMEOUT = timedelta(hours=1)
VANISHED = "It is no longer listed, and there is no record of how it ended"
DISPUTED = "Some jobs are no longer listed, but the provider's history says that they have not ended."


@dataclass
class Outcomes:
    reports: list[JobReport] = field(default_factory=list)
    answered: set[int] = field(default_factory=set)
    disputed: set[int] = field(default_factory=set)  # not listed, while the provider's history has them as live
    failed: bool = False


def ask_outcomes(poll: Poll, gone: list[int], listing: JobListing) -> Outcomes:
    """Fails the poll if the listing is empty although a job is still there: such a read says nothing of any job."""
    notices, empty = listing.notices, not (listing.jobs or listing.unchanged or listing.unreadable)
    outcomes = Outcomes()
    deadline = poll.adapter.deadline
    stop_at = max(0.0, deadline.left() - OUTCOME_SECONDS)
    for ids in chunks(gone):
        live = Job.objects.filter(pk__in=ids, state__in=LIVE_STATES, observed_at__lte=poll.observed_at)
        for job in live.filter(recorded_outcome__isnull=True):
            if deadline.left() <= stop_at:
                return outcomes
            try:
                reports = poll.adapter.outcome(job.as_report())
            except ProviderError as error:
                if error.cause is Cause.NOT_OFFERED:
                    outcomes.answered.update(set(gone) - outcomes.disputed)
                else:
                    outcomes.failed = True
                    notice = f"Some jobs are no longer listed, and asking how they ended failed. {error}"
                    notices += [] if notice in notices else [notice]
                if error.cause in (Cause.FORBIDDEN, Cause.NOT_FOUND):  # these can be about this job alone
                    continue
                return outcomes
            still_live = [report for report in reports if report.state in LIVE_STATES]
            if still_live and empty and not _is_overdue(job, poll):
                # Everyone sees a poll's error, and a label can name a person or a project.
                raise ProviderError(Cause.BAD_REPLY, "The list of jobs is empty, but at least one has not ended.")
            outcomes.reports += [report for report in reports if report.listed or report.state in ENDED_STATES]
            if still_live and not still_live[-1].listed:
                outcomes.disputed.add(job.pk)
                notices += [] if DISPUTED in notices else [DISPUTED]
            else:
                outcomes.answered.add(job.pk)
    return outcomes


def _is_overdue(job: Job, poll: Poll) -> bool:
    return poll.observed_at - (job.missing_since or poll.observed_at) > OUTCOME_TIMEOUT


def unlist_ended(poll: Poll, gone: list[int]) -> bool:
    """The usual way to go: nothing is left to settle, so the job need not be loaded."""
    unlisted = 0
    for ids in chunks(gone):
        rows = Job.objects.filter(pk__in=ids, listed=True, state__in=ENDED_STATES, observed_at__lte=poll.observed_at)
        unlisted += rows.update(**UNLISTED)
    return bool(unlisted)


def update_last_seen(poll: Poll, listed: QuerySet[Job], unseen: Set[int]) -> bool:
    """A feed can succeed for days while one of its hosts is off. That host's jobs were not seen meanwhile."""
    live, noted = listed.filter(state__in=LIVE_STATES, observed_at__lte=poll.observed_at), 0
    unsure = listed.filter(last_seen_at__isnull=False, missing_since=None).values_list("pk", flat=True)
    for ids in chunks([pk for pk in unsure if pk not in unseen]):
        noted += Job.objects.filter(pk__in=ids).update(last_seen_at=None)
    last_seen_at = Greatest("observed_at", Value(poll.feed.succeeded_at))
    for ids in chunks(list(unseen) if poll.feed.succeeded_at else []):
        noted += live.filter(pk__in=ids, last_seen_at=None).update(last_seen_at=last_seen_at)
    return bool(noted)


def mark_missing(poll: Poll, gone: list[int]) -> bool:
    marked = 0
    for ids in chunks(gone):
        rows = Job.objects.filter(pk__in=ids, listed=True, missing_since=None, observed_at__lte=poll.observed_at)
        marked += rows.update(missing_since=poll.observed_at, fingerprint=0)
    return bool(marked)


def settle_missing(poll: Poll, gone: list[int], outcomes: Outcomes) -> bool:
    written = False
    for ids in chunks(gone):
        batch = Batch(Job.objects.filter(pk__in=ids, missing_since__isnull=False))
        for record in batch.records:
            job = record.job
            given_up = (outcomes.failed or job.pk in outcomes.disputed) and _is_overdue(job, poll)
            if job.ended or job.recorded_outcome or job.pk in outcomes.answered or given_up:
                settle(record, VANISHED, poll.observed_at)
        written |= save_and_join(poll.provider, batch, poll.observed_at)
    return written


def settle(record: Record, reason_if_lost: str, at: datetime) -> None:
    """Ends a job that has left the listing, as its recorded outcome says or else as lost."""
    job, gone_by = record.job, record.job.missing_since or at
    if job.recorded_outcome and not job.ended:
        job.missing_since = at
        merge(record, msgspec.convert(job.recorded_outcome, JobReport), at)
    if not job.ended:
        end_as_lost(record, reason_if_lost, at)
        record.losses.append(Loss(attempt=record.runs[-1].attempt, gone_by=gone_by))
    unlist(record)


def give_up_on_live_jobs(provider: Provider, **signal: Any) -> None:
    """An archived provider is not polled, so its jobs would otherwise seem to run for ever."""
    assert provider.archived_at
    feeds = list(provider.feeds.all())
    for ids in chunks(list(provider.jobs.filter(listed=True).values_list("pk", flat=True))):
        batch = Batch(Job.objects.filter(pk__in=ids))
        for record in batch.records:
            record.seen_until, missing_since = last_listed(record.job, feeds), record.job.missing_since
            settle(record, "Its provider was archived before it ended", provider.archived_at)
            for loss in record.losses:
                loss.gone_by = missing_since
        save_and_join(provider, batch, provider.archived_at)
