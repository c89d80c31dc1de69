"""Ended jobs, through the ordinary store, and the summaries of GPU use that polls would have made."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from django.db import transaction
from django.utils import timezone

from dashboard.demo.protocols.kubernetes_objects import is_batch
from dashboard.demo.simulation.hardware import Platform
from dashboard.demo.simulation.sensors import read_card
from dashboard.demo.simulation.work import PROFILES, End, Job
from fleet.metrics import spark
from fleet.models import ChangeCounter, Machine, Provider
from fleet.providers.reports import Holding, JobKind, JobReport, JobState
from fleet.rows import save_all
from jobs.gpu_use.links import Link
from jobs.gpu_use.summary import sum_up
from jobs.gpu_use.tally import Tally
from jobs.models import Attempt, GpuUse
from jobs.store.feeds import store_jobs
from jobs.usage.ledger import record

AT_A_TIME = 150  # in one transaction, so that polls and actions get their turn
SAMPLES = 8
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
            reports = {job: _report(job) for job in batch}
            with transaction.atomic():
                provider.lock()
                # A provider may still list the newest, and then knows better.
                known = _attempts(provider, [report.native_id for report in reports.values()])
                new = [report for job, report in reports.items() if (report.native_id, job.submitted) not in known]
                store_jobs(provider, new, timezone.now())
                attempts = _attempts(provider, [report.native_id for report in reports.values()])
                uses = {
                    attempts[report.native_id, job.submitted]: _summary(job, job.ended, machines)
                    for job, report in reports.items()
                    if job.submitted % UNMEASURED_ONE_IN and job.ended > job.ready
                }
                _replace(uses)
                record(list(Attempt.objects.filter(pk__in=uses).values_list("job", flat=True)))  # now with readings
    ChangeCounter.bump("jobs")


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
                        until = int(min(read[node.name] for node in job.by_node).timestamp())
                        uses |= {attempt: _summary(job, until, machines)} if until > job.ready else {}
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
    for attempt_id, use in uses.items():
        use.attempt_id = attempt_id
    save_all(GpuUse, list(uses.values()))


def _report(job: Job) -> JobReport:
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


def _summary(job: Job, until: int, machines: dict[str, int]) -> GpuUse:
    seconds = until - job.ready
    working = min(seconds, job.idle_after)
    times = [job.ready + working * (2 * sample + 1) // (2 * SAMPLES) for sample in range(SAMPLES)]
    tallies = []
    for rank, (node, index) in enumerate(job.slots):
        cards = [read_card(job.pool, job, rank, at) for at in times]
        last, busy = read_card(job.pool, job, rank, until - 1), working if rank < job.working_gpus else 0
        joules = sum(card.power_w for card in cards) / SAMPLES * working + last.power_w * (seconds - working)
        tally = Tally(node=node.name, index=index, machine=machines.get(node.name, 0), link=Link.LABEL)
        tally.samples, tally.seconds, tally.idle_seconds, tally.was_busy = (
            seconds // 15,
            seconds,
            seconds - busy,
            busy > 0,
        )
        tally.util_seconds = round(sum(card.util_pct for card in cards) / SAMPLES * working)
        tally.energy_wh, tally.mem_total_mib = round(joules / 3600), job.pool.memory_mib
        tally.peak_mem_mib = max(card.memory_mib for card in cards)
        tally.at, tally.until, tally.util = until, until + READING_LASTS, last.util_pct
        tally.idle_since = job.ready + busy if busy < seconds else None
        tallies.append(tally)
    use = GpuUse()
    for at in () if job.ended else range(max(job.ready, until - spark.POINTS * spark.STEP), until, spark.STEP):
        mean = sum(read_card(job.pool, job, rank, at).util_pct for rank in range(job.gpus)) / job.gpus
        use.spark = spark.advance(use.spark, moment(at), mean)
    sum_up(use, tallies)
    return use
