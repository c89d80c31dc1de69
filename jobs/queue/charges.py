"""Which quotas a running job counts against."""

from typing import NamedTuple

from fleet.providers.base import Adapter
from fleet.providers.reports import JobReport, JobState, QuotaReport


class Charge(NamedTuple):
    """All of a job that decides it. The names are those of its columns."""

    owner: str
    project: str
    partition: str
    qos: str
    gpu_model: str

    def counts_against(self, quota: QuotaReport, adapter: Adapter) -> bool:
        return adapter.quota_covers(quota, JobReport(native_id="", state=JobState.RUNNING, **self._asdict()))
