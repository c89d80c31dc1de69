"""The statements of a year, of a month and of a project, and closing a month."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from datetime import date, timedelta
from decimal import Decimal
from functools import wraps
from typing import Any
from urllib.parse import urlencode

from django.conf import settings
from django.contrib import messages
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.http import require_http_methods, require_safe

from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.live import Context
from dashboard.pagination import Page, whole_number
from dashboard.statements import csv_response, doubts, hours_text, job_ids, parse_month, partial_at, seen_by
from dashboard.templatetags.display import DASH
from fleet.actions.targets import Invalid, Refusal
from fleet.db import fingerprint
from fleet.projects import project_tree
from jobs.permissions import OTHERS, Visibility
from jobs.usage import statements
from jobs.usage.models import Statement, StatementLine
from jobs.usage.periods import EARLIEST, LATEST, moment_of
from jobs.usage.reports import NotReady, report
from jobs.usage.selections import Selection
from jobs.usage.statements import NOT_BILLED, SITE, Item, Subject, cost_of, month_after, place_of

PAGE_SIZE = 50
MAX_NAME_LENGTH = 255
_NOT_BILLED = dict(
    zip(NOT_BILLED, ("GPU-hours suspended", "GPU-hours uncertain", "hours on an unknown number of GPUs"), strict=True)
)

View = Callable[..., HttpResponseBase]


def _explained(view: View) -> View:
    """Hands the view its month as a date, and turns a refusal into a page."""

    @wraps(view)
    def answer(request: SignedInRequest, **arguments: Any) -> HttpResponseBase:
        try:
            if "month" in arguments:
                arguments["month"] = parse_month(arguments["month"])
            return view(request, **arguments)
        except (Refusal, NotReady) as error:
            status = 404 if isinstance(error, Invalid) else getattr(error, "status", 503)
            return render(request, "statements/problem.html", {"problem": str(error)}, status=status)

    return answer


@require_safe
@_explained
def statement_list(request: SignedInRequest) -> HttpResponse:
    seen, current = seen_by(request.user.as_actor()), statements.open_month()
    closed = {statement.month: statement for statement in Statement.objects.all()}
    used = report(Selection(EARLIEST, timezone.localdate()), "month", visibility=seen).lines["month"]
    months = sorted({current, *closed, *(parse_month(line.key) for line in used)}, reverse=True)
    number = min(whole_number(request.GET.get("page", "")) or 1, -(-len(months) // 12))
    shown = statements.lines_in(months[(number - 1) * 12 : number * 12], seen, SITE)
    rows: list[Any] = [_about(month, closed.get(month)) | _sums(lines) for month, lines in shown.items()]
    context = {"page": Page(rows, number, 12, len(months), False, ""), "open_month": current} | _coverage(seen)
    return render(request, "statements/list.html", context)


@require_safe
@_explained
def month_page(request: SignedInRequest, month: date) -> HttpResponse:
    seen = seen_by(request.user.as_actor())
    lines = statements.lines_of(month, seen)
    context = _statement(month, lines) | _coverage(seen) | _summaries(month, lines, seen)
    earlier, later = (month - timedelta(days=1)).replace(day=1), month_after(month)
    context["earlier"] = earlier if earlier >= EARLIEST else None
    context["later"] = later if later <= min(LATEST, context["open_month"]) else None
    return render(request, "statements/month.html", context)


@require_safe
@_explained
def project_page(request: SignedInRequest, month: date) -> HttpResponse:
    """The project is a parameter, since its name can be any text. `month` and `currency` pick one line's jobs."""
    seen, subject = seen_by(request.user.as_actor()), _subject(request)
    if subject.project is None and subject != SITE:
        return _rolled_up_page(request, month, seen, subject)
    subject = Subject(project := subject.project or "")
    lines = statements.lines_of(month, seen, subject)
    of, currency = parse_month(request.GET.get("month") or f"{month:%Y-%m}"), request.GET.get("currency")
    if "month" not in request.GET and lines:
        of = lines[0].month
    items = statements.items_of(month, seen, subject) if lines else ()
    chosen = [item for item in items if item.month == of and currency in (None, item.currency)]
    chosen.sort(key=lambda item: (-abs(item.cost), -abs(item.gpu_hours), item.attempt))
    number = min(whole_number(request.GET.get("page", "")) or 1, max(1, -(-len(chosen) // PAGE_SIZE)))
    shown = chosen[(number - 1) * PAGE_SIZE : number * PAGE_SIZE]
    ids = job_ids(shown)
    rows: list[Any] = [_job(item, ids.get(item.attempt), adjustment=of != month) for item in shown]
    context = (
        _statement(month, lines)
        | _coverage(seen, project)
        | {
            "project": lines[0].project if lines else project,
            "place": lines[0] if lines else None,
            "query": urlencode({"project": project}),
            "of": of,
            "currency": currency,
            "page": Page(rows, number, PAGE_SIZE, len(chosen), False, ""),
        }
    )
    return render(request, "statements/project.html", context)


def _rolled_up_page(request: SignedInRequest, month: date, seen: Visibility, subject: Subject) -> HttpResponse:
    lines, tree = statements.lines_of(month, seen, subject), project_tree()
    names = (name for line in lines for name in place_of(line, tree) if name.casefold() == subject.tree.casefold())
    project = tree.get(subject.tree) if lines else None
    context = _statement(month, lines) | _coverage(seen, subject.tree) | _summaries(month, lines, seen)
    context |= {
        "subject": subject,
        "name": next(names, project.name if project else subject.tree),
        "query": urlencode({name: value for name, value in asdict(subject).items() if value != getattr(SITE, name)}),
        "some_left": any(not row["link"] for row in context["rows"]),
    }
    return render(request, "statements/rolled_up.html", context)


@require_safe
@_explained
def statement_file(request: SignedInRequest, month: date, jobs: bool) -> HttpResponseBase:
    return csv_response(request.user.as_actor(), month, _subject(request), jobs=jobs)


@require_http_methods(["GET", "HEAD", "POST"])
@_explained
def close_month(request: SignedInRequest, month: date) -> HttpResponse:
    require_admin(request)
    statements.check_closable(month, request.user.as_actor())
    lines = statements.lines_to_close(month)
    figures = [
        str((it.month, it.project.casefold(), it.gpu_hours, it.cost, it.currency, it.within, it.cost_centre))
        for it in lines
    ]
    reviewed = str(fingerprint(figures))
    if request.method == "POST" and request.POST.get("reviewed", reviewed) == reviewed:
        statements.close(month, request.user.as_actor())
        messages.success(request, f"{month:%B %Y} is closed.")
        return redirect("statement", f"{month:%Y-%m}")
    context = _statement(month, lines)
    context.update(doubts=doubts(month, lines), reviewed=reviewed, changed=request.method == "POST")
    for row in context["rows"]:
        if row["adjusts"]:  # its jobs are still under the open month
            row["link"] = _link(context["open_month"], row["line"])
    return render(request, "statements/close.html", context)


def _subject(request: SignedInRequest) -> Subject:
    given = {name: request.GET[name][:MAX_NAME_LENGTH] for name in asdict(SITE) if name in request.GET}
    return Subject(**given)


def _coverage(seen: Visibility, name: str = "") -> Context:
    """What it leaves out, and the page of the project that it is about."""
    project = project_tree().get(name)
    known = project and (not seen.private or project.key in seen.leads)
    return {"leads": bool(seen.leads), "partial_at": partial_at(seen, name), "its_project": project if known else None}


def _summaries(month: date, lines: list[StatementLine], seen: Visibility) -> Context:
    """By cost centre, and for each project that is more than one name, in the order of the tree."""
    tree, address = project_tree(), reverse("project_statement", args=[f"{month:%Y-%m}"])
    centres, branches = defaultdict(list), defaultdict(list)
    for line in lines:
        centres[line.cost_centre.casefold()].append(line)
        path = [name for name in place_of(line, tree) if not seen.private or name.casefold() in seen.leads][::-1]
        for depth in range(len(path)):
            branches[tuple(path[: depth + 1])].append(line)

    def row(name: str, some: list[StatementLine], depth: int = 0, **query: str) -> Context:
        return _sums(some) | {"name": name, "depth": depth, "link": f"{address}?{urlencode(query)}"}

    in_order = sorted(branches.items(), key=lambda item: [name.casefold() for name in item[0]])
    return {
        "centres": [
            row(some[0].cost_centre, some, cost_centre=some[0].cost_centre)
            for _, some in sorted(centres.items(), key=lambda item: (not item[0], item[0]))
            if any(centres)
        ],
        "branches": [
            row(path[-1], some, len(path) - 1, tree=path[-1])
            for path, some in in_order
            if any(line.project.casefold() != path[-1].casefold() for line in some)
        ],
        "as_they_stand": any(line.within is None for line in lines),
    }


def _about(month: date, closed: Statement | None) -> Context:
    after = month_after(month)
    return {
        "month": month,
        "slug": f"{month:%Y-%m}",
        "last_day": after - timedelta(days=1),
        "closed": closed,
        "ended": after <= timezone.localdate(),
        "zone": closed.time_zone if closed else settings.TIME_ZONE,
    }


def _sums(lines: list[StatementLine], sign: str = "") -> Context:
    return {
        "hours": hours_text(sum((line.gpu_hours for line in lines), Decimal()), sign),
        "costs": [_money(cost, currency, sign) for currency, cost in cost_of(lines).items()],
        "projects": len({line.project.casefold() for line in lines}),
        "count": len(lines),
    }


def _statement(month: date, lines: list[StatementLine]) -> Context:
    own, adjustments = [line for line in lines if line.month == month], [line for line in lines if line.month != month]
    apart = {label: sum(getattr(line, name) for line in own) for name, label in _NOT_BILLED.items()}
    unpriced = sum(line.gpu_hours for line in own if not line.currency)
    return _about(month, Statement.objects.filter(month=month).first()) | {
        "open_month": statements.open_month(),
        "rows": [_row(month, line) for line in lines],
        "with_centres": any(line.cost_centre for line in lines),
        "own": _sums(own),
        "adjustments": _sums(adjustments, "+"),
        "total": _sums(lines),
        "unpriced": unpriced and hours_text(unpriced),
        "not_billed": {label: hours_text(hours) for label, hours in apart.items() if hours},
    }


def _row(month: date, line: StatementLine) -> Context:
    sign = "" if line.month == month else "+"
    return {
        "line": line,
        "adjusts": bool(sign),
        "link": "" if line.project == OTHERS and line.within == [] else _link(month, line),
        "joined_to": line.belongs_to if line.belongs_to.casefold() != line.project.casefold() else "",
        "hours": hours_text(line.gpu_hours, sign),
        "cost": _money(line.cost, line.currency, sign),
        "not_billed": _not_billed([getattr(line, name) for name in NOT_BILLED]),
    }


def _link(month: date, line: StatementLine) -> str:
    query = {"project": line.project, "month": f"{line.month:%Y-%m}", "currency": line.currency}
    return f"{reverse('project_statement', args=[f'{month:%Y-%m}'])}?{urlencode(query)}"


def _job(item: Item, job_id: int | None, *, adjustment: bool) -> Context:
    sign = "+" * adjustment
    figures = {"before": item.before, "after": item.after, "billed": (item.gpu_hours, item.cost)}
    return {
        "item": item,
        "job_id": job_id,
        "started": moment_of(item.started) if item.started else None,
        "not_billed": _not_billed(item.not_billed),
    } | {
        name: (hours_text(hours, sign * (name == "billed")), _money(cost, item.currency, sign * (name == "billed")))
        for name, (hours, cost) in figures.items()
    }


def _not_billed(figures: list[Any]) -> str:
    named = zip(("suspended", "uncertain", "of unknown size"), figures, strict=True)
    return ", ".join(f"{hours_text(hours)} {label}" for label, hours in named if hours)


def _money(cost: float | Decimal, currency: str, sign: str = "") -> str:
    rounded = statements.rounded(float(cost), statements.CENT) if isinstance(cost, float | int) else cost
    return f"{rounded:{sign if rounded else ''},.2f} {currency}".strip() if currency or cost else DASH
