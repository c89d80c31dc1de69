"""CPU and memory of running jobs, from their nodes. Nodes report nothing of their GPUs."""

import time

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.nosana import schemas
from fleet.providers.nosana.client import is_isolated, job_path, parallel_map
from fleet.providers.nosana.jobs import JobReader
from fleet.providers.reports import HostReading, JobKind, JobMetrics, JobReading, JobReport, JobState, believable

STEP_SECONDS = 30
WINDOW_SECONDS = 120
NO_NODE_YET = 409


def read_job_metrics(reader: JobReader) -> JobMetrics:
    now = int(time.time())
    query = {"interval": STEP_SECONDS, "start": (now - WINDOW_SECONDS) * 1000, "end": now * 1000}

    def read(job: JobReport) -> JobReading | ProviderError | None:
        try:
            return _job_reading(
                job, reader.client.get(job_path(job.native_id, "/node/stats"), list[schemas.Stat], query)
            )
        except ProviderError as error:
            if error.status == NO_NODE_YET:
                return None
            if is_isolated(error) or error.cause in (Cause.NOT_FOUND, Cause.TIMEOUT):
                return error
            raise

    jobs = [
        job for job in reader.stored_jobs.live_jobs() if job.kind is JobKind.BATCH and job.state is JobState.RUNNING
    ]
    results = parallel_map(read, jobs)
    errors = [(job, error) for job, error in zip(jobs, results, strict=True) if isinstance(error, ProviderError)]
    # A 502 is one third party's machine being unreachable, which says nothing about the feed.
    if errors and len(errors) == len(jobs) and all(error.status != 502 for _, error in errors):
        raise errors[0][1]
    return JobMetrics(
        readings=[result for result in results if isinstance(result, JobReading)],
        notices=[f"No readings from the node of the job {job.label}. {error}" for job, error in errors],
    )


def _job_reading(job: JobReport, stats: list[schemas.Stat]) -> JobReading | None:
    """The sum over the job's containers, each at its newest sample.

    The statistics are assumed to arrive in the node's own units. A CPU figure above 100% is dropped.
    """
    stats = sorted(
        (stat for stat in stats if schemas.from_epoch(stat.timestamp / 1000)), key=lambda stat: stat.timestamp
    )
    at = schemas.from_epoch(stats[-1].timestamp / 1000) if stats else None
    if at is None:
        return None
    current = {stat.op_id: stat for stat in stats if stats[-1].timestamp - stat.timestamp <= STEP_SECONDS * 1000}
    memories = [stat.memory or schemas.Ram() for stat in current.values()]
    cpu = _total([stat.cpu.cpu_percent if stat.cpu else None for stat in current.values()])
    used = _total([memory.memory_usage for memory in memories])
    total = believable("mem_mib", max(memory.memory_limit or 0 for memory in memories) * 1024) or None
    host = HostReading(
        cpu_pct=believable("cpu_pct", cpu),
        mem_total_mib=total,
        mem_available_mib=None if total is None or used is None else max(0.0, total - used),
    )
    return JobReading(native_id=job.native_id, at=at, host=host)


def _total(values: list[float | None]) -> float | None:
    good = [value for value in values if value is not None and value >= 0]
    return sum(good) if len(good) == len(values) else None
