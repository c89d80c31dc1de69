"""Running jobs that hold idle GPUs, or whose time is nearly up. A hub's server speaks for the job that it runs as."""

from datetime import timedelta

from django.db.models import Q, QuerySet

from dashboard.alerts.checks.findings import Findings, Standing, Unknown, about_job, count
from dashboard.alerts.models import Severity
from dashboard.alerts.moments import clock
from dashboard.alerts.rules import Setting
from dashboard.alerts.scene import Scene
from dashboard.links import link
from fleet.db import chunks
from fleet.providers.reports import JobState
from jobs.models import Attempt, GpuUse, Job


def running_uses() -> QuerySet[GpuUse]:
    uses = GpuUse.objects.filter(attempt__ended_at=None, attempt__covered=False, attempt__job__state=JobState.RUNNING)
    return uses.select_related("attempt__job__front").defer("spark")


def in_front(scene: Scene, job: Job) -> Job:
    front = job.front
    return front if front and not front.ended and front.provider_id in scene.sources else job


def is_known(scene: Scene, job: Job) -> bool:
    jobs = job, in_front(scene, job)
    return all(item.provider_id in scene.current and not (item.missing_since or item.last_seen_at) for item in jobs)


def idle_jobs(scene: Scene, setting: Setting, standing: Standing) -> Findings:
    window = setting.span("idle_for").total_seconds()
    _ = scene.read_at
    uses = {use.attempt_id: use for use in running_uses().filter(idle_gpus__gt=0, idle_streak_seconds__gte=window)}
    for ids in chunks([int(key) for key in standing if int(key) not in uses]):
        uses |= {use.attempt_id: use for use in running_uses().filter(attempt__in=ids)}
    for attempt_id, use in uses.items():
        key, job = str(attempt_id), use.attempt.job
        read = [summary for summary in use.summaries if scene.is_current(summary, job.provider_id)]
        idle = [summary for summary in read if summary.idle_since and summary.idle_for >= window]
        held = max(use.attempt.gpus or 0, len(read))
        if job.provider_id not in scene.sources:
            continue
        if not is_known(scene, job):
            yield Unknown(key)
        elif idle:
            names = ", ".join(summary.name for summary in idle[:4]) + (" and more" if len(idle) > 4 else "")
            since = max(filter(None, (summary.idle_from for summary in idle)))
            what = f"holds {count(len(idle), 'idle GPU')}" + (f" of {held}" if len(idle) < held else "")
            detail = f"Idle since {clock(since)}" + (f" ({names})." if len(idle) < held else ".")
            yield about_job(scene, in_front(scene, job), key, Severity.WARNING, what, detail)
        elif len(read) < max(held, 1) or any(summary.idle_since for summary in read):
            yield Unknown(key)  # a gap in the readings restarts the count, and is no sign of work


def near_deadlines(scene: Scene, setting: Setting, standing: Standing) -> Findings:
    left = setting.span("left")
    for ids in chunks(list(standing)):  # a scheduler that takes jobs in turns suspends them again and again
        paused = Attempt.objects.filter(pk__in=ids, ended_at=None, job__state=JobState.SUSPENDED)
        yield from (Unknown(str(pk)) for pk in paused.values_list("pk", flat=True))
    soon = Q(job__deadline__lte=scene.now + left, job__state=JobState.RUNNING, job__provider__in=scene.sources)
    for attempt in Attempt.objects.filter(soon, ended_at=None).select_related("job__front"):
        key, job = str(attempt.pk), attempt.job
        assert job.deadline
        if job.started_at and job.deadline - job.started_at <= left and key not in standing:
            continue  # it never had more time than this
        if job.time_limit and job.deadline - scene.now > timedelta(minutes=job.time_limit / 2):
            continue  # most of its time is still to come
        if not is_known(scene, job) or (job.deadline <= scene.now and key not in standing):
            yield Unknown(key)
            continue
        extend = link("job_act", "extend", id=job.pk)
        detail = f"Its time is up at {clock(job.deadline)}."
        yield about_job(scene, in_front(scene, job), key, Severity.WARNING, "is near its deadline", detail, extend)
