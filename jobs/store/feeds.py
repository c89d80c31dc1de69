"""Storing job listings and history, and settling the jobs that a listing no longer has."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

import msgspec
from django.dispatch import Signal

from fleet.models import ChangeCounter, Provider
from fleet.polling.stores import Poll, Writer
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import ENDED_STATES, LIVE_STATES, JobHistory, JobListing, JobReport, JobUpdates
from fleet.providers.text import clean
from fleet.rows import chunks, fingerprint
from jobs.models import Allocation, Job
from jobs.store.matching import find_record
from jobs.store.merge import UNLISTED, end_as_lost, merge, unlist
from jobs.store.pairing import join_ended
from jobs.store.record import Batch, Record
from jobs.store.watching import watch_starts
from jobs.store.workloads import credit_time_seen_by_hubs, join_workloads, last_listed

# Sent inside the transaction, with the `job` and all the `points` that its provider has.
training_reported = Signal()

OUTCOME_SECONDS = 5  # of one poll; the rest are asked for in the next
OUTCOME_PATIENCE = timedelta(hours=1)
VANISHED = "It is no longer listed, and there is no record of how it ended"


@dataclass
class _Outcomes:
    reports: list[JobReport] = field(default_factory=list)
    answered: set[int] = field(default_factory=set)
    failed: bool = False


def store_jobs(
    provider: Provider, reports: Sequence[JobReport], observed_at: datetime, listed_at: datetime | None = None
) -> bool:
    """`listed_at`: when the listing before this one was read."""
    by_id = defaultdict(list)
    for report in reports:
        by_id[clean(report.native_id)].append(report)
    written = False
    for native_ids in chunks(list(by_id)):
        trained = []
        batch = Batch(provider.jobs.filter(native_id__in=native_ids))
        candidates = defaultdict(list)
        for known in batch.records:
            candidates[known.job.native_id].append(known)
            if listed_at and known.job.listed:
                known.seen_until = known.seen_until or max(listed_at, known.job.observed_at)
        for native_id in native_ids:
            for report in sorted(by_id[native_id], key=lambda item: item.submitted_at or observed_at):
                record = find_record(candidates[native_id], report)
                if report.listed and not _displace(candidates[native_id], record, observed_at):
                    continue
                if record is None:
                    record = Record(Job(provider=provider, native_id=native_id, observed_at=observed_at))
                    batch.records.append(record)
                    candidates[native_id].append(record)
                merge(record, report, observed_at)
                trained += [(record.job, report.training)] if report.training else []
        if batch.save():
            written = True
            join_ended(provider, batch.changed_runs)
        for job, points in trained:
            training_reported.send(Job, job=job, points=points)
    if written:
        join_workloads(provider.site)
        watch_starts(provider)
    return written


def _displace(candidates: list[Record], holder: Record | None, observed_at: datetime) -> bool:
    """An id has one listed holder. False if the report is older than what we know of another one."""
    others = [record for record in candidates if record is not holder and record.job.listed]
    if any(record.job.observed_at > observed_at for record in others):
        return False
    for record in others:
        _settle(record, "Its id now belongs to another job, and how it ended is not known", observed_at)
    return True


def prepare_history(poll: Poll, history: JobHistory) -> Writer:
    def write() -> None:
        if store_jobs(poll.provider, history.jobs, poll.observed_at):
            ChangeCounter.bump("jobs")

    return write


def prepare_updates(poll: Poll, updates: JobUpdates) -> Writer:
    listed = poll.provider.jobs.filter(listed=True)
    fingerprints: dict[str, int] = {}
    for ids in chunks([clean(report.native_id) for report in updates.jobs]):
        fingerprints.update(listed.filter(native_id__in=ids).values_list("native_id", "fingerprint"))
    changed = [report for report in updates.jobs if fingerprints.get(report.native_id) != fingerprint(report)]

    def write() -> None:
        written = store_jobs(poll.provider, changed, poll.observed_at)
        watch_starts(poll.provider)
        if written:
            ChangeCounter.bump("jobs")

    return write


def prepare_listing(poll: Poll, listing: JobListing) -> Writer:
    provider = poll.provider
    known = list(
        provider.jobs.filter(listed=True, kind__in=listing.kinds).values_list("pk", "native_id", "fingerprint")
    )
    fingerprints = {native_id: value for _, native_id, value in known}
    changed = [report for report in listing.jobs if fingerprints.get(report.native_id) != fingerprint(report)]
    present = {clean(report.native_id) for report in listing.jobs} | listing.unchanged | listing.unreadable
    gone = [pk for pk, native_id, _ in known if native_id not in present] if listing.complete else []
    if gone and listing.unreached:
        there = Allocation.objects.filter(node__in=listing.unreached, ended_at=None, attempt__job__provider=provider)
        gone = sorted(set(gone) - set(there.values_list("attempt__job_id", flat=True)))
    outcomes = _ask_outcomes(poll, gone, listing.notices)

    def write() -> None:
        written = store_jobs(provider, changed, poll.observed_at, poll.feed.succeeded_at)
        written |= _unlist_ended(poll, gone)
        written |= _mark_missing(poll, gone)
        written |= store_jobs(provider, outcomes.reports, poll.observed_at)
        written |= _settle_missing(poll, gone, outcomes)
        if written:
            ChangeCounter.bump("jobs")

    return write


def _ask_outcomes(poll: Poll, gone: list[int], notices: list[str]) -> _Outcomes:
    outcomes = _Outcomes()
    deadline = poll.adapter.deadline
    stop_at = max(0.0, deadline.left() - OUTCOME_SECONDS)
    for ids in chunks(gone):
        for job in Job.objects.filter(pk__in=ids, state__in=LIVE_STATES, recorded_outcome__isnull=True):
            if deadline.left() <= stop_at:
                return outcomes
            try:
                outcomes.reports += poll.adapter.outcome(job.as_report())
            except ProviderError as error:
                if error.cause is Cause.NOT_OFFERED:
                    outcomes.answered.update(gone)
                else:
                    outcomes.failed = True
                    notice = f"Some jobs are no longer listed, and asking how they ended failed. {error}"
                    notices += [] if notice in notices else [notice]
                if error.cause in (Cause.FORBIDDEN, Cause.NOT_FOUND):  # these can be about this job alone
                    continue
                return outcomes
            outcomes.answered.add(job.pk)
    return outcomes


def _unlist_ended(poll: Poll, gone: list[int]) -> bool:
    """The usual way to go: nothing is left to settle, so the job need not be loaded."""
    unlisted = 0
    for ids in chunks(gone):
        rows = Job.objects.filter(pk__in=ids, listed=True, state__in=ENDED_STATES, observed_at__lte=poll.observed_at)
        unlisted += rows.update(**UNLISTED)
    return bool(unlisted)


def _mark_missing(poll: Poll, gone: list[int]) -> bool:
    marked = 0
    for ids in chunks(gone):
        rows = Job.objects.filter(pk__in=ids, listed=True, missing_since=None, observed_at__lte=poll.observed_at)
        marked += rows.update(missing_since=poll.observed_at, last_seen_at=poll.feed.succeeded_at, fingerprint=0)
        credit_time_seen_by_hubs(ids, poll.observed_at)
    return bool(marked)


def _settle_missing(poll: Poll, gone: list[int], outcomes: _Outcomes) -> bool:
    written = False
    for ids in chunks(gone):
        batch = Batch(Job.objects.filter(pk__in=ids, missing_since__isnull=False))
        for record in batch.records:
            job = record.job
            given_up = outcomes.failed and poll.observed_at - (job.missing_since or poll.observed_at) > OUTCOME_PATIENCE
            if job.ended or job.recorded_outcome or job.pk in outcomes.answered or given_up:
                _settle(record, VANISHED, poll.observed_at)
        if batch.save():
            written = True
            join_ended(poll.provider, batch.changed_runs)
    return written


def _settle(record: Record, reason_if_lost: str, at: datetime) -> None:
    job = record.job
    if job.recorded_outcome and not job.ended:
        job.missing_since = at
        merge(record, msgspec.convert(job.recorded_outcome, JobReport), at)
    if not job.ended:
        end_as_lost(record, reason_if_lost, at)
    unlist(record)


def give_up_on_live_jobs(provider: Provider, **signal: Any) -> None:
    """An archived provider is not polled, so its jobs would otherwise seem to run for ever."""
    assert provider.archived_at
    feeds = list(provider.feeds.all())
    for ids in chunks(list(provider.jobs.filter(listed=True).values_list("pk", flat=True))):
        batch = Batch(Job.objects.filter(pk__in=ids))
        for record in batch.records:
            record.seen_until = last_listed(record.job, feeds)
            _settle(record, "Its provider was archived before it ended", provider.archived_at)
        batch.save()
