"""The capacity report's tables as CSV, from the page and the API alike. Unknown is an empty cell."""

from collections.abc import Iterator
from typing import Literal, get_args

from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header
from msgspec.structs import astuple

from dashboard.exports import Cells, encoded
from jobs.capacity.energy import Energy, EnergyLine
from jobs.capacity.report import Figures, Report, report
from jobs.capacity.scope import Grouping, Scope

Table = Literal[Grouping, "day"]
TABLES: tuple[str, ...] = get_args(Table)


def rows_by(by: str, found: Report) -> list[tuple[str, Figures]]:
    if by == "day":
        return [(str(it.day), it.figures) for it in found.days]
    return [(it.key, it.figures) for it in found.lines]


def report_for(by: str, scope: Scope) -> Report:
    return report(scope, "site" if by == "day" else by)


def capacity_csv(by: str, scope: Scope) -> StreamingHttpResponse:
    rows: list[Cells] = [[key, *astuple(figures)] for key, figures in rows_by(by, report_for(by, scope))]
    return _file(f"capacity-by-{by}", scope, iter([[by, *Figures.__struct_fields__], *rows]))


def energy_csv(by: str, scope: Scope) -> StreamingHttpResponse:
    return _file(f"energy-by-{by}", scope, _energy_rows(by, report(scope, by).energy.lines))


def _energy_rows(by: str, lines: list[EnergyLine]) -> Iterator[Cells]:
    currencies = sorted({currency for line in lines for currency in line.energy.cost})
    yield [by, *Energy.__struct_fields__[:-1], *(f"cost {currency}" for currency in currencies)]
    for key, energy in lines:
        yield [key, *astuple(energy)[:-1], *map(energy.cost.get, currencies)]


def _file(title: str, scope: Scope, rows: Iterator[Cells]) -> StreamingHttpResponse:
    headers = {
        "Content-Disposition": str(content_disposition_header(True, f"{title}-{scope.first}-to-{scope.last}.csv"))
    }
    return StreamingHttpResponse(encoded(rows), content_type="text/csv; charset=utf-8", headers=headers)
