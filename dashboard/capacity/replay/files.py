"""A replay's result as CSV: one figure in each row, as it happened, as replayed, and with the change."""

from collections.abc import Iterator
from datetime import UTC, datetime
from operator import attrgetter

from django.http import StreamingHttpResponse
from django.utils import timezone
from django.utils.http import content_disposition_header

from dashboard.capacity.replay.wording import FIGURES, policy_text, size_text, summary
from dashboard.exports import Cells, encoded
from fleet.actions.targets import Refusal
from jobs.capacity.replay.models import Replay
from jobs.capacity.replay.results import Answer, Match, Result, Waits

_OF_OUTCOME = ("waiting_hours", "gave_up", "still_waiting", "installed_gpu_hours", "gpu_hours", "use_pct")


def csv_response(replay: Replay) -> StreamingHttpResponse:
    if not replay.result:
        raise Refusal(f"This replay has no result: it is {replay.state}.")
    name = content_disposition_header(True, f"what-if-{replay.pk}-{replay.first_day}-to-{replay.last_day}.csv")
    rows, headers = encoded(_rows(replay, replay.result)), {"Content-Disposition": str(name)}
    return StreamingHttpResponse(rows, content_type="text/csv; charset=utf-8", headers=headers)


def _rows(replay: Replay, result: Result) -> Iterator[Cells]:
    yield ["part", "group", "figure", "jobs", "happened", "replayed", "with_change", "text"]
    texts = {"question": str(replay), "verdict": str(result.verdict), "summary": summary(result)}
    if scope := result.scope:
        texts |= {"since": _time(scope.since), "until": _time(scope.until), "pools": "; ".join(scope.pools)}
    if match := result.match:
        texts |= {"policy": policy_text(match.policy), "checked_since": _time(match.since)}
    for name, text in texts.items():
        yield ["about", "", name, None, None, None, None, text]
    if scope:
        yield ["about", "", "left_out", scope.left_out, None, None, None, ""]
    yield from ([*row, ""] for row in (_answer(result.answer) if result.answer else ()))
    yield from _match(match) if match else ()


def _answer(answer: Answer) -> Iterator[Cells]:
    yield from _waits("answer", "", answer.jobs, None, answer.before.waits, answer.after.waits)
    yield ["answer", "", "mean_quota_wait_seconds", answer.jobs, None, answer.quota_wait, answer.quota_wait]
    yield ["answer", "", "unexplained_wait_pct", None, 100 * answer.unexplained, None, None]
    for name in _OF_OUTCOME:
        yield ["answer", "", name, None, None, *map(attrgetter(name), (answer.before, answer.after))]
    yield ["answer", "", "unfit_jobs", None, None, 0, answer.unfit_jobs]
    yield ["answer", "", "unfit_gpu_hours", None, None, 0, answer.unfit_gpu_hours]
    for size in answer.sizes:
        yield from _waits("answer by size", size_text(size), size.jobs, None, size.before, size.after)
        yield ["answer by size", size_text(size), "unfit_jobs", None, None, 0, size.unfit_jobs]


def _match(match: Match) -> Iterator[Cells]:
    for check in match.checks:
        group, jobs = ("whole period", None) if check.whole_period else ("", match.jobs)
        verdict = "close enough" if check.passed else "too far"
        yield ["match", group, f"{check.figure}_wait_seconds", jobs, check.real, check.replayed, None, verdict]
    if match.overlap is not None:
        verdict = "close enough" if match.timely else "too far"
        yield ["match", "", "overlap_pct", match.jobs, None, 100 * match.overlap, None, verdict]
    for size in match.sizes:
        yield from (
            [*row, ""] for row in _waits("match by size", size_text(size), size.jobs, size.real, size.replayed, None)
        )
    part = "match by day" if match.stretch_days == 1 else "match by week"
    for it in match.stretches:
        yield [part, _time(it.since), "mean_wait_seconds", it.jobs, it.real, it.replayed, None, ""]


def _waits(part: str, group: str, jobs: int, *columns: Waits | None) -> Iterator[Cells]:
    for name in FIGURES:
        yield [part, group, f"{name}_wait_seconds", jobs, *(getattr(waits, name, None) for waits in columns)]


def _time(seconds: float) -> str:
    return f"{timezone.localtime(datetime.fromtimestamp(seconds, UTC)):%Y-%m-%d %H:%M:%S}"
