from collections.abc import Collection

from django.db.models import QuerySet

from fleet import leases
from fleet.models import Provider
from fleet.providers.memory import Memory, Sieve
from fleet.providers.reports import LIVE_STATES, JobReport
from fleet.providers.starts import MAX_WATCHED
from fleet.rows import chunks
from jobs.models import STARTING, Job
from jobs.store.sieve import StoredSieve


class StoredJobs(Memory):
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

    def sieve(self) -> Sieve:
        return StoredSieve(self._provider_id)


def _reports(rows: QuerySet[Job]) -> list[JobReport]:
    reports = [job.as_report() for job in rows]
    leases.release_connection()  # a call to the provider follows
    return reports
