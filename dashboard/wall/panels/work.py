"""Running and waiting jobs, and servers that are starting."""

from django.db.models import BigIntegerField, Count, F, Q, QuerySet, Sum
from django.db.models.functions import Cast, Coalesce

from dashboard.pages.live import Context
from dashboard.wall.panels import MOST_ROWS
from dashboard.wall.scope import Scope
from fleet.providers.reports import HOLDING_STATES, JobKind, JobState
from jobs.models import STARTING, Job
from jobs.starts import starts_of
from jobs.store.workloads import backing_jobs

_KINDS = {JobKind.BATCH: "Batch job"}


def jobs_panel(scope: Scope) -> Context:
    feeds = [feed for item in scope.sources for feed in item.feeds if feed.name == "jobs"]
    running, waiting = scope.jobs(Q(state__in=HOLDING_STATES)), scope.jobs(Q(state=JobState.QUEUED))
    return {
        "polled": any(feed.succeeded_at for feed in feeds),
        "running": _queue(scope, running.order_by(F("gpus").desc(nulls_last=True), "pk")),
        "waiting": _queue(scope, waiting.order_by(F("queued_at").asc(nulls_last=True), "pk")),
    }


def _queue(scope: Scope, jobs: QuerySet[Job]) -> Context:
    """Totals count array tasks. `vague` rows have an unknown size, which makes the totals lower bounds."""
    tasks = Cast(Coalesce("tasks", 1), BigIntegerField())
    totals = jobs.aggregate(
        total=Sum(tasks, default=0),
        gpu_count=Sum(tasks * Coalesce("gpus", 0), default=0),
        vague=Count("pk", filter=Q(tasks=None) | Q(gpus=None)),
    )
    first = list(jobs.values_list("pk", flat=True)[:MOST_ROWS])  # sorting whole rows is far slower
    found = Job.objects.select_related("front").in_bulk(first)
    return {**totals, "rows": [_job_row(scope, found[pk]) for pk in first if pk in found]}


def _job_row(scope: Scope, job: Job) -> Context:
    known_as = job.front if job.front and job.front.provider_id in scope.names else job
    waiting = job.state == JobState.QUEUED
    state = "" if waiting or job.state == JobState.RUNNING else job.state
    return {
        **_naming(scope, known_as, state, job.reason if waiting else ""),
        "gpus": job.gpus,
        "tasks": 1 if job.tasks is None else job.tasks,
        "since": job.queued_at if waiting else job.started_at,
        "stale": job.provider_id in scope.stale,
    }


def _naming(scope: Scope, job: Job, state: str = "", reason: str = "") -> Context:
    provider = scope.names[job.provider_id]
    if scope.hide_names:
        title, parts = _KINDS.get(JobKind(job.kind), job.kind.capitalize()), [state, provider]
    else:
        title, parts = job.name or job.label, [state, job.owner, reason[:120] or provider]
    return {"title": title, "about": " · ".join(filter(None, parts))}


def servers_panel(scope: Scope) -> Context:
    starting = Job.objects.filter(STARTING, kind=JobKind.SERVER, provider__in=scope.names)
    starting = starting.exclude(front__provider__in=scope.names)  # a hub's server speaks for its pod
    servers = list(starting.order_by(F("queued_at").asc(nulls_last=True), "pk")[:MOST_ROWS])
    starts = starts_of(servers, backing_jobs(servers))
    rows = [
        {
            **_naming(scope, job),
            "step": start.steps[-1].words if start.steps else "Starting",
            "progress": job.progress,
            "since": job.queued_at,
            "slow": start.slow and job.provider_id not in scope.stale,
            "stale": job.provider_id in scope.stale,
        }
        for job in servers
        for start in [starts[job.pk]]
    ]
    return {"rows": rows, "total": starting.count(), "empty": not rows}
