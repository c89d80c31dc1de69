"""The reliability report's tables as CSV, from the page and the API alike. Unknown is an empty cell."""

from collections.abc import Iterator
from typing import Literal, get_args

from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header
from msgspec.structs import astuple

from dashboard.exports import Cells, encoded
from fleet.racks import in_natural_order
from jobs.failures.reliability.job_sizes import JobSize
from jobs.failures.reliability.report import Figures, Grouping, Report, report
from jobs.usage.selections import Selection

Table = Literal[Grouping, "cause", "job_size"]
TABLES: tuple[str, ...] = get_args(Table)
_ABOUT = {"node": ("site", "provider", "rack", "models"), "rack": ("site",), "model": ()}


def csv_response(by: str, selection: Selection) -> StreamingHttpResponse:
    name = content_disposition_header(True, f"reliability-by-{by}-{selection.first}-to-{selection.last}.csv")
    rows, headers = _rows(by, report(selection)), {"Content-Disposition": str(name)}
    return StreamingHttpResponse(encoded(rows), content_type="text/csv; charset=utf-8", headers=headers)


def _rows(by: str, found: Report) -> Iterator[Cells]:
    if by == "cause":
        yield ["cause", "whose", "failures", "lost_gpu_hours"]
        yield from map(list, found.causes)
    elif by == "job_size":
        yield [*JobSize._fields]
        yield from map(list, found.job_sizes)
    else:
        yield [by, *_ABOUT[by], *Figures.__struct_fields__]
        for line in sorted(found.lines[by], key=lambda it: (it.site, in_natural_order(it.key))):
            about = (", ".join(line.models) if name == "models" else getattr(line, name) for name in _ABOUT[by])
            yield [line.key, *about, *astuple(line.figures)]
