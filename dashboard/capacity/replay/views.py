"""Asking a what-if, the earlier questions, and one's progress and result."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from django.conf import settings
from django.core.exceptions import PermissionDenied
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods, require_POST, require_safe

from dashboard.accounts.permissions import SignedInRequest
from dashboard.capacity.query import given_scope
from dashboard.capacity.replay import wording
from dashboard.capacity.replay.files import csv_response
from dashboard.capacity.replay.forms import QuestionForm
from dashboard.live import Context
from dashboard.templatetags.display import DASH
from fleet.actions.targets import Forbidden, Refusal
from fleet.permissions import Actor
from fleet.providers.utils.hostlist import compress
from jobs.capacity.replay import questions
from jobs.capacity.replay.models import OPEN, Replay, State
from jobs.capacity.replay.results import LEAST_OVERLAP, NEGLIGIBLE_WAIT, Answer, Match, Result, Shift, Verdict
from jobs.capacity.scope import Scope
from jobs.usage.selections import BadPeriod

ON_CAPACITY_PAGE, LISTED = 5, 100
PLOT_WIDTH, PLOT_HEIGHT = 1000, 100
_STATES = {State.QUEUED: "wait", State.RUNNING: "busy", State.FAILED: "bad", State.CANCELLED: "plain"}
_VERDICTS = {
    Verdict.GOOD: ("good", "Good match"),
    Verdict.NO_WAITS: ("plain", "Hardly any waits"),
    Verdict.POOR: ("warn", "Poor match"),
    Verdict.UNCERTAIN: ("warn", "Too uncertain"),
    Verdict.TOO_LITTLE_HISTORY: ("plain", "Not enough history"),
}


class Row(NamedTuple):
    replay: Replay
    tone: str
    status: str
    summary: str

    @classmethod
    def of(cls, replay: Replay) -> "Row":
        if result := replay.result:
            return cls(replay, *_VERDICTS[result.verdict], wording.summary(result))
        return cls(replay, _STATES[State(replay.state)], replay.state.capitalize(), replay.error)


def card(actor: Actor, scope: Scope, most: int = ON_CAPACITY_PAGE, form: QuestionForm | None = None) -> Context:
    """For `capacity/replay/card.html`."""
    if form is None and questions.may_ask(actor):
        form = QuestionForm(initial={"first": scope.first, "last": scope.last})
    found = list(Replay.objects.select_related("provider").defer("provider__facts").order_by("-pk")[: most + 1])
    return {"form": form, "rows": list(map(Row.of, found[:most])), "more": len(found) > most}


@require_http_methods(["GET", "HEAD", "POST"])
def replay_list(request: SignedInRequest) -> HttpResponse:
    actor, form, scope = request.user.as_actor(), None, Scope.of(None, None)
    with suppress(BadPeriod):  # it only fills in the form
        scope = given_scope(request)
    if request.method == "POST":
        _require_right(actor)
        form = QuestionForm(request.POST)
        if form.is_valid():
            try:
                asked = questions.ask(actor, form.cleaned_data["first"], form.cleaned_data["last"], **form.change())
                return redirect("replay", asked.pk)
            except Refusal as refusal:
                form.add_error(None, str(refusal))
    return render(request, "capacity/replay/list.html", card(actor, scope, LISTED, form))


@require_safe
def replay_page(request: SignedInRequest, pk: int) -> HttpResponse:
    replay = _replay(pk)
    context = _progress(replay) | {"row": Row.of(replay), "may_ask": questions.may_ask(request.user.as_actor())}
    if replay.result:
        context |= _described(replay, replay.result)
    return render(request, "capacity/replay/replay.html", context)


@require_safe
def replay_progress(request: SignedInRequest, pk: int) -> HttpResponse:
    replay = _replay(pk)
    if not replay.is_open:
        return HttpResponse(status=204, headers={"HX-Refresh": "true"})
    return render(request, "capacity/replay/progress.html", _progress(replay))


@require_POST
def cancel_replay(request: SignedInRequest, pk: int) -> HttpResponse:
    _require_right(actor := request.user.as_actor())
    with suppress(Refusal):  # its page shows how it has ended
        questions.cancel(actor, _replay(pk))
    return redirect("replay", pk)


@require_safe
def replay_file(request: SignedInRequest, pk: int) -> HttpResponseBase:
    try:
        return csv_response(_replay(pk))
    except Refusal as refusal:
        return HttpResponse(str(refusal), content_type="text/plain", status=refusal.status)


def _require_right(actor: Actor) -> None:
    try:
        questions.require_right(actor)
    except Forbidden as refusal:
        raise PermissionDenied(str(refusal)) from None


def _replay(pk: int) -> Replay:
    return get_object_or_404(Replay.objects.select_related("provider").defer("provider__facts"), pk=pk)


def _progress(replay: Replay) -> Context:
    ahead = Replay.objects.filter(state__in=OPEN, pk__lt=replay.pk).count() if replay.state == State.QUEUED else 0
    return {"replay": replay, "percent": int(100 * replay.progress), "ahead": ahead}


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _described(replay: Replay, result: Result) -> Context:
    context: Context = {"result": result, "zone": settings.TIME_ZONE, "removed": compress(replay.remove_nodes)}
    if scope := result.scope:
        start, end = Scope(replay.first_day, replay.last_day).edges
        latest = min(end / 1000, replay.asked_at.timestamp())
        cut = scope.since > start / 1000 or scope.until < latest - 3600  # the last poll is always a little behind
        context |= {"since": _moment(scope.since), "until": _moment(scope.until), "cut": cut}
    if result.answer:
        context |= _answer(result.answer)
    if result.match:
        context |= _match(result.match)
    return context


def _change(before: float, after: float) -> str:
    """A share of next to nothing would say nothing."""
    return DASH if before < NEGLIGIBLE_WAIT else _signed(100 * (after / before - 1))


def _signed(percent: float | None) -> str:
    if percent is None:
        return DASH
    return f"{round(percent):+,}%".replace("-", "\N{MINUS SIGN}") if round(percent) else "0%"


def _shifted(title: str, shift: Shift | None) -> Context:
    if not shift:
        return {"title": title}
    change = " to ".join(dict.fromkeys(_change(shift.before, end) for end in (shift.low, shift.high)))
    return {"title": title, "before": shift.before, "after": wording.range_text(shift), "change": change}


def _answer(answer: Answer) -> Context:
    waits = [_shifted(title, getattr(answer, name)) for name, title in wording.FIGURES.items()]
    sizes = [_shifted(wording.size_text(it), it.mean) | {"size": it} for it in answer.sizes]
    return {
        "answer": answer,
        "waits": waits,
        "headline_waits": [it for it in waits[::2] if "after" in it],
        "sizes": sizes,
    }


def _match(match: Match) -> Context:
    first, last = match.stretches[0].since, match.stretches[-1].since
    top = max(NEGLIGIBLE_WAIT, *(max(it.real, it.replayed) for it in match.stretches))

    def line(name: str) -> str:
        points = ((it.since - first, getattr(it, name)) for it in match.stretches)
        return " ".join(f"{PLOT_WIDTH * x / (last - first):.0f},{PLOT_HEIGHT * (1 - y / top):.1f}" for x, y in points)

    plot = {"top": top, "first": _moment(first), "last": _moment(last)}
    return {
        "match": match,
        "checks": [(it, wording.FIGURES[it.figure], _signed(it.error_pct)) for it in match.checks],
        "overlap": None if match.overlap is None else int(100 * match.overlap),
        "least_overlap": round(100 * LEAST_OVERLAP),
        "stretch": "day" if match.stretch_days == 1 else "week",
        "right_time": wording.right_time(match),
        "checked_since": _moment(match.since),
        "policy": wording.policy_text(match.policy),
        "match_sizes": [(it, wording.size_text(it), _change(it.real.mean, it.replayed.mean)) for it in match.sizes],
        "plot": plot | {"real": line("real"), "replayed": line("replayed")} if last > first else None,
    }
