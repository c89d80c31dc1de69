"""The usage report. It does not refresh itself: figures that are being read or copied should hold still."""

import html
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date, timedelta
from operator import attrgetter
from typing import Any

from django.conf import settings
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import render
from django.urls import reverse
from django.utils import timezone
from django.utils.safestring import mark_safe

from dashboard.accounts.permissions import SignedInRequest
from dashboard.charts import usage_charts
from dashboard.exports import EACH_RUN, csv_response
from dashboard.live import Context
from dashboard.pagination import Page, flag, provider_names, whole_number
from dashboard.report_periods import given_day, period_choices
from dashboard.statements import partial_at
from dashboard.templatetags.display import DASH, gpu_hours, seconds
from fleet import catalog
from fleet.polling.freshness import freshness
from fleet.projects import project_tree
from jobs.permissions import OTHERS, Visibility, visibility_of
from jobs.usage.lines import Line
from jobs.usage.people import MAX_KEY_LENGTH
from jobs.usage.reports import Branch, NotReady, Report, depth_first, owner_report, report
from jobs.usage.selections import FILTERS, GROUPINGS, IN_TIME, BadPeriod, Selection, all_seen_names

PAGE_SIZE = 50
MAX_DAILY_BARS = 100
MOST_SUGGESTIONS = 500
LABELS = {by: by.capitalize() for by in GROUPINGS} | {"model": "GPU model", "qos": "QOS"}
LABELS |= {"tree": "Project tree", "cost_centre": "Cost centre"}
_BLANK_LABELS = {by: f"No {by}" for by in ("owner", "project", "partition")}
_BLANK_LABELS |= {"model": "Model not known", "qos": "No QOS", "tree": "No project", "cost_centre": "No cost centre"}
_DRILL_DOWN = {"provider": "project", "project": "owner", "owner": "model", "model": "owner", "month": "day"}
_DRILL_DOWN |= {"cost_centre": "project"}
_SORTS = {"key", "gpu_hours", "used_gpu_hours", "idle_gpu_hours", "energy_kwh", "jobs", "failed"}
_SORTS |= {"use_pct", "wait_p50_seconds", "wait_p95_seconds", "suspended_gpu_hours", "uncertain_gpu_hours"}


@dataclass(frozen=True)
class UsageRow:
    line: Line
    name: str
    link: str  # to the report on this row alone
    bar: tuple[int, int]  # its GPU-hours, and what they lack of the largest row's, in thousandths
    page: str = ""  # of its person or project
    branch: Branch | None = None

    @property
    def hours(self) -> str:
        line = self.line
        return gpu_hours(line.gpu_hours, 1) + "+" * bool(line.gpu_hours and (line.unknown_size_hours or line.untimed))

    @property
    def cells(self) -> list[str]:
        line = self.line
        cost = " and ".join(f"{amount:,.2f} {currency}" for currency, amount in line.cost.items())
        return [
            gpu_hours(line.used_gpu_hours, 1),
            _figure(line.use_pct, "{:.0f}%"),
            gpu_hours(line.idle_gpu_hours, 1),
            _figure(line.energy_kwh),
            cost + "+" * bool(line.unpriced_gpu_hours or line.unknown_size_hours or line.untimed) if cost else DASH,
            f"{line.jobs:,}",
            f"{line.failed:,}",
            seconds(line.wait_p50_seconds),
            seconds(line.wait_p95_seconds),
        ]


def _figure(value: float | None, form: str = "{:,.1f}") -> str:
    return DASH if value is None else form.format(value)


def usage_page(request: SignedInRequest) -> HttpResponse:
    by = request.GET["by"] if request.GET.get("by") in GROUPINGS else "owner"
    given = {name: request.GET.get(name, "")[:MAX_KEY_LENGTH] for name in ("from", "to", *FILTERS)}
    context: Context = {"by": by, "given": given, "providers": provider_names(), "zone": settings.TIME_ZONE}
    context |= {
        "labels": LABELS,
        "by_label": "Project" if by == "tree" else LABELS[by],
        "periods": period_choices(),
        "mine": flag(request, "mine"),
    }
    context["by_words"] = LABELS[by] if by in ("model", "qos") else LABELS[by].lower()
    actor = request.user.as_actor()
    seen = visibility_of(actor)
    visibility = visibility_of(actor, mine=True) if context["mine"] else seen
    context |= {"name_filters": _name_filters(given, seen), "alone": flag(request, "alone") and given["project"]}
    context |= {"leads": bool(visibility.leads), "partial_at": partial_at(visibility, given["project"])}
    try:
        selection = _selection(request)
        step = "day" if (selection.last - selection.first).days < MAX_DAILY_BARS else "month"
        found, page, most = _read(request, selection, by, step, visibility)
    except (BadPeriod, NotReady) as error:
        return render(request, "usage/report.html", context | {"problem": str(error)}, status=_status(error))
    given |= {"from": str(selection.first), "to": str(selection.last)}
    context |= {
        "selection": selection,
        "total": found.total,
        "as_of": found.as_of,
        "reaches_today": selection.last >= timezone.localdate(found.as_of),
        "filtered": any(given[name] for name in FILTERS) or visibility.only_own,
        "sources": [
            item.shown_to(admin=request.user.is_admin)
            for item in freshness()
            if selection.provider in ("", item.provider.name)
        ],
        "charts": usage_charts(selection, step, found.lines[step]),
    }
    context["page"] = replace(page, rows=_rows(request, selection, found, by, page.rows, most, seen))
    return render(request, "usage/report.html", context)


