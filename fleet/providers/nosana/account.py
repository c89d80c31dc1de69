"""What the feeds and the actions share: the connection, and reading one job or deployment again."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fleet.providers.base import StoredJobs
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.nosana import wire
from fleet.providers.nosana.api import NosanaApi, deployment_path
from fleet.providers.nosana.deployments import Seen, deployment_report
from fleet.providers.nosana.jobs import job_report
from fleet.providers.nosana.markets import Markets
from fleet.providers.nosana.records import JobRecord, Wanted, is_behind, read_record
from fleet.providers.reports import JobKind, JobReport


@dataclass(frozen=True)
class Account:
    api: NosanaApi
    config: Mapping[str, Any]
    markets: Markets
    stored_jobs: StoredJobs

    def report(self, record: JobRecord) -> JobReport:
        return job_report(record, self.markets, self.config["gpus_per_job"])

    def recall(self, native_id: str) -> JobReport | None:
        return self.stored_jobs.jobs([native_id]).get(native_id)

    def read(self, job: JobReport) -> JobReport | None:
        if job.kind is JobKind.SERVICE:
            deployment = self.api.find(deployment_path(job.native_id), wire.Deployment)
            # Recalled after the read, so that a start which a poll has just stored is not counted twice.
            known = self.recall(job.native_id) or job
            return deployment_report(Seen.of(deployment, known), self.markets) if deployment else None
        record = read_record(self.api, Wanted.again(job))
        if record and is_behind(record.state, job):
            raise ProviderError(Cause.SERVER, "Nosana's record of the job is out of date. Try again in a moment.")
        return self.report(record) if record else None
