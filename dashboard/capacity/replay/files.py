"""A replay's result as CSV: one figure in each row, as it happened, as replayed, and with the change."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import product

from django.http import StreamingHttpResponse
from django.utils import timezone
from django.utils.http import content_disposition_header

from dashboard.capacity.replay.wording import FIGURES, policy_text, size_text, summary
from dashboard.exports import Cells, encoded
from fleet.actions.targets import Refusal
from jobs.capacity.replay.models import Replay
from jobs.capacity.replay.results import Answer, Match, Result, Shift

_COLUMNS = ("jobs", "happened", "replayed", "changed_low", "changed_high", "text")
_OF_OUTCOME = ("gave_up", "still_waiting", "installed_gpu_hours", "gpu_hours", "use_pct")


def csv_response(replay: Replay) -> StreamingHttpResponse:
    if not replay.result:
        raise Refusal(f"This replay has no result: it is {replay.state}.")
    name = content_disposition_header(True, f"what-if-{replay.pk}-{replay.first_day}-to-{replay.last_day}.csv")
    rows, headers = encoded(_rows(replay, replay.result)), {"Content-Disposition": str(name)}
    return StreamingHttpResponse(rows, content_type="text/csv; charset=utf-8", headers=headers)


def _rows(replay: Replay, result: Result) -> Iterator[Cells]:
    yield ["part", "group", "figure", *_COLUMNS]
    texts = {"question": str(replay), "verdict": str(result.verdict), "summary": summary(result)}
    if scope := result.scope:
        texts |= {"since": _time(scope.since), "until": _time(scope.until), "pools": "; ".join(scope.pools)}
    if match := result.match:
        texts |= {"policy": policy_text(match.policy), "checked_since": _time(match.since)}
    yield from (_row("about", "", name, text=text) for name, text in texts.items())
    if scope:
        yield _row("about", "", "left_out", jobs=scope.left_out)
    yield from _answer(result.answer) if result.answer else ()
    yield from _match(match) if match else ()


def _row(part: str, group: str, figure: str, **cells: str | float | None) -> Cells:
    return [part, group, figure, *map(cells.get, _COLUMNS)]


def _pair(part: str, group: str, figure: str, before: float | None, after: float | None) -> Cells:
    return _row(part, group, figure, replayed=before, changed_low=after, changed_high=after)


def _shift(part: str, group: str, figure: str, jobs: int, shift: Shift | None) -> Cells:
    about = part, group, f"{figure}_wait_seconds"
    if not shift:
        return _row(*about, jobs=jobs, text="not reproduced" if jobs else "no job fits")
    return _row(*about, jobs=jobs, replayed=shift.before, changed_low=shift.low, changed_high=shift.high)


def _answer(answer: Answer) -> Iterator[Cells]:
    yield from (_shift("answer", "", name, answer.jobs, getattr(answer, name)) for name in FIGURES)
    yield _pair("answer", "", "mean_quota_wait_seconds", answer.quota_wait, answer.quota_wait)
    yield _row("answer", "", "unexplained_wait_pct", happened=100 * answer.unexplained)
    for name in _OF_OUTCOME:
        yield _pair("answer", "", name, getattr(answer.before, name), getattr(answer.after, name))
    yield _pair("answer", "", "unfit_jobs", 0, answer.unfit_jobs)
    yield _pair("answer", "", "unfit_gpu_hours", 0, answer.unfit_gpu_hours)
    for size in answer.sizes:
        yield _shift("answer by size", size_text(size), "mean", size.jobs, size.mean)
        yield _pair("answer by size", size_text(size), "unfit_jobs", 0, size.unfit_jobs)


def _match(match: Match) -> Iterator[Cells]:
    for check in match.checks:
        group, jobs = ("whole period", None) if check.whole_period else ("", match.jobs)
        text = "too far" if check.too_far else "reproduced" if check.reproduced else "not reproduced"
        yield _row(
            "match",
            group,
            f"{check.figure}_wait_seconds",
            jobs=jobs,
            happened=check.real,
            replayed=check.replayed,
            text=text,
        )
    if match.overlap is not None:
        yield _row(
            "match", "", "overlap_pct", replayed=100 * match.overlap, text="enough" if match.timely else "too little"
        )
    for size, name in product(match.sizes, FIGURES):
        real, replayed = getattr(size.real, name), getattr(size.replayed, name)
        yield _row(
            "match by size", size_text(size), f"{name}_wait_seconds", jobs=size.jobs, happened=real, replayed=replayed
        )
    part = "match by day" if match.stretch_days == 1 else "match by week"
    for it in match.stretches:
        yield _row(part, _time(it.since), "mean_wait_seconds", jobs=it.jobs, happened=it.real, replayed=it.replayed)


def _time(seconds: float) -> str:
    return f"{timezone.localtime(datetime.fromtimestamp(seconds, UTC)):%Y-%m-%d %H:%M:%S}"