def _name_filters(given: dict[str, str], seen: Visibility) -> list[tuple[str, str, str, str]]:
    """Each one's name, label, value and the names to choose from. Those that nothing has are left out."""
    known, choices = (
        catalog.current(),
        all_seen_names("model", "partition", "qos", *([] if seen.private else ["owner"])),
    )
    projects = [project for project in project_tree().projects if not seen.private or project.key in seen.leads]
    choices["model"] = sorted({known.model(spelling).name for spelling in choices["model"]})
    choices["project"] = [project.name for project in projects]
    choices["cost_centre"] = sorted({project.cost_centre for project in projects} - {""})
    labels = LABELS | {"person": "Person"}
    return [
        (name, labels[name], given[name], _options(choices.get(name, [])[:MOST_SUGGESTIONS]))
        for name in ("owner", "person", "project", "cost_centre", "model", "partition", "qos")
        if choices.get(name) or given[name] or name in ("owner", "project", "model")
    ]


def _options(names: list[str]) -> str:
    """Several times faster than a loop in the template."""
    return mark_safe("".join(f'<option value="{html.escape(name)}">' for name in names))


def usage_file(request: SignedInRequest) -> HttpResponseBase:
    by, known = request.GET.get("by", "owner"), (*GROUPINGS, EACH_RUN)
    if by not in known:
        return HttpResponse(f"by: choose one of {', '.join(known)}.", content_type="text/plain", status=400)
    try:
        return csv_response(by, _selection(request), visibility_of(request.user.as_actor(), mine=flag(request, "mine")))
    except (BadPeriod, NotReady) as error:
        return HttpResponse(str(error), content_type="text/plain", status=_status(error))


def _status(error: Exception) -> int:
    return 503 if isinstance(error, NotReady) else 400


def _selection(request: SignedInRequest) -> Selection:
    names = {name: request.GET.get(name, "").strip()[:MAX_KEY_LENGTH] for name in FILTERS}
    return Selection.of(given_day(request, "from"), given_day(request, "to"), alone=flag(request, "alone"), **names)


def _name(line: Line) -> str | None:
    return line.key.lower() or None


def _read(
    request: SignedInRequest, selection: Selection, by: str, step: str, visibility: Visibility
) -> tuple[Report, Page[Any], float]:
    """The report, the lines to show, and the most GPU-hours that any line has."""
    sort, number = request.GET.get("sort", ""), whole_number(request.GET.get("page", "")) or 1
    if sort.removeprefix("-") not in _SORTS:
        sort = "key" if by in IN_TIME else "-gpu_hours"
    if (by, sort) == ("owner", "-gpu_hours"):
        found, count, most = owner_report(selection, step, _on_page(number), visibility)
        if found.lines[by] or not count:  # or the number is beyond the last page
            return found, Page(list[Any](found.lines[by]), number, PAGE_SIZE, count, False, sort), most
    found = report(selection, *{by, step}, visibility=visibility)
    lines = found.lines[by]
    value: Callable[[Line], Any] = _name if sort.removeprefix("-") == "key" else attrgetter(sort.removeprefix("-"))
    ordered = sorted((line for line in lines if value(line) is not None), key=value, reverse=sort.startswith("-"))
    ordered += [line for line in lines if value(line) is None]
    ordered = depth_first(ordered, found.branches) if by == "tree" else ordered
    number = min(number, max(1, -(-len(lines) // PAGE_SIZE)))
    page = Page(list[Any](ordered[_on_page(number)]), number, PAGE_SIZE, len(lines), False, sort)
    return found, page, max((line.gpu_hours or 0 for line in lines), default=0)


def _on_page(number: int) -> slice:
    return slice((number - 1) * PAGE_SIZE, number * PAGE_SIZE)


def _rows(
    request: SignedInRequest,
    selection: Selection,
    found: Report,
    by: str,
    lines: list[Line],
    most: float,
    seen: Visibility,
) -> list[UsageRow]:
    rows, tree, days = [], project_tree(), f"?from={selection.first}&to={selection.last}"
    for line in lines:
        share = round(1000 * (line.gpu_hours or 0) / (most or 1))
        name, key, page = line.key or _BLANK_LABELS.get(by, ""), line.key, ""
        project = tree.get(key) if by in ("project", "tree") else None
        if by == "owner" and (person := found.people.get(key)):
            key = person.key_for(private=seen.private)
            page = reverse("person_page", args=[key]) + days
        elif project and (not seen.private or project.key in seen.leads):
            page = reverse("project", args=[project.name]) + days
        link = _drill_down_link(
            request, selection, by, key, alone=by == "project" and bool(project and project.children)
        )
        rows.append(UsageRow(line, name, link, (share, 1000 - share), page, found.branches.get(line.key)))
    return rows


def _drill_down_link(request: SignedInRequest, selection: Selection, by: str, key: str, *, alone: bool) -> str:
    if key in ("", OTHERS):
        return ""
    query = request.GET.copy()
    for name in ("page", "sort"):
        query.pop(name, None)
    query["by"] = _DRILL_DOWN.get(by, "owner")
    if by == "day":
        query["from"] = query["to"] = key
    elif by == "month":
        first = date.fromisoformat(f"{key}-01")
        last = (first + timedelta(days=31)).replace(day=1) - timedelta(days=1)
        query["from"], query["to"] = str(max(first, selection.first)), str(min(last, selection.last))
    elif by in ("project", "tree"):
        query["project"] = key
        query.setlist("alone", ["1"] * (alone or selection.alone))
    else:
        query["person" if by == "owner" else by] = key
    return f"?{query.urlencode()}"
