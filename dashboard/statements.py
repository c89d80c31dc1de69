"""What the pages, the CSV files and the API of statements share."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

from django.conf import settings
from django.http import StreamingHttpResponse
from django.utils import timezone
from django.utils.http import content_disposition_header
from django.utils.text import slugify

from dashboard.exports import encoded
from fleet.actions.targets import Invalid
from fleet.models import Provider
from fleet.permissions import Actor
from fleet.polling.freshness import freshness
from fleet.projects import project_tree
from jobs.models import Attempt
from jobs.permissions import OTHERS, Visibility, visibility_of
from jobs.usage.models import Statement, StatementLine
from jobs.usage.periods import EARLIEST, LATEST, moment_of
from jobs.usage.statements import NOT_BILLED, SITE, Item, Subject, items_of, lines_of, month_after

Fields = dict[str, Any]

_LINE_COLUMNS = ["project", "adjusts", "gpu_hours", "cost", "currency", "unpriced_gpu_hours", *NOT_BILLED]
_JOB_COLUMNS = ["project", "adjusts", "provider", "job", "name", "owner", "model", "started_at", "until"]
_JOB_COLUMNS += ["gpu_hours", "cost", "currency", "gpu_hours_before", "cost_before", "gpu_hours_after", "cost_after"]
_JOB_COLUMNS += NOT_BILLED
_PLACE = ("belongs_to", "cost_centre")  # last, so that a spreadsheet finds the other columns where they were


def parse_month(text: str) -> date:
    if re.fullmatch(r"[0-9]{4}-(0[1-9]|1[0-2])", text) and EARLIEST.year <= int(text[:4]) <= LATEST.year:
        return date.fromisoformat(f"{text}-01")
    raise Invalid(f"{text[:40]!r} is not a month between {EARLIEST.year} and {LATEST.year}. Write it as 2025-01.")


def seen_by(actor: Actor) -> Visibility:
    """Other people's runs are left out altogether: even a nameless total would tell what they spent."""
    return replace(visibility_of(actor), only_own=not actor.sees_everyone)


def partial_at(visibility: Visibility, name: str = "") -> list[str]:
    """The providers to whose part of some project, or of the one that is named, a coordinator is limited."""
    tree = project_tree()
    projects = [project for key in visibility.partly if (project := tree.get(key))]
    projects = [project for project in projects if not name or tree.get(name) in [*project.line()]]
    ids = {provider_id for project in projects for provider_id, _ in project.reach & visibility.led}
    return sorted(Provider.objects.filter(pk__in=ids).values_list("name", flat=True)) if ids else []


def visible_lines(actor: Actor, month: date, subject: Subject = SITE) -> list[StatementLine]:
    return lines_of(month, seen_by(actor), subject)


def job_ids(items: Sequence[Item]) -> dict[int, int]:
    """By attempt, for the jobs that are not pruned yet."""
    return dict(Attempt.objects.filter(pk__in=[item.attempt for item in items]).values_list("pk", "job_id"))


def doubts(month: date, lines: list[StatementLine]) -> list[str]:
    """What an admin should know before closing the month."""
    own = [line_fields(month, line) for line in lines if line.month == month]
    found = [
        text.format(hours_text(hours))
        for name, text in (
            ("unpriced_gpu_hours", "{} GPU-hours have no price, so nothing is charged for them."),
            ("uncertain_gpu_hours", "{} GPU-hours are uncertain, because nobody saw them, and are not billed."),
            ("unknown_size_hours", "{} hours ran on an unknown number of GPUs, and are not billed."),
        )
        if (hours := sum(line[name] for line in own))
    ]
    end = datetime.combine(month_after(month), time(), timezone.get_default_timezone()).timestamp()
    for source in freshness():
        history = next((feed for feed in source.feeds if feed.name == "history" and feed.offered), None)
        if source.stale:
            found.append(f"{source.provider.name} is stale, so some of its jobs may be missing. {source.why_stale}")
        elif history and (not history.succeeded_at or source.provider.facts.get("history_until", end) < end):
            found.append(f"The history of {source.provider.name} is not yet imported up to the end of the month.")
    return found


def hours_text(hours: float | Decimal, sign: str = "") -> str:
    """To two places, or to four where it would look like nothing."""
    return format(hours, f"{sign if hours else ''},.{4 if 0 < abs(float(hours)) < 0.005 else 2}f")


