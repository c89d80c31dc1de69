"""Jobs that have just ended, and servers that have just started. What is older is history, and no news.

News ages only while its provider is watched, so what happened during an outage is told afterwards.
"""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from dashboard.alerts.checks.findings import Findings, Standing, about_job
from dashboard.alerts.models import Alert, Severity, Watched
from dashboard.alerts.moments import clock
from dashboard.alerts.retention import EVENTS_KEPT
from dashboard.alerts.rules import Setting
from dashboard.alerts.scene import Scene
from fleet.db import chunks
from fleet.providers.reports import LIVE_STATES, JobKind, JobState
from fleet.providers.utils.text import duration
from jobs.models import OLDEST_FIRST, Attempt, Job

NEWS_MINUTES = 15
NEWS_LASTS = timedelta(minutes=NEWS_MINUTES)
OLDEST_NEWS = EVENTS_KEPT - timedelta(days=1)  # only its alert keeps an event from being told again
FAILURES = ("job_failed", "server_failed")
JOB_FIELDS = (
    *("provider", "label", "name", "kind", "owner", "group", "front", "runs_as", "state", "reason"),
    *("submitted_at", "queued_at", "started_at", "ended_at", "last_seen_at"),
)


def note_minute(scene: Scene, watched: Watched) -> None:
    minute = int(scene.now.timestamp() // 60)
    if watched.provider_id in scene.current and watched.minutes[-1:] != [minute]:
        earlier = [item for item in watched.minutes if item < minute]  # the clock may have been set back
        Watched.objects.filter(pk=watched.pk).update(minutes=[*earlier[-NEWS_MINUTES:], minute])


def _horizons(scene: Scene) -> Iterator[tuple[int, datetime, datetime]]:
    """For each provider: since when it has been watched, and the oldest moment that is still news."""
    for watched in Watched.objects.filter(provider__in=scene.current):
        recent = min([scene.now - NEWS_LASTS, *(datetime.fromtimestamp(item * 60, UTC) for item in watched.minutes)])
        for feed in scene.sources[watched.provider_id].feeds:
            if feed.name == "jobs":
                oldest = max(watched.since, recent - timedelta(seconds=feed.interval), scene.now - OLDEST_NEWS)
                yield watched.provider_id, watched.since, oldest


def _just_ended(scene: Scene, state: JobState) -> Iterator[tuple[Job, datetime]]:
    horizons = {provider_id: (since, oldest) for provider_id, since, oldest in _horizons(scene)}
    if scene.just_ended is None and horizons:
        recent = Job.objects.filter(ended_at__gte=min(oldest for _, oldest in horizons.values()))
        scene.just_ended = list(recent.only(*JOB_FIELDS).order_by("ended_at", "pk"))
    # The state is compared here, so that the database uses the index of the end times and not that of the states.
    for job in scene.just_ended or ():
        since, oldest = horizons.get(job.provider_id, (None, None))
        ours = job.state == state and job.kind != JobKind.PROCESS and job.front_id is None
        if ours and since and oldest and job.ended_at and job.ended_at >= oldest:
            yield job, since


def _speaks_for_itself(scene: Scene, server: Job, moment: datetime, kinds: tuple[str, ...]) -> bool:
    """A hub's server and the pod that it runs as make one alert, whichever of their providers tells first."""
    if server.runs_as:  # its pod may have been told of while the hub was away
        return not Alert.objects.filter(
            job__front=server, kind__in=kinds, raised_at__gte=server.queued_at or moment
        ).exists()
    site = scene.provider(server.provider_id).site
    others = [scene.sources[pk] for pk in scene.current - {server.provider_id} if scene.provider(pk).site == site]
    listed = [feed.succeeded_at for source in others for feed in source.feeds if feed.name == "jobs"]
    return server.front_id is None and all(at >= moment for at in listed if at)  # a hub has had its turn to claim it


def _failures(scene: Scene) -> Iterator[tuple[Job, bool]]:
    """Each with whether it is a server that never got ready. Of one that began before we looked, that is not known."""
    failed = [
        (job, since)
        for job, since in _just_ended(scene, JobState.FAILED)
        if job.kind != JobKind.SERVER or _speaks_for_itself(scene, job, job.ended_at or scene.now, FAILURES)
    ]
    servers = [job.pk for job, since in failed if job.kind == JobKind.SERVER and (job.started_at or since) >= since]
    latest: dict[int, datetime | None] = {}
    for ids in chunks(servers):
        latest |= Attempt.objects.filter(job__in=ids).order_by(*OLDEST_FIRST).values_list("job", "ready_at")
    return ((job, job.pk in latest and latest[job.pk] is None) for job, _ in failed)


def _key(job: Job) -> str:
    at = job.submitted_at if job.group else job.queued_at
    return f"{job.provider_id} {at.timestamp() if at else ''} {job.group or f'#{job.pk}'}"[:255]


def _ran_long_enough(job: Job, setting: Setting) -> bool:
    return (job.run_seconds or 0) >= setting.span("ran_for").total_seconds()


def _why(job: Job) -> str:
    return f"{job.reason.rstrip('.')}." if job.reason else "The provider gives no reason."


def _when(scene: Scene, moment: datetime | None) -> str:
    return f" That was on {clock(moment)}." if moment and scene.now - moment > NEWS_LASTS else ""


def failed_jobs(scene: Scene, setting: Setting, standing: Standing) -> Findings:
    for job, never_started in _failures(scene):
        if _ran_long_enough(job, setting) and not never_started:
            more = " Other tasks of its array that fail are not reported." if job.group else ""
            detail = _why(job) + _when(scene, job.ended_at) + more
            yield about_job(scene, job, _key(job), Severity.WARNING, "failed", detail)


def failed_servers(scene: Scene, setting: Setting, standing: Standing) -> Findings:
    for job, never_started in _failures(scene):
        if never_started:
            detail = _why(job) + _when(scene, job.ended_at)
            yield about_job(scene, job, _key(job), Severity.WARNING, "failed to start", detail)


def _last_success(task: Job) -> Job | None:
    """It speaks for an array whose last task failed or was stopped."""
    array = Job.objects.filter(provider=task.provider_id, group=task.group, submitted_at=task.submitted_at)
    return array.filter(state=JobState.SUCCEEDED).only(*JOB_FIELDS).order_by("-pk").first()


def finished_jobs(scene: Scene, setting: Setting, standing: Standing) -> Findings:
    jobs = [job for job, _ in _just_ended(scene, JobState.SUCCEEDED) if job.kind != JobKind.SERVER]
    live = Job.objects.filter(state__in=LIVE_STATES).exclude(group="").values_list("provider", "group").distinct()
    others = [job for state in (JobState.FAILED, JobState.STOPPED) for job, _ in _just_ended(scene, state) if job.group]
    unfinished = set(live) if others or any(job.group for job in jobs) else set()
    over = {_key(job): job for job in others if (job.provider_id, job.group) not in unfinished}
    for job in [*reversed(jobs), *filter(None, map(_last_success, over.values()))]:
        if _ran_long_enough(job, setting) and (job.provider_id, job.group) not in unfinished:
            ran = f"It ran for {duration(job.run_seconds)}." if job.run_seconds is not None else ""
            more = " No task of its array is left." if job.group else ""
            yield about_job(scene, job, _key(job), Severity.NOTICE, "finished", ran + _when(scene, job.ended_at) + more)


def ready_servers(scene: Scene, setting: Setting, standing: Standing) -> Findings:
    oldest = {provider_id: moment for provider_id, _, moment in _horizons(scene)}
    if not oldest:
        return
    running = Attempt.objects.filter(job__kind=JobKind.SERVER, job__state=JobState.RUNNING, job__provider__in=oldest)
    for attempt in running.filter(ended_at=None, ready_at__gte=min(oldest.values())).select_related("job"):
        server, at = attempt.job, attempt.ready_at
        if at and at >= oldest[server.provider_id] and _speaks_for_itself(scene, server, at, ("server_ready",)):
            yield about_job(scene, server, str(attempt.pk), Severity.NOTICE, "is ready", _when(scene, at))
