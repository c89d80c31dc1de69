"""Following accounting. It has no paging, so it is read in windows that adapt to how busy the cluster is."""

import time
from collections.abc import Callable

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import JobHistory, JobReport
from fleet.providers.slurm import wire
from fleet.providers.slurm.cluster import Cluster
from fleet.providers.slurm.jobs import past_report
from fleet.providers.slurm.replies import Records
from fleet.providers.slurm.source import Source

DAY = 86_400
OVERLAP = 900  # seconds read again, for records that reach accounting late and for clock skew
SMALLEST_WINDOW = 60
FEW_RECORDS, MANY_RECORDS = 1_000, 10_000


def fetch_history(cluster: Cluster) -> JobHistory:
    now = int(time.time())
    position = cluster.facts.get("history_until") or now - cluster.config["history_days"] * DAY
    window = cluster.facts.get("history_window", DAY)
    history = JobHistory(jobs=[], more=True)
    while history.more and len(history.jobs) < MANY_RECORDS and not cluster.deadline.half_spent():
        end = position + window
        try:
            records = cluster.ask(_between(position - OVERLAP, min(end, now + OVERLAP)))
        except ProviderError as error:
            if error.cause is Cause.NOT_OFFERED:
                raise ProviderError(error.cause, "This cluster offers no accounting.") from None
            # Too much for one reply. The next poll starts with a smaller window, even though this one failed.
            if error.cause in (Cause.TOO_LARGE, Cause.TIMEOUT):
                error.learned = {"history_window": max(SMALLEST_WINDOW, window // 4)}
            raise
        history.jobs += ended_runs(records)
        history.notices += records.notices
        history.more, position = end < now, min(end, now)
        if len(records.items) < FEW_RECORDS:
            window = min(window * 4, 16 * DAY)
        elif len(records.items) > MANY_RECORDS:
            window = max(SMALLEST_WINDOW, window // 2)
    cluster.facts.update(history_until=position, history_window=window)
    return history


def _between(start: int, end: int) -> Callable[[Source], Records[wire.PastJob]]:
    return lambda source: source.past_jobs(start, end)


def ended_runs(records: Records[wire.PastJob]) -> list[JobReport]:
    return [report for report in records.convert(past_report, lambda job: job.job_id) if report]
