"""Usage as CSV for spreadsheets, from the page and the API alike. Unknown is an empty cell."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import islice
from zoneinfo import ZoneInfo

from django.conf import settings
from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header

from fleet import catalog
from jobs.permissions import Visibility
from jobs.usage.lines import FIGURES, Line
from jobs.usage.periods import moment_of
from jobs.usage.reports import Report, itemised, report
from jobs.usage.runs import Run
from jobs.usage.selections import Selection
from jobs.usage.totals import wait_of

EACH_RUN = "run"
Cells = list[str | int | float | None]

# New columns come last, so that a spreadsheet finds the others where they were.
_APART = ["suspended_gpu_hours", "uncertain_gpu_hours"]
_FIGURES = [name for name in FIGURES if name not in ("cost", "misdated", *_APART)]
_ABOUT_RUNS = ["provider", "job", "name", "owner", "project", "model", "outcome", "tasks"]
_TIMES = ["queued_at", "started_at", "until"]
_RUN_FIGURES = [name for name in _FIGURES if name.endswith(("_hours", "_kwh"))]
_MORE_ABOUT_RUNS = ["partition", "qos"]
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # with their full-width forms
_ROWS_AT_ONCE = 500


def csv_response(by: str, selection: Selection, visibility: Visibility) -> StreamingHttpResponse:
    if by == EACH_RUN:
        rows = _runs(itemised(selection, visibility))
    else:
        rows = _groups(by, report(selection, by, visibility=visibility))
    name = content_disposition_header(True, f"usage-by-{by}-{selection.first}-to-{selection.last}.csv")
    headers = {"Content-Disposition": str(name)}
    return StreamingHttpResponse(encoded(rows), content_type="text/csv; charset=utf-8", headers=headers)


def _groups(by: str, found: Report) -> Iterator[Cells]:
    lines, more = found.lines[by], ["parent", "depth", "own_gpu_hours"] if by == "tree" else []
    currencies = sorted({currency for line in lines for currency in line.cost})
    yield [by, *_FIGURES, *(f"cost {currency}".strip() for currency in currencies), *_APART, *more]
    for line in lines:
        figures = [*(getattr(line, name) for name in _FIGURES), *map(line.cost.get, currencies), *_apart(line)]
        yield [line.key, *figures, *(getattr(found.branches[line.key], name) for name in more)]


def _runs(runs: Iterable[tuple[Run, str, Line]]) -> Iterator[Cells]:
    zone, known = ZoneInfo(settings.TIME_ZONE), catalog.current()
    yield [*_ABOUT_RUNS, *_TIMES, "wait_seconds", *_RUN_FIGURES, "cost", "currency", *_MORE_ABOUT_RUNS, *_APART]
    for run, provider, line in runs:
        about: Cells = [
            provider,
            run.label,
            run.name,
            run.owner,
            run.project,
            known.model(run.model).name,
            run.outcome,
            run.tasks,
        ]
        times = (run.queued, None, None) if run.untimed and not run.intervals else (run.queued, run.started, run.until)
        figures: Cells = [at and f"{moment_of(at).astimezone(zone):%Y-%m-%d %H:%M:%S}" for at in times]
        figures += [wait_of(run, run.until or 0), *(getattr(line, name) for name in _RUN_FIGURES)]
        apart = _apart(line)
        for currency in line.cost or [""]:
            yield [*about, *figures, line.cost.get(currency), currency, run.partition, run.qos, *apart]
            figures, apart = [None] * len(figures), [None] * len(apart)  # a second currency takes a row of its own


def _apart(line: Line) -> Cells:
    return [getattr(line, name) for name in _APART]


def encoded(rows: Iterator[Cells]) -> Iterator[bytes]:
    yield "\N{BYTE ORDER MARK}".encode()  # without it, Excel does not take the file for UTF-8
    while some := list(islice(rows, _ROWS_AT_ONCE)):
        text = io.StringIO()
        # Quoting all text keeps a name whole where a spreadsheet splits at semicolons or tabs too.
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows([map(_cell, row) for row in some])
        yield text.getvalue().encode()


def _cell(value: str | int | float | None) -> str | int | float | None:
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(_FORMULA_STARTS) or value[:1] in ("\t", "\r") else value
    return round(value, 6) if isinstance(value, float) else value
