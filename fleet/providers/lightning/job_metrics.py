"""What running jobs do with their GPUs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta

from fleet.providers.base import StoredJobs
from fleet.providers.errors import ProviderError
from fleet.providers.json_api import ABSENT, read_in_parallel
from fleet.providers.lightning import units, wire
from fleet.providers.lightning.api import Lightning, Project
from fleet.providers.lightning.jobs import is_multi_machine, project_of
from fleet.providers.lightning.samples import recent, recent_span
from fleet.providers.reports import GpuReading, HostReading, JobMetrics, JobReading, JobReport, JobState, believable

IDS_AT_ONCE = 25
SAME_MOMENT = timedelta(minutes=1)

Series = list[tuple[datetime, wire.JobSample]]


def read_job_metrics(api: Lightning, stored_jobs: StoredJobs) -> JobMetrics:
    running = [job for job in stored_jobs.live_jobs() if job.state is JobState.RUNNING]
    by_project: dict[Project, list[str]] = defaultdict(list)
    for job in running:
        by_project[project_of(job)] += _machines(job)
    batches = [
        (project, ids[start : start + IDS_AT_ONCE])
        for project, ids in by_project.items()
        for start in range(0, len(ids), IDS_AT_ONCE)
    ]
    series: dict[str, Series] = {}
    errors = []
    for result in read_in_parallel(lambda batch: _read(api, *batch), batches):
        if isinstance(result, ProviderError):
            errors.append(result)
        else:
            series |= result
    if errors and len(errors) == len(batches):
        raise next((error for error in errors if error.cause not in ABSENT), errors[0])
    readings = [reading for job in running for reading in _readings(job, series)]
    return JobMetrics(readings=readings, notices=list(dict.fromkeys(map(str, errors))))


def _machines(job: JobReport) -> list[str]:
    return list(job.ref["running"]) if is_multi_machine(job) else [job.native_id]


def _read(api: Lightning, project: Project, ids: Sequence[str]) -> dict[str, Series]:
    """The reply's keys are not published. If they are not the ids, the jobs must be asked for one by one."""
    reply = api.get(f"{project.path}/jobs/system-metrics", wire.SystemMetrics, {"ids": ids, **recent_span()})
    by_key = {key: recent(series.metrics) for key, series in (reply.system_metrics or {}).items() if series}
    found = {job_id: by_key[job_id] for job_id in ids if job_id in by_key}
    if found or not by_key:
        return found
    if len(ids) == 1:
        return dict(zip(ids, by_key.values(), strict=True)) if len(by_key) == 1 else {}
    return {key: series for job_id in ids for key, series in _read(api, project, [job_id]).items()}


def _readings(job: JobReport, series: Mapping[str, Series]) -> Iterator[JobReading]:
    """Machines are not sampled in step, so each sample of the first is joined by the nearest of the others."""
    first, *others = [series.get(job_id, []) for job_id in _machines(job)] or [[]]
    for at, sample in first:
        joined = [near for samples in others if (near := _nearest(samples, at))]
        if len(joined) == len(others):  # or part of a job's GPUs would pass for all of them
            cards = [card for each in (sample, *joined) for card in each.gpu or ()]
            host = None if others else _host(sample)
            yield JobReading(native_id=job.native_id, at=at, gpus=_gpus(job, cards), host=host)


def _nearest(samples: Series, at: datetime) -> wire.JobSample | None:
    near = [(abs(taken - at), sample) for taken, sample in samples if abs(taken - at) <= SAME_MOMENT]
    return min(near, key=lambda pair: pair[0])[1] if near else None


def _gpus(job: JobReport, cards: Sequence[wire.GpuUse]) -> tuple[GpuReading, ...]:
    def reading(index: int, card: wire.GpuUse) -> GpuReading:
        used, total = units.card_memory(card.memory_used, card.memory_total)
        return GpuReading(
            index=index,
            model=job.gpu_model or None,
            util_pct=believable("util_pct", card.utilisation),  # a whole number in the vendor's client: no fraction
            mem_used_mib=used,
            mem_total_mib=total,
            temp_c=believable("temp_c", card.temperature),
            power_w=units.watts(card.power_draw),
        )

    return tuple(reading(index, card) for index, card in enumerate(cards))


def _host(sample: wire.JobSample) -> HostReading | None:
    cpu = believable("cpu_pct", sample.cpu.percentage) if sample.cpu else None
    return None if cpu is None else HostReading(cpu_pct=cpu)
