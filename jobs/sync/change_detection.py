"""Detecting that a provider's record is already stored, without making its report, and reading stored jobs back.

A process remembers only which fingerprint each record's report had, which stays true whatever happens afterwards.
Whether a job's row has that fingerprint is read from the database in every poll. So another worker, an action or a
failed store cannot mislead it, and forgetting everything costs only time.
"""

import contextlib
from collections.abc import Callable, Collection
from functools import lru_cache

import msgspec
from django.db.models import QuerySet

from fleet.db import chunks, fingerprint, release_connection
from fleet.models import Provider
from fleet.providers.base import ChangeDetector, StoredJobs
from fleet.providers.reports import LIVE_STATES, JobReport
from fleet.providers.utils.progress import MAX_WATCHED
from jobs.models import STARTING, Job

_encode = msgspec.json.Encoder().encode


class _Seen:
    def __init__(self) -> None:
        self.latest: dict[int, int] = {}  # from the hash of a record to the fingerprint of its report


@lru_cache(maxsize=256)
def _seen_of(provider_id: int) -> _Seen:
    return _Seen()


class FingerprintDetector(ChangeDetector):
    def __init__(self, provider_id: int) -> None:
        super().__init__()
        listed = Job.objects.filter(provider_id=provider_id, listed=True)
        self._stored = dict(listed.values_list("native_id", "fingerprint"))
        release_connection()
        seen = _seen_of(provider_id)
        self._now: dict[int, int] = {}
        self._before, seen.latest = seen.latest, self._now  # so that only one listing's records are kept

    def report(self, native_id: str, read: Callable[..., JobReport], *record: object) -> JobReport | None:
        key = hash((read, _encode(record)))
        known = self._before.get(key)
        if known is not None and known == self._stored.get(native_id):
            self._now[key] = known
            self.unchanged.add(native_id)
            return None
        report = read(*record)
        with contextlib.suppress(UnicodeError, OverflowError):  # validation has yet to repair it
            self._now[key] = fingerprint(report)
        return report


class DatabaseJobs(StoredJobs):
    def __init__(self, provider: Provider) -> None:
        self._provider_id = provider.pk
        self._jobs = Job.objects.filter(provider=provider).defer("messages", "panels", "details")

    def jobs(self, native_ids: Collection[str]) -> dict[str, JobReport]:
        wanted = [native_id for native_id in native_ids if "\0" not in native_id]
        found = (self._jobs.filter(native_id__in=ids).order_by("listed", "pk") for ids in chunks(wanted))
        return {job.native_id: job for rows in found for job in _reports(rows)}

    def live_jobs(self) -> list[JobReport]:
        return _reports(self._jobs.filter(listed=True, state__in=LIVE_STATES))

    def starting_jobs(self) -> list[JobReport]:
        return _reports(self._jobs.filter(STARTING, listed=True).order_by("-queued_at", "-pk")[:MAX_WATCHED])

    def change_detector(self) -> ChangeDetector:
        return FingerprintDetector(self._provider_id)


def _reports(rows: QuerySet[Job]) -> list[JobReport]:
    reports = [job.as_report() for job in rows]
    release_connection()  # a call to the provider follows
    return reports
