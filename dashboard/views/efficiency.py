"""What the overview and the job page say about jobs' use of their GPUs."""

import math
import time
from collections.abc import Sequence

from django.db.models import OuterRef, Q, QuerySet, Subquery
from django.db.models.lookups import Exact
from django.http import HttpRequest

from dashboard.charts import job_charts
from dashboard.live import Context
from dashboard.views.subjects import had_faults
from fleet.cache import shared
from fleet.models import Node
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness
from fleet.providers.reports import JobState
from jobs.efficiency import advice, attribution
from jobs.efficiency.attribution import Link, gpu_periods
from jobs.efficiency.summaries import own_series
from jobs.failures.faults import faults_during
from jobs.models import IDLE_AFTER_START, Attempt, GpuSummary, GpuUse, Job
from jobs.usage import costs

IDLE_SHOWN = 6
_LONG_IDLE = Q(idle_gpus__gt=0)

_card_sizes = shared(seconds=300)(advice.card_sizes)  # only for advice, and cards are seldom swapped


def _measured() -> QuerySet[GpuUse]:
    # Not a join, for which PostgreSQL would read every attempt there ever was.
    state = Attempt.objects.filter(pk=OuterRef("attempt"), ended_at=None).values("job__state")
    return GpuUse.objects.current().filter(Exact(Subquery(state), JobState.RUNNING))


@shared("jobs", "metrics", seconds=5)  # readings go stale with time alone
def _idle_totals() -> tuple[Context, list[int]]:
    """The totals, and the ids of the uses that have been idle for longest."""
    measured = _measured()
    idle = list(measured.filter(_LONG_IDLE).values_list("pk", "idle_gpus", "idle_streak_seconds"))
    totals = {
        "gpus": sum(gpus for _, gpus, _ in idle),
        "hours": sum(seconds for _, _, seconds in idle) / 3600,
        "measured": bool(idle or measured.order_by("-attempt").values("pk")[:1]),
    }
    return totals, [pk for pk, _, _ in sorted(idle, key=lambda row: (-row[2], row[0]))[:IDLE_SHOWN]]


def idle_holders(actor: Actor) -> Context:
    totals, ids = _idle_totals()
    uses = GpuUse.objects.filter(pk__in=ids if actor.sees_everyone else [])
    worst = uses.select_related("attempt__job").order_by("-idle_streak_seconds", "pk")[:IDLE_SHOWN]
    rows = [
        {
            "job": use.attempt.job,
            "count": use.idle_gpus,
            "hours": use.idle_streak_seconds / 3600,
            "nodes": list(dict.fromkeys(summary.node for summary in use.summaries if summary.is_idle)),
            "since": max(
                filter(None, (summary.idle_from for summary in use.summaries if summary.is_idle)), default=None
            ),
        }
        for use in worst
    ]
    return {"rows": rows, "minutes": IDLE_AFTER_START // 60, **totals}


def _summaries(attempt: Attempt) -> list[GpuSummary]:
    use: GpuUse | None = getattr(attempt, "gpu_use", None)
    return sorted(use.summaries, key=lambda summary: (summary.node, summary.index)) if use else []


def job_history(request: HttpRequest, job: Job, attempt: Attempt) -> Context | None:
    summaries = _summaries(attempt)
    return job_charts(request, job, summaries, own_series(attempt), gpu_periods(attempt.allocations.all(), summaries))


def job_use(job: Job, attempts: Sequence[Attempt], nodes: Sequence[Node], sources: Sequence[Freshness]) -> Context:
    summaries = _summaries(attempts[-1])
    running = job.state == JobState.RUNNING
    periods = gpu_periods(attempts[-1].allocations.all(), summaries)
    given_back = {summary.name for summary in summaries if periods[summary.node, summary.index].end < math.inf}
    kept = [summary for summary in summaries if summary.name not in given_back]
    judged = attribution.still_held(attempts[-1], kept) if running else summaries
    now = [summary for summary in judged if summary.until > time.time()] if running else None
    uses = costs.use_of(attempts, sources)
    return {
        "gpu_hours": costs.gpu_hours(job, attempts, uses),
        "uncertain_gpu_hours": sum(item.uncertain_gpu_hours for item in uses.values()),
        "cost": costs.total_cost(attempts, uses),
        "partly_priced": any(uses[item.pk].unpriced for item in attempts if item.cost is None and item.pk in uses),
        "totals": advice.totals(attempts, uses),
        "remarks": advice.remarks(judged, job.gpus or 0, now, _card_sizes()) if summaries else [],
        "gpus": [(summary, summary in (now or [])) for summary in summaries],
        "given_back": given_back,
        "assumed": any(summary.link == Link.INDEX for summary in summaries),
        "faults": faults_during(attempts[-1], [node for node in nodes if had_faults(node)]),
    }