def line_fields(month: date, line: StatementLine) -> Fields:
    fields = {name: getattr(line, name) for name in ("project", "gpu_hours", "cost", "currency", *NOT_BILLED, *_PLACE)}
    return fields | {"adjusts": _adjusts(month, line), "unpriced_gpu_hours": 0 if line.currency else line.gpu_hours}


def item_fields(month: date, item: Item) -> Fields:
    fields = {
        name: getattr(item, name) for name in ("project", "provider", "job", "name", "owner", "model", "currency")
    }
    figures = {"gpu_hours": item.gpu_hours, "cost": item.cost, **dict(zip(NOT_BILLED, item.not_billed, strict=True))}
    figures |= zip(("gpu_hours_before", "cost_before"), item.before, strict=True)
    figures |= zip(("gpu_hours_after", "cost_after"), item.after, strict=True)
    times = {name: moment_of(at) if at else None for name, at in (("started_at", item.started), ("until", item.until))}
    rounded = {name: Decimal(f"{value:.6f}") + 0 if value else 0 for name, value in figures.items()}
    return fields | times | rounded | {"adjusts": _adjusts(month, item)}


def placed(month: date, rows: Iterable[Fields], lines: Iterable[StatementLine]) -> Iterator[Fields]:
    """Gives the rows of jobs the project and the cost centre of their lines."""
    places = {
        (it.project.casefold(), _adjusts(month, it)): {name: getattr(it, name) for name in _PLACE} for it in lines
    }
    return (row | places.get((row["project"].casefold(), row["adjusts"]), dict.fromkeys(_PLACE, "")) for row in rows)


def _adjusts(month: date, row: Item | StatementLine) -> str | None:
    return None if row.month == month else f"{row.month:%Y-%m}"


def csv_response(actor: Actor, month: date, subject: Subject, *, jobs: bool) -> StreamingHttpResponse:
    statement, lines = Statement.objects.filter(month=month).first(), visible_lines(actor, month, subject)
    rows: Iterable[Fields] = [line_fields(month, line) for line in lines]
    if jobs:
        zone = ZoneInfo(statement.time_zone if statement else settings.TIME_ZONE)
        at_rest = month_after(month) <= timezone.localdate()  # or live jobs would have grown since the lines were read
        items = list(items_of(month, seen_by(actor), subject))
        rows = placed(month, _job_rows(month, items, list(rows) if at_rest else [], zone), lines)
    columns, status = [*(_JOB_COLUMNS if jobs else _LINE_COLUMNS), *_PLACE], "closed" if statement else "draft"

    def cells() -> Iterator[list[Any]]:
        yield ["month", "status", *columns]
        yield from ([f"{month:%Y-%m}", status, *map(row.get, columns)] for row in rows)

    about = subject.project or subject.tree or subject.cost_centre or ""
    whose = "" if subject == SITE else slugify(about)[:60] or "project"
    name = "-".join(filter(None, [f"statement-{month:%Y-%m}", whose, "jobs" * jobs, "" if statement else "draft"]))
    headers = {"Content-Disposition": str(content_disposition_header(True, f"{name}.csv"))}
    return StreamingHttpResponse(encoded(cells()), content_type="text/csv; charset=utf-8", headers=headers)


def _job_rows(month: date, items: list[Item], lines: list[Fields], zone: ZoneInfo) -> Iterator[Fields]:
    """A last row for each line holds what rounding it added, so that the costs add up to the statement's."""
    listed: dict[tuple[str, ...], Decimal] = defaultdict(Decimal)
    for item in items:
        row = item_fields(month, item)
        listed[item.project.casefold(), row["adjusts"], item.currency] += row["cost"]
        times = ("started_at", "until")
        yield row | {name: f"{row[name].astimezone(zone):%Y-%m-%d %H:%M:%S}" for name in times if row[name]}
    for line in lines if items else ():
        if rest := line["cost"] - listed[line["project"].casefold(), line["adjusts"], line["currency"]]:
            named = {"name": "Projects that have left" if line["project"] == OTHERS else "Rounding", "cost": rest}
            yield {name: line[name] for name in ("project", "adjusts", "currency")} | named
