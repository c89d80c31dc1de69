"""GPU readings of nodes and of running jobs.

A node's CPU and memory use and a job's host memory are left out, because no value settles their units.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from fleet.providers.base import StoredJobs
from fleet.providers.errors import ProviderError
from fleet.providers.json_api import ABSENT, read_in_parallel
from fleet.providers.lightning import schemas
from fleet.providers.lightning.client import LightningClient, Project
from fleet.providers.lightning.jobs import is_multi_machine, project_of
from fleet.providers.lightning.nodes import gpu_keys, list_machines, read_samples
from fleet.providers.reports import (
    GpuReading,
    HostReading,
    JobMetrics,
    JobReading,
    JobReport,
    JobState,
    Metrics,
    NodeReading,
    TargetFailure,
    believable,
)
from fleet.providers.utils.downloads import Downloads

_UUID = re.compile(r"(GPU-)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)

IDS_PER_CALL = 25
SAME_MOMENT = timedelta(minutes=1)

Series = list[tuple[datetime, schemas.JobSample]]


# Nodes, from the per-GPU maps of their samples


def read_node_metrics(client: LightningClient, facts: dict[str, Any], downloads: Downloads) -> Metrics:
    sampled = downloads.kept.get("machines")  # by the nodes feed
    listed = list_machines(client, dict(facts)).items if sampled is None else sampled
    machines = [machine for machine in listed if machine.node.gpu_capacity != "0"]
    if sampled is None:
        read_samples(client, machines)
    errors = [machine.error for machine in machines if machine.error]
    if errors and len(errors) == len(machines):
        raise next((error for error in errors if error.cause not in ABSENT), errors[0])
    use = (value for each in machines for _, sample in each.samples for value in (sample.per_gpu_util or {}).values())
    if any(value and 1 < value <= 100 for value in use):
        facts["use_in_percent"] = True
    metrics = Metrics(readings=[], own_nodes=False)
    for machine in machines:
        model = schemas.machine_gpus(machine.node.instance_type)[1]
        with_gpus = [(at, sample) for at, sample in machine.samples if gpu_keys(sample)]
        if with_gpus:
            at, sample = with_gpus[-1]
            cards = tuple(
                _node_gpu_reading(sample, key, model, facts.get("use_in_percent", False)) for key in gpu_keys(sample)
            )
            metrics.readings.append(NodeReading(node=machine.name, source=machine.name, at=at, gpus=cards))
        elif machine.error or machine.node.gpu_capacity:
            message = str(machine.error or "Lightning AI has no recent readings of its GPUs.")
            metrics.failures.append(TargetFailure(machine.name, message))
    return metrics


def _node_gpu_reading(sample: schemas.NodeSample, key: str, model: str, in_percent: bool) -> GpuReading:
    def value(per_gpu: dict[str, float | None] | None) -> float | None:
        return (per_gpu or {}).get(key)

    used, free = value(sample.per_gpu_mem_used), value(sample.per_gpu_mem_free)
    used, total = schemas.card_memory(used, None if used is None or free is None else used + free)
    return GpuReading(
        index=schemas.whole_number(key, schemas.MAX_GPUS - 1),
        uuid=key if _UUID.fullmatch(key) else None,
        model=model or None,
        util_pct=schemas.percent(value(sample.per_gpu_util), in_percent),
        mem_used_mib=used,
        mem_total_mib=total,
        temp_c=believable("temp_c", value(sample.per_gpu_temperature_c)),
        power_w=believable("power_w", value(sample.per_gpu_power_usage_watts)),
    )


# Jobs


def read_job_metrics(client: LightningClient, stored_jobs: StoredJobs) -> JobMetrics:
    running = [job for job in stored_jobs.live_jobs() if job.state is JobState.RUNNING]
    by_project: dict[Project, list[str]] = defaultdict(list)
    for job in running:
        by_project[project_of(job)] += _machine_ids(job)
    batches = [
        (project, ids[start : start + IDS_PER_CALL])
        for project, ids in by_project.items()
        for start in range(0, len(ids), IDS_PER_CALL)
    ]
    series: dict[str, Series] = {}
    errors = []
    for result in read_in_parallel(lambda batch: _read_series(client, *batch), batches):
        if isinstance(result, ProviderError):
            errors.append(result)
        else:
            series |= result
    if errors and len(errors) == len(batches):
        raise next((error for error in errors if error.cause not in ABSENT), errors[0])
    readings = [reading for job in running for reading in _job_readings(job, series)]
    return JobMetrics(readings=readings, notices=list(dict.fromkeys(map(str, errors))))


def _machine_ids(job: JobReport) -> list[str]:
    return list(job.ref["running"]) if is_multi_machine(job) else [job.native_id]


def _read_series(client: LightningClient, project: Project, ids: Sequence[str]) -> dict[str, Series]:
    """The reply's keys are not published. If they are not the ids, the jobs must be asked for one by one."""
    reply = client.get(
        f"{project.path}/jobs/system-metrics", schemas.SystemMetrics, {"ids": ids, **schemas.recent_span()}
    )
    by_key = {
        key: schemas.recent_samples(series.metrics) for key, series in (reply.system_metrics or {}).items() if series
    }
    found = {job_id: by_key[job_id] for job_id in ids if job_id in by_key}
    if found or not by_key:
        return found
    if len(ids) == 1:
        return dict(zip(ids, by_key.values(), strict=True)) if len(by_key) == 1 else {}
    return {key: series for job_id in ids for key, series in _read_series(client, project, [job_id]).items()}


def _job_readings(job: JobReport, series: Mapping[str, Series]) -> Iterator[JobReading]:
    """Machines are not sampled in step, so each sample of the first is joined by the nearest of the others."""
    first, *others = [series.get(job_id, []) for job_id in _machine_ids(job)] or [[]]
    for at, sample in first:
        joined = [near for samples in others if (near := _nearest(samples, at))]
        if len(joined) == len(others):  # or part of a job's GPUs would pass for all of them
            cards = [card for each in (sample, *joined) for card in each.gpu or ()]
            host = None if others else _host_reading(sample)
            yield JobReading(native_id=job.native_id, at=at, gpus=_job_gpu_readings(job, cards), host=host)


def _nearest(samples: Series, at: datetime) -> schemas.JobSample | None:
    near = [(abs(taken - at), sample) for taken, sample in samples if abs(taken - at) <= SAME_MOMENT]
    return min(near, key=lambda pair: pair[0])[1] if near else None


def _job_gpu_readings(job: JobReport, cards: Sequence[schemas.GpuUse]) -> tuple[GpuReading, ...]:
    """Percent and °C are inferred from these fields being whole numbers in the vendor's client."""

    def reading(index: int, card: schemas.GpuUse) -> GpuReading:
        used, total = schemas.card_memory(card.memory_used, card.memory_total)
        return GpuReading(
            index=index,
            model=job.gpu_model or None,
            util_pct=believable("util_pct", card.utilisation),
            mem_used_mib=used,
            mem_total_mib=total,
            temp_c=believable("temp_c", card.temperature),
            power_w=schemas.watts(card.power_draw),
        )

    return tuple(reading(index, card) for index, card in enumerate(cards))


def _host_reading(sample: schemas.JobSample) -> HostReading | None:
    cpu = believable("cpu_pct", sample.cpu.percentage) if sample.cpu else None
    return None if cpu is None else HostReading(cpu_pct=cpu)
