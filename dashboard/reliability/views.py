"""The reliability report and a node's record. Neither refreshes itself: what is being read or copied holds still."""

import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from operator import attrgetter
from typing import Any, NamedTuple
from urllib.parse import urlencode

from django.conf import settings
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse
from django.utils import timezone
from django.utils.cache import patch_vary_headers

from dashboard.accounts.permissions import SignedInRequest
from dashboard.live import Context
from dashboard.pagination import Page, parameters, provider_names, whole_number
from dashboard.reliability.files import TABLES, csv_response
from dashboard.reliability.ticket import ticket_text
from dashboard.report_periods import given_day, period_choices
from dashboard.templatetags.display import DASH
from fleet.models import Node
from fleet.polling.freshness import freshness
from fleet.providers.utils.text import duration
from fleet.racks import in_natural_order
from jobs.failures.kinds import Whose
from jobs.failures.reliability.job_sizes import FEWEST_FAILURES, JobSize
from jobs.failures.reliability.node_record import node_record
from jobs.failures.reliability.report import GROUPINGS, Cause, Line, Report, report
from jobs.failures.suspects.models import current_suspects
from jobs.usage.periods import EARLIEST
from jobs.usage.selections import BadPeriod, Selection

PAGE_SIZE = 20
USUAL_PERIOD = timedelta(days=29)
MOST_SUSPECTS = 5
BAR = 1000  # the width of a bar, in its own units
LABELS = {"model": "GPU model", "rack": "Rack", "node": "Node"}
_BLANK_LABELS = {"model": "No known model", "rack": "No rack", "node": "No known node"}
_SORTS = {"key", "availability_pct", "outages", "median_repair_hours", "down_gpu_hours", "lost_gpu_hours"}
_SORTS |= {"planned_gpu_hours", "unknown_gpu_hours"}
_OWNERS = {Whose.SITE: "The site's", Whose.JOB: "The job's", "": "Whose is not known"}


class Row(NamedTuple):
    line: Line
    name: str
    link: str
    suspect: bool = False

    @property
    def availability(self) -> str:
        return _percent(self.line.figures.availability_pct)

    @property
    def repair(self) -> str:
        return _length(self.line.figures.median_repair_hours)

    @property
    def mean_repair(self) -> str:
        return _length(self.line.figures.mean_repair_hours)


def _percent(value: float | None) -> str:
    """Rounded down, so that only a time without any outage reads 100%."""
    return DASH if value is None else "100%" if value == 100 else f"{math.floor(round(value * 100, 6)) / 100:.2f}%"


def _length(hours: float | None) -> str:
    return DASH if hours is None else duration(hours * 3600)


def _estimate(hours: float | None) -> str:
    """No finer than such a figure can be known."""
    if hours is None or hours < 1:
        return _length(hours)
    amount, unit = (hours, "h") if hours < 48 else (hours / 24, "d")
    return f"{amount:,.{int(amount < 10)}f} {unit}"


def reliability_page(request: SignedInRequest) -> HttpResponse:
    given = parameters(request, "from", "to", "provider", "site", "rack", "model")
    by = request.GET["by"] if request.GET.get("by") in GROUPINGS else "model"
    context: Context = {"given": given, "by": by, "labels": LABELS, "by_label": LABELS[by], "zone": settings.TIME_ZONE}
    context |= {"providers": provider_names(), "periods": period_choices()}
    try:
        selection = _selection(request)
    except BadPeriod as error:
        return render(request, "reliability/report.html", context | {"problem": str(error)}, status=400)
    found = report(selection)
    given |= {"from": str(selection.first), "to": str(selection.last)}
    suspects = [it for it in current_suspects().values() if selection.provider in ("", it.node.provider.name)]
    sources = [it for it in freshness() if selection.provider in ("", it.provider.name)]
    context |= {
        "selection": selection,
        "report": found,
        "total": Row(Line("", found.total), "Total", ""),
        "down_days": found.total.down_hours / 24,
        "reaches_today": selection.last >= timezone.localdate(found.as_of),
        "sources": [item.shown_to(admin=request.user.is_admin) for item in sources],
        "suspects": suspects[:MOST_SUSPECTS],
        "suspect_count": len(suspects),
        "failures": sum(cause.failures for cause in found.causes),
        "owners": _by_owner(found.causes),
        "sizes": _sizes(found.job_sizes),
        "fewest_failures": FEWEST_FAILURES,
        "longest": [(it, _length(it.outage.hours)) for it in found.longest_outages],
    }
    return render(request, "reliability/report.html", context | _table(request, found, by, given))


def reliability_file(request: SignedInRequest) -> HttpResponseBase:
    if (by := request.GET.get("by", "node")) not in TABLES:
        return HttpResponse(f"by: choose one of {', '.join(TABLES)}.", content_type="text/plain", status=400)
    try:
        return csv_response(by, _selection(request))
    except BadPeriod as error:
        return HttpResponse(str(error), content_type="text/plain", status=400)


