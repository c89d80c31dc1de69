"""Closes the demo's last two months, and then lets a job and a corrected end arrive late."""

from collections.abc import Sequence
from datetime import date, datetime, time, timedelta

from django.utils import timezone
from msgspec.structs import replace

from dashboard.accounts.models import User
from dashboard.demo.simulation.hardware import Platform
from dashboard.demo.simulation.workloads import ADMIN, Job
from fleet import audit
from fleet.models import Provider
from fleet.providers.reports import JobReport, JobState
from jobs.sync.ingest import store_jobs
from jobs.usage.models import Statement
from jobs.usage.statements import close

JOBS_A_MONTH = 40


def close_past_months(jobs: Sequence[Job]) -> None:
    """The simulated past may not reach those months, so each gets some jobs that resemble `jobs`."""
    samples = [job for job in jobs if job.platform is Platform.SLURM and job.gpus and job.ended]
    samples = samples[:: len(samples) // JOBS_A_MONTH or 1][:JOBS_A_MONTH]
    admin, campus = User.objects.filter(username=ADMIN).first(), Provider.objects.get(name=Platform.SLURM)
    if admin is None or len(samples) < 2 or Statement.objects.exists():
        return
    last = _month_before(timezone.localdate())
    for month in (_month_before(last), last):
        late, wrong, *others = (_report(job, month, number) for number, job in enumerate(samples))
        assert wrong.ended_at
        too_long = replace(wrong, ended_at=wrong.ended_at + timedelta(hours=3))
        store_jobs(campus, [too_long, *others], timezone.now())
        with audit.acting_as(audit.Author(admin.username, "web", admin.pk)):
            close(month, admin.as_actor())
        store_jobs(campus, [late, wrong], timezone.now())


def _month_before(day: date) -> date:
    return (day.replace(day=1) - timedelta(days=1)).replace(day=1)


def _report(job: Job, month: date, number: int) -> JobReport:
    start = datetime.combine(month, time(9), timezone.get_default_timezone()) + timedelta(hours=13 * number)
    return JobReport(
        native_id=str(month.month * JOBS_A_MONTH + number),
        name=job.name,
        owner=job.person.name,
        project=job.person.project,
        partition=job.pool.partition,
        state=JobState.SUCCEEDED,
        native_state="COMPLETED",
        gpus=job.gpus,
        gpu_model=job.pool.listed_as,
        submitted_at=start,
        started_at=start,
        ended_at=start + timedelta(seconds=min(job.ended - job.started, 72 * 3600)),
        listed=False,
    )
