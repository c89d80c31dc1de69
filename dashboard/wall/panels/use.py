"""Use over 24 hours: the GPUs that jobs held, and how hard the measured ones worked."""

import math
import re
import time
from datetime import UTC, datetime
from itertools import accumulate
from typing import Any

from django.core.cache import cache
from django.db.models import Case, Exists, OuterRef, Q, Subquery, When

from dashboard.pages.charts import Chart, svg_path
from dashboard.pages.live import Context
from dashboard.wall.scope import Scope
from fleet.metrics.columns import FleetColumn
from fleet.metrics.lines import Line, Points, Window, averaged
from fleet.models import Series
from fleet.providers.reports import LIVE_STATES
from jobs.models import Attempt, Job
from jobs.store.sizes import UNTIL_IT_RUNS
from jobs.usage.models import Resize

DAY = 86_400
KEPT_SECONDS = 60
_USE_COLUMNS = (FleetColumn.UTIL_PCT, FleetColumn.MEASURED_GPUS)


def use_panel(scope: Scope) -> Context:
    """It reads a day of attempts and moves slowly, so it outlives the pictures that it is part of."""
    key = f"wall-use:{hash((tuple(scope.names), tuple(sorted(scope.stale)), scope.everything))}"
    panel: Context | None = cache.get(key)
    if panel is None:
        cache.set(key, panel := _charts(scope), KEPT_SECONDS)
    return panel


def _charts(scope: Scope) -> Context:
    now = int(time.time())
    series = list(Series.objects.filter(provider__in=scope.names))
    intervals = [feed.interval for item in scope.sources for feed in item.feeds if feed.name == "metrics"]
    window = Window(series, now - DAY, now + 1, max(intervals, default=0))
    use, weights = ([window.line(item, column) for item in series] for column in _USE_COLUMNS)
    charts = [
        Chart("GPUs held", "", window, [Line("", _held(scope, window, now), [])]),
        Chart("Mean use", "%", window, [averaged("", use, weights)]),
    ]
    drawn = [_drawing(chart) for chart in charts if any(value is not None for value in chart.lines[0].means)]
    return {"charts": drawn, "empty": not drawn}


def _held(scope: Scope, window: Window, now: int) -> Points:
    """At each point's moment. Not known before the first run on record, nor since a provider went stale."""
    start = datetime.fromtimestamp(window.start, UTC)
    runs: list[tuple[Any, ...]] = []
    for recent in (Q(state__in=LIVE_STATES), Q(ended_at__gt=start) & ~Q(state__in=LIVE_STATES)):  # one index each
        jobs = Job.objects.filter(recent, provider__in=scope.names)
        counted = Q(covered=False)
        if not scope.everything:  # the job that covers a server may not be shown
            shown = Job.objects.filter(provider__in=scope.names, front__isnull=False)
            counted |= ~Q(job__in=shown.values("front"))
        attempts = Attempt.objects.filter(counted, job__in=jobs.values("pk"), gpus__gt=0, started_at__isnull=False)
        sizes = Resize.objects.filter(attempt=OuterRef("pk")).order_by("-until").values("until")
        waits_again = Exists(sizes.filter(until=UNTIL_IT_RUNS))
        until = Case(When(waits_again, then=Subquery(sizes.filter(until__lt=UNTIL_IT_RUNS)[:1])), default="ended_at")
        runs += attempts.values_list("started_at", until, "gpus", "job__ended_at", "job__provider")
    if not runs:
        return []

    def position(moment: datetime) -> int:
        """Of the first point at or after it. The last point is now."""
        last = window.count - (moment.timestamp() <= now)
        return max(0, min(last, math.ceil((moment.timestamp() - window.start) / window.step)))

    changes = [0] * (window.count + 1)
    for started, ended, gpus, job_ended, _ in runs:
        first, end = position(started), ended or job_ended
        changes[first] += gpus
        changes[max(first, position(end)) if end else window.count] -= gpus
    holders = {run[-1] for run in runs} & scope.stale
    lost = [position(item.as_of) for item in scope.sources if item.as_of and item.provider.pk in holders]
    known = range(position(min(run[0] for run in runs)), min(lost, default=window.count))
    return [held if at in known else None for at, held in enumerate(accumulate(changes[:-1]))]


def _drawing(chart: Chart) -> Context:
    points = chart.lines[0].means
    line = svg_path(points, chart.top)
    # Each unbroken stretch is filled down to the axis by itself, so that a gap stays a gap.
    area = re.sub(r"M(\d+) [^M]*", r"\g<0>V100H\1Z", line)
    peak = max(value for value in points if value is not None)
    return {
        "title": chart.title,
        "unit": chart.unit,
        "top": chart.levels[0],
        "peak": peak,
        "width": chart.width,
        "line": line,
        "area": area,
    }