def _selection(request: SignedInRequest) -> Selection:
    """By default the last 30 days: outages are too rare for a month that has just begun."""
    first, last = given_day(request, "from"), given_day(request, "to")
    if first is None:
        first = max(last or timezone.localdate(), EARLIEST + USUAL_PERIOD) - USUAL_PERIOD
    return Selection.of(first, last, **parameters(request, "provider"))


def _table(request: SignedInRequest, found: Report, by: str, given: dict[str, str]) -> Context:
    lines, within = found.lines[by], by == "node" and (given["rack"] or given["model"])
    if within:
        lines = [it for it in lines if given["model"] in ("", *it.models) and given["rack"] in ("", it.rack)]
        lines = [it for it in lines if given["site"] in ("", it.site)]
    sort = request.GET.get("sort", "")
    sort = sort if sort.removeprefix("-") in _SORTS else "-down_gpu_hours"
    column = sort.removeprefix("-")
    value: Callable[[Line], Any] = _name if column == "key" else attrgetter(f"figures.{column}")
    lines = sorted(lines, key=lambda it: (-(it.figures.lost_gpu_hours or 0), in_natural_order(it.key)))  # for ties
    ordered = sorted((it for it in lines if value(it) is not None), key=value, reverse=sort.startswith("-"))
    ordered += [it for it in lines if value(it) is None]
    number = min(whole_number(request.GET.get("page", "")) or 1, max(1, -(-len(lines) // PAGE_SIZE)))
    suspects = current_suspects()
    rows: list[Any] = [
        Row(line, line.key or _BLANK_LABELS[by], _link(line, by, given), line.node_id in suspects)
        for line in ordered[(number - 1) * PAGE_SIZE : number * PAGE_SIZE]
    ]
    several_sites = len({line.site for line in lines} - {""}) > 1
    page = Page(rows, number, PAGE_SIZE, len(lines), False, sort)
    return {"page": page, "within": within, "several_sites": several_sites}


def _name(line: Line) -> str | None:
    return in_natural_order(line.key) or None


def _link(line: Line, by: str, given: dict[str, str]) -> str:
    """To a node's record, or to the nodes of a rack or a model."""
    if by == "node":
        return f"{reverse('node', args=[line.node_id])}#record" if line.node_id else ""
    query = {name: given[name] for name in ("from", "to", "provider")} | {"by": "node", by: line.key, "site": line.site}
    chosen = urlencode({name: text for name, text in query.items() if text})
    return f"?{chosen}#availability" if line.key and line.figures.nodes else ""


def _by_owner(causes: Sequence[Cause]) -> list[Context]:
    """Each cause has its share of all the hours, and a bar beside the costliest."""
    whole, most = sum(it.lost_gpu_hours for it in causes), max((it.lost_gpu_hours for it in causes), default=0)
    groups = []
    for whose, title in _OWNERS.items():
        own = [it for it in causes if it.whose == whose]
        bars = [round(BAR * it.lost_gpu_hours / (most or 1)) for it in own]
        hours = sum(it.lost_gpu_hours for it in own)
        group = {"whose": whose or "nobody", "title": title, "failures": sum(it.failures for it in own)}
        group |= {"gpu_hours": hours, "share": 100 * hours / whole if whole else None}
        group["causes"] = [(it, bar, BAR - bar) for it, bar in zip(own, bars, strict=True)]
        groups += [group] if own else []
    return groups


def _sizes(sizes: Sequence[JobSize]) -> list[Context]:
    """The ranges are drawn on one logarithmic scale."""
    ends = [math.log(end) for it in sizes if it.high_hours for end in (it.low_hours, it.high_hours)]

    def place(hours: float) -> int:
        return round(BAR * (math.log(hours) - min(ends)) / (max(ends) - min(ends)))

    rows = []
    for size in sizes:
        row: Context = {
            name: _estimate(getattr(size, f"{name}_hours")) for name in ("mttf", "low", "high", "projected")
        }
        if size.mttf_hours and size.high_hours:
            low = place(size.low_hours)
            row["bar"] = {"low": low, "width": place(size.high_hours) - low, "mean": place(size.mttf_hours)}
        rows.append(row | {"size": size})
    return rows


def record_page(request: SignedInRequest, pk: int) -> HttpResponse:
    """The node's page asks for it once it is scrolled to, so that no refresh pays for it."""
    record = node_record(get_object_or_404(Node.objects.select_related("provider", "machine"), pk=pk))
    template = "reliability/record_text.html" if request.headers.get("HX-Request") else "reliability/record_page.html"
    response = render(request, template, {"record": record, "text": ticket_text(record)})
    patch_vary_headers(response, ["HX-Request"])
    return response
