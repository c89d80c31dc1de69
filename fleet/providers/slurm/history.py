"""The history feed. Accounting has no paging, so it is read in windows that adapt to how busy the cluster is."""

import time
from collections.abc import Callable

import msgspec

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records
from fleet.providers.reports import JobHistory, JobReport
from fleet.providers.slurm import schemas
from fleet.providers.slurm.client import Cluster, Source
from fleet.providers.slurm.client.replies import TooWide, convert_records
from fleet.providers.slurm.jobs import past_report
from fleet.providers.slurm.schemas import number

DAY = 86_400
OVERLAP = 900  # seconds read again, for records that reach accounting late and for clock skew
SMALLEST_WINDOW, WIDEST_WINDOW = 60, 16 * DAY
FEW_RECORDS, MANY_RECORDS = 1_000, 10_000


def fetch_history(cluster: Cluster) -> JobHistory:
    now = int(time.time())
    position = cluster.facts.get("history_until") or now - cluster.config["history_days"] * DAY
    window = cluster.facts.get("history_window", DAY)
    widest = cluster.facts.get("history_widest", WIDEST_WINDOW)
    history = JobHistory(jobs=[], more=True)
    while history.more and len(history.jobs) < MANY_RECORDS and not cluster.deadline.half_spent():
        end = position + window
        try:
            records = cluster.ask(_between(position - OVERLAP, min(end, now + OVERLAP)))
        except ProviderError as error:
            if error.cause is Cause.NOT_OFFERED:
                raise ProviderError(error.cause, "This cluster offers no accounting.") from None
            if isinstance(error, TooWide) and (asked := min(window, now + OVERLAP - position)) > SMALLEST_WINDOW:
                window = widest = max(SMALLEST_WINDOW, asked // 2)
                continue
            # Too much for one reply. The next poll starts with a smaller window, even though this one failed.
            if error.cause in (Cause.TOO_LARGE, Cause.TIMEOUT):
                error.learned = {"history_window": max(SMALLEST_WINDOW, window // 4)}
            raise
        history.jobs += _ended_runs(records)
        history.notices += records.notices
        history.more, position = end < now, min(end, now)
        if len(records.items) < FEW_RECORDS:
            window = min(window * 4, widest)
        elif len(records.items) > MANY_RECORDS:
            window = max(SMALLEST_WINDOW, window // 2)
    cluster.facts.update(history_until=position, history_window=window, history_widest=widest)
    return history


def _between(start: int, end: int) -> Callable[[Source], Records[schemas.PastJob]]:
    return lambda source: source.past_jobs(start, end)


def outcome(cluster: Cluster, job: JobReport) -> list[JobReport]:
    """The job's ended runs, and the job itself if accounting has not seen its last run end."""
    records = cluster.ask(lambda source: source.past_job(job.native_id))
    records.items = [record for record in records.items if str(record.job_id) == job.native_id]
    runs = _ended_runs(records)
    last = max(records.items, key=_submission, default=None)
    since = job.submitted_at.timestamp() if job.submitted_at else 0  # an earlier record is of another run, or job
    if last and job.native_id not in records.unreadable and _submission(last) >= since and not past_report(last):
        runs.append(msgspec.structs.replace(job, listed=False))
    return runs


def _submission(record: schemas.PastJob) -> int:
    return number(record.time.submission) or 0


def _ended_runs(records: Records[schemas.PastJob]) -> list[JobReport]:
    return [report for report in convert_records(records, past_report, lambda job: job.job_id) if report]
