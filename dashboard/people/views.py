"""The list of people, and a person's page. Like the usage report, they do not refresh themselves."""

from typing import Any

from django.conf import settings
from django.db.models import F
from django.http import Http404, HttpResponse
from django.shortcuts import render

from dashboard.accounts.models import User
from dashboard.accounts.permissions import SignedInRequest
from dashboard.charts import usage_charts
from dashboard.directory import SORTS, Directory, period
from dashboard.live import Context
from dashboard.pagination import Page, flag, parameters, whole_number
from dashboard.people.onboarding.forms import OwnerForm
from dashboard.people.profile import Profile
from dashboard.report_periods import given_day, period_choices
from dashboard.tables import job_rows, known_causes
from dashboard.views.job_list import NOT_IN_ROWS
from dashboard.views.quotas import budget_rows, quota_rows
from dashboard.views.usage import MAX_DAILY_BARS
from fleet.cache import one_version
from fleet.polling.freshness import Freshness, freshness
from fleet.providers.reports import JobState
from jobs.usage.lines import Line
from jobs.usage.people import Person
from jobs.usage.reports import NotReady
from jobs.usage.selections import BadPeriod, Selection

PAGE_SIZE = 50
JOBS_SHOWN, FAILURES_SHOWN, LIMITS_SHOWN = 4, 5, 6  # of running and of waiting jobs, and of quotas and of budgets


@one_version()
def owner_list(request: SignedInRequest) -> HttpResponse:
    directory, given = Directory(request.user.as_actor()), parameters(request, "q", "sort")
    sort = given["sort"] if given["sort"].removeprefix("-") in SORTS else "-gpu_hours"
    unlinked = request.user.is_admin and flag(request, "unlinked")
    context = _frame(request) | {"q": given["q"], "unlinked": unlinked, "leads": bool(directory.visibility.led)}
    try:
        days = _days(request)
        entries = directory.ranking(days, q=given["q"], unlinked=unlinked, sort=sort)
        number = min(whole_number(request.GET.get("page", "")) or 1, max(1, -(-len(entries) // PAGE_SIZE)))
        lines = directory.lines(days, entries[(number - 1) * PAGE_SIZE : number * PAGE_SIZE])
    except (BadPeriod, NotReady) as error:
        return _with_problem(request, "people/owners.html", context, error)
    rows = _rows(directory, lines, max((entry.gpu_hours for entry in entries), default=0))
    context |= {"days": days, "page": Page(rows, number, PAGE_SIZE, len(entries), False, sort)}
    if request.user.is_admin and not given["q"]:
        without = [entry.gpu_hours for entry in entries if not entry.person.user_id]
        context["without_account"] = {"count": len(without), "hours": sum(without)}
    return render(request, "people/owners.html", context)


def _rows(directory: Directory, lines: list[tuple[Person, Line | None]], most_hours: float) -> list[Any]:
    accounts = User.objects.in_bulk([person.user_id for person, _ in lines if person.user_id])
    rows = []
    for person, line in lines:
        share = min(1000, round(1000 * ((line and line.gpu_hours) or 0) / (most_hours or 1)))
        names = [at if name == person.name else f"{name} on {at}" for at, name in directory.labelled_names(person)]
        about = {"key": directory.key_of(person), "label": directory.label_of(person), "names": names}
        rows.append(about | {"line": line, "account": accounts.get(person.user_id), "bar": (share, 1000 - share)})
    return rows


@one_version()
def person_page(request: SignedInRequest, key: str) -> HttpResponse:
    directory = Directory(request.user.as_actor())
    if (person := directory.get(key)) is None:
        raise Http404("There is no such person.")
    context: Context = _frame(request) | {"key": directory.key_of(person), "label": directory.label_of(person)}
    context["names"] = directory.labelled_names(person)
    try:
        profile = Profile(directory, person, days := _days(request))
        step = "day" if (days.last - days.first).days < MAX_DAILY_BARS else "month"
        usage = profile.usage(step)
    except (BadPeriod, NotReady) as error:
        return _with_problem(request, "people/page.html", context, error)
    failed = list(profile.failed_jobs().defer(*NOT_IN_ROWS).order_by("-ended_at")[:FAILURES_SHOWN])
    titles = known_causes([job.pk for job in failed])
    context |= _live_work(profile, context["sources"]) | {
        "days": days,
        "whole": profile.whole,
        "account": profile.account,
        "sees_account": directory.sees_account_of(person),
        "total": usage.total,
        "charts": usage_charts(days, step, usage.lines[step])[:1],
        "involvements": profile.involvements(usage),
        "causes": profile.causes() if failed else [],
        "failed": [(job, titles.get(job.pk, job.reason)) for job in failed],
        "budgets": budget_rows(profile.budgets())[:LIMITS_SHOWN],
        "quotas": quota_rows(profile.quotas()[:LIMITS_SHOWN], context["sources"]),
    }
    if request.user.is_admin and not person.user_id:
        context["owner_form"] = OwnerForm(prefix="owner", initial={"key": person.address})
        context["owner_form"].fields["account"].widget.attrs["placeholder"] = person.name
    return render(request, "people/page.html", context)


def _live_work(profile: Profile, sources: list[Freshness]) -> Context:
    live = profile.live_jobs().defer(*NOT_IN_ROWS).prefetch_related("provider")
    running = live.exclude(state=JobState.QUEUED).order_by(F("gpus").desc(nulls_last=True), "pk")
    waiting = live.filter(state=JobState.QUEUED).order_by("pk")
    return {
        "rows": job_rows([*running[:JOBS_SHOWN], *waiting[:JOBS_SHOWN]]),
        "counts": profile.live_counts(),
        "measured": any(item.measures for item in sources),
        "several": len({provider_id for provider_id, _ in profile.names}) > 1,
    }


def _days(request: SignedInRequest) -> Selection:
    return period(given_day(request, "from"), given_day(request, "to"))


def _frame(request: SignedInRequest) -> Context:
    sources = [item.shown_to(admin=request.user.is_admin) for item in freshness()]
    return {"periods": period_choices(), "zone": settings.TIME_ZONE, "sources": sources}


def _with_problem(request: SignedInRequest, template: str, context: Context, error: Exception) -> HttpResponse:
    status = 503 if isinstance(error, NotReady) else 400
    return render(request, template, context | {"problem": str(error)}, status=status)
