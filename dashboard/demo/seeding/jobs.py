"""Ended jobs with their usage, and the summaries of GPU use that polls would have made."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from django.db import transaction

from dashboard.demo.protocols.kubernetes_objects import is_batch
from dashboard.demo.seeding.bulk import insert_ended, insert_uses
from dashboard.demo.simulation.hardware import Platform
from dashboard.demo.simulation.sensors import memory_mib, power, use_at, usual_use
from dashboard.demo.simulation.work import PROFILES, End, Job
from fleet.metrics import history
from fleet.models import ChangeCounter, Machine, Provider
from fleet.providers.reports import Holding, JobKind, JobReport, JobState
from jobs.efficiency.attribution import Link
from jobs.efficiency.summaries import sum_up
from jobs.models import Attempt, GpuSummary, GpuUse
from jobs.usage import ledger
from jobs.usage.runs import ended_runs

AT_A_TIME = 500  # in one transaction, so that polls and actions get their turn
UNMEASURED_ONE_IN = 14
READING_LASTS = 90
_ENDS = {
    End.COMPLETED: (JobState.SUCCEEDED, "", 0),
    End.FAILED: (JobState.FAILED, "Exit code 1", 1),
    End.OUT_OF_MEMORY: (JobState.FAILED, "Out of memory", None),
    End.TIMEOUT: (JobState.FAILED, "Reached its time limit", None),
    End.NODE_FAIL: (JobState.FAILED, "A node failed", None),
    End.CANCELLED: (JobState.STOPPED, "Cancelled", None),
}


def moment(epoch: float) -> datetime:
    return datetime.fromtimestamp(epoch, UTC)


def store_ended(jobs: Iterable[Job]) -> None:
    ordered = sorted(jobs, key=lambda job: job.submitted)
    machines = dict(Machine.objects.values_list("name", "pk"))
    for platform in Platform:
        provider = Provider.objects.get(name=platform)
        for batch in _batches([job for job in ordered if job.platform is platform]):
            _store(provider, batch, machines)
    ChangeCounter.bump("jobs")


def _store(provider: Provider, jobs: list[Job], machines: dict[str, int]) -> None:
    reports = {job: report_of(job) for job in jobs}
    measured = [job for job in jobs if job.submitted % UNMEASURED_ONE_IN and job.ended > job.ready]
    uses = {job: _summary(job, job.ended, machines) for job in measured}
    with transaction.atomic():
        provider.lock()
        # A provider may still list the newest, and then knows better.
        stored = _attempts(provider, [report.native_id for report in reports.values()])
        known = {job: stored[key] for job in jobs if (key := (reports[job].native_id, job.submitted)) in stored}
        _replace({attempt: uses[job] for job, attempt in known.items() if job in uses})
        ledger.record(list(Attempt.objects.filter(pk__in=known.values()).values_list("job", flat=True)))
        new = [job for job in jobs if job not in known]
        job_ids, attempts = insert_ended(provider, [reports[job] for job in new])
        insert_uses({attempt: uses[job] for job, attempt in zip(new, attempts, strict=True) if job in uses})
        ledger.replace([], ended_runs(job_ids))


def summarise_running(jobs: Iterable[Job]) -> None:
    """From each one's start to its nodes' last reading, where the next poll carries on."""
    running = list(jobs)
    for site in (Platform.SLURM, Platform.KUBERNETES):
        provider = Provider.objects.get(name=site)
        for batch in _batches([job for job in running if job.platform.site == site]):
            with transaction.atomic():
                provider.lock()
                names = {node.name for job in batch for node, _ in job.slots}
                rows = Machine.objects.filter(name__in=names).values_list("name", "pk", "gpus_at")
                machines, read = {name: pk for name, pk, _ in rows}, {name: at for name, _, at in rows if at}
                attempts = _attempts(provider, [_holder_id(job) for job in batch], ended_at=None)
                uses: dict[int, GpuUse] = {}
                for job in batch:
                    attempt = attempts.get((_holder_id(job), job.submitted))
                    if attempt and all(node.name in read for node in job.by_node):
                        until = max(read[node.name] for node in job.by_node).timestamp()
                        uses |= {attempt: _summary(job, until, machines)} if until >= job.ready + 1 else {}
                _replace(uses)
    ChangeCounter.bump("metrics")


def _batches(jobs: list[Job]) -> list[list[Job]]:
    return [jobs[first : first + AT_A_TIME] for first in range(0, len(jobs), AT_A_TIME)]


def _holder_id(job: Job) -> str:
    return str(job.id) if job.platform is Platform.SLURM else job.uid("job" if is_batch(job) else "pod")


def _attempts(provider: Provider, native_ids: Sequence[str], **only: Any) -> dict[tuple[str, int], int]:
    rows = Attempt.objects.filter(job__provider=provider, job__native_id__in=native_ids, **only)
    found = rows.values_list("job__native_id", "queued_at", "pk")
    return {(native_id, int(queued_at.timestamp())): pk for native_id, queued_at, pk in found if queued_at}


def _replace(uses: dict[int, GpuUse]) -> None:
    GpuUse.objects.filter(attempt__in=list(uses)).delete()
    insert_uses(uses)


def report_of(job: Job) -> JobReport:
    assert job.end
    state, reason, exit_code = _ENDS[job.end]
    model = job.pool.listed_as
    report = JobReport(
        native_id=_holder_id(job),
        name=job.name,
        owner=job.person.name,
        project=job.person.project,
        partition=job.pool.partition,
        state=state,
        native_state=job.end.value,
        reason=reason,
        exit_code=exit_code,
        gpus=job.gpus,
        gpu_model=model,
        holdings=tuple(Holding(node.name, len(indices), None, model) for node, indices in job.by_node.items()),
        submitted_at=moment(job.submitted),
        started_at=moment(job.started),
        ready_at=moment(job.ready) if job.startup else None,
        ended_at=moment(job.ended),
        time_limit=job.limit,
        restarts=0,
        listed=False,
    )
    # `ref` is the adapter's own: these are the notes from which it tells that nothing more can be done to the job.
    if job.platform is Platform.KUBERNETES:
        report.name, report.label = job.kubernetes_name, f"{job.namespace}/job/{job.kubernetes_name}"
        report.native_state = "Complete" if job.end is End.COMPLETED else "Failed"
        report.ref = {"resource": "jobs", "name": report.name, "controller": "", "selector": {}, "gone": True}
        report.ref |= {"managed": False, "limit": None, "pod_limit": None}
    elif job.platform is Platform.HUB:
        # Named after its day, so that it is never taken for a run of a server that the hub still has.
        name = f"{job.name or 'notebook'}-{moment(job.submitted):%m%d}"
        report.native_id, report.name, report.kind = f"{job.person.name}/{name}", name, JobKind.SERVER
        report.partition, report.native_state, report.reason = PROFILES[job.gpus], "removed", ""
        report.ref = {"user": job.person.name, "server": name}
    return report


def _summary(job: Job, read_at: float, machines: dict[str, int]) -> GpuUse:
    """`read_at` keeps its fraction: alerts trust no summary that is older than its machine's last reading."""
    until = int(read_at)
    seconds = until - job.ready
    summaries = []
    for rank, (node, index) in enumerate(job.slots):
        level, _ = usual_use(job, rank)
        busy = min(seconds, job.idle_after) if level else 0
        joules = power(job.pool, level) * busy + power(job.pool, 0) * (seconds - busy)
        summary = GpuSummary(
            node=node.name,
            index=index,
            machine=machines.get(node.name, 0),
            link=Link.LABEL,
            samples=seconds // 15,
            seconds=seconds,
            util_seconds=round(level * busy),
            idle_seconds=seconds - busy,
            energy_wh=round(joules / 3600),
            peak_mem_mib=memory_mib(job, rank),
            mem_total_mib=job.pool.memory_mib,
            was_busy=busy > 0,
            at=read_at,
            until=until + READING_LASTS,
            util=use_at(job, rank, seconds - 1),
            idle_since=job.ready + busy if busy < seconds else None,
        )
        summaries.append(summary)
    use = GpuUse()
    for at in (
        ()
        if job.ended
        else range(
            max(job.ready, until - history.SPARKLINE_POINTS * history.SPARKLINE_STEP), until, history.SPARKLINE_STEP
        )
    ):
        mean = sum(use_at(job, rank, at - job.ready) for rank in range(job.gpus)) / job.gpus
        use.spark = history.advance_sparkline(use.spark, moment(at), mean)
    sum_up(use, summaries)
    return use
