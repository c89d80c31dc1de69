"""Use over 24 hours: the GPUs that jobs held, and how hard the measured ones worked."""

import math
import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import accumulate
from typing import NamedTuple

from django.core.cache import cache
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.db.models.functions import Coalesce

from dashboard.pages.charts import Chart, svg_path
from dashboard.pages.live import Context
from dashboard.wall.scope import Scope
from fleet.metrics.columns import FleetColumn
from fleet.metrics.lines import Line, Points, Window, averaged
from fleet.models import Series
from fleet.providers.reports import LIVE_STATES
from jobs.models import Allocation, Attempt, Job
from jobs.store.sizes import UNTIL_IT_RUNS
from jobs.usage.days import milliseconds
from jobs.usage.holding import spans_of
from jobs.usage.models import Resize
from jobs.usage.runs import holds_of, resizes_of

DAY = 86_400
KEPT_SECONDS = 60
_USE_COLUMNS = (FleetColumn.UTIL_PCT, FleetColumn.MEASURED_GPUS)


class Stretch(NamedTuple):
    start: float  # epoch seconds
    end: float
    gpus: int
    provider: int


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
    stretches: list[Stretch] = []
    for recent in (Q(state__in=LIVE_STATES), Q(ended_at__gt=start) & ~Q(state__in=LIVE_STATES)):  # one index each
        jobs = Job.objects.filter(recent, provider__in=scope.names)
        counted = Q(covered=False)
        if not scope.everything:  # the job that covers a server may not be shown
            shown = Job.objects.filter(provider__in=scope.names, front__isnull=False)
            counted |= ~Q(job__in=shown.values("front"))
        stretches += _stretches(Attempt.objects.filter(counted, job__in=jobs.values("pk"), started_at__isnull=False))
    if not stretches:
        return []

    def position(moment: float) -> int:
        """Of the first point at or after it. The last point is now."""
        last = window.count - (moment <= now)
        return max(0, min(last, math.ceil((moment - window.start) / window.step)))

    changes = [0] * (window.count + 1)
    for began, end, gpus, _ in stretches:
        first = position(began)
        changes[first] += gpus
        changes[max(first, position(end))] -= gpus
    holders = {item.provider for item in stretches} & scope.stale
    lost = [position(item.as_of.timestamp()) for item in scope.sources if item.as_of and item.provider.pk in holders]
    known = range(position(min(item.start for item in stretches)), min(lost, default=window.count))
    return [held if at in known else None for at, held in enumerate(accumulate(changes[:-1]))]


def _stretches(attempts: QuerySet[Attempt]) -> Iterator[Stretch]:
    """A run that changed size is cut as it is for billing. Most never did, and their allocations need not be read."""
    let_go = Q(ended_at__lt=Coalesce(OuterRef("ended_at"), UNTIL_IT_RUNS))
    resized = Exists(Resize.objects.filter(attempt=OuterRef("pk")))
    changed = resized | Exists(Allocation.objects.filter(let_go, attempt=OuterRef("pk")))
    columns = ("pk", "started_at", Coalesce("ended_at", "job__ended_at"), "gpus", "job__provider", "changed")
    rows = list(attempts.annotate(changed=changed).values_list(*columns))
    holds, resizes = {}, {}
    if any(row[-1] for row in rows):
        holds, resizes = holds_of(attempts.filter(changed)), resizes_of(attempts.filter(changed))
    for pk, started, ended, gpus, provider, has_changed in rows:
        ended = ended or UNTIL_IT_RUNS
        if has_changed:
            spans = spans_of(
                milliseconds(started), milliseconds(ended), "", gpus, holds.get(pk, ()), resizes.get(pk, ())
            )
            yield from (Stretch(span.start / 1000, span.end / 1000, span.gpus, provider) for span in spans if span.gpus)
        elif gpus:
            yield Stretch(started.timestamp(), ended.timestamp(), gpus, provider)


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
