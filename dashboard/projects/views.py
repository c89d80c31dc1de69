"""The tree of projects, and a project's page."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from django.db.models import F
from django.http import Http404, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_safe

from dashboard.accounts.permissions import SignedInRequest
from dashboard.charts import usage_charts
from dashboard.live import Context, Fragment, latest_version, live_view, reader_of
from dashboard.pagination import flag, page_of_list, parameters
from dashboard.projects.access import Access
from dashboard.projects.allocations import burn_down, quotas_within
from dashboard.projects.fair_share import fair_shares
from dashboard.projects.figures import NO_LOADS, loads_for, rolled_up, uses_for
from dashboard.projects.listing import SORTS, Listing, Place, matching
from dashboard.projects.profile import Profile
from dashboard.report_periods import given_day, period_choices
from dashboard.tables import job_rows
from dashboard.views.job_list import LIST_TOPICS, NOT_IN_ROWS
from dashboard.views.quotas import quota_rows
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness
from fleet.projects import SHARES_TOPIC, TOPIC
from fleet.providers.reports import JobState
from jobs.filters import filter_jobs
from jobs.usage.people import everyone
from jobs.usage.reports import NotReady
from jobs.usage.selections import BadPeriod, Selection

PAGE_SIZE, MEMBERS_PAGE_SIZE = 100, 20
OWN_SHOWN = CHILDREN_SHOWN = 12
JOBS_SHOWN = 5  # of running and of waiting ones
QUOTAS_SHOWN, LEADS_SHOWN, CHARTS_SHOWN = 6, 12, 2
_LIST_TOPICS = (TOPIC, "jobs", "quotas")


@require_safe
def project_list(request: SignedInRequest) -> HttpResponse:
    given, top = parameters(request, "q", "sort"), flag(request, "top")
    below = request.GET.get("below", "")[:255]
    sort = given["sort"] if given["sort"].removeprefix("-") in SORTS else "name"

    def content(actor: Actor, sources: list[Freshness]) -> Context:
        listing = _listing(actor, sources)
        found = matching(listing.access, given["q"])
        if below:
            chosen = listing.access.get(below)
            found = [project for project in found if chosen and chosen in project.line()]
        shown = {above for project in found for above in project.line() if not (top and above.parent)}
        page = page_of_list(request, listing.places(shown, sort), PAGE_SIZE, sort)
        return {
            "page": page,
            "rows": listing.rows(page.rows),
            "filtered": given["q"] or below,
            "counting": listing.uses is None,
        }

    def own(actor: Actor, sources: list[Freshness]) -> Context:
        access = Access(actor)
        theirs = list(dict.fromkeys([*actor.led_projects, *access.own_projects]))
        if not theirs or len(theirs) == len(access.tree.projects):
            return {}
        rows = _listing(actor, sources).rows([Place(project) for project in theirs[:OWN_SHOWN]])
        return {"rows": rows, "more": len(theirs[OWN_SHOWN:]), "led": actor.led_projects, "flat": True}

    # Under privacy the whole list is theirs.
    first = request.user.sees_everyone and not (given["q"] or below) and request.GET.get("page", "1") == "1"
    inserts = {"own": Fragment(_LIST_TOPICS, own)} if first else {}
    fragment = Fragment(_LIST_TOPICS, content, common=request.user.sees_everyone)
    frame = {"given": given, "top": top, "extra": {"below": below} if below else {}}
    return live_view(request, "projects/list", fragment, lambda: frame, inserts=inserts)


def _listing(actor: Actor, sources: list[Freshness]) -> Listing:
    access, uses = Access(actor), None
    with suppress(NotReady):
        uses = uses_for(access, Selection.of(None, None))
    return Listing(access, loads_for(access), uses, sources)


@require_safe
def project_page(request: SignedInRequest, name: str) -> HttpResponse:
    with latest_version(request):
        access = Access(reader_of(request))
        if (project := access.get(name)) is None:
            raise Http404("There is no such project.")
    if name != project.name and not request.htmx:
        query = request.GET.urlencode()
        return redirect(reverse("project", args=[project.name]) + (query and f"?{query}"))
    try:
        days = Selection.of(given_day(request, "from"), given_day(request, "to"))
    except BadPeriod as problem:
        return render(request, "projects/problem.html", {"problem": problem, "project": project}, status=400)
    profiles: list[Profile] = []

    def fragment(topics: list[str], content: Callable[[Profile], Context]) -> Fragment:
        def draw(actor: Actor, sources: list[Freshness]) -> Context:
            if not profiles:  # all its fragments have one audience, and share what they read
                # A personal fragment is drawn anew whenever its page is opened, so its sums are kept instead.
                audience = access if access.private else Access(actor)
                profiles.append(Profile(audience, project, days, sources, recent=access.private))
            return {"project": project, "extent": profiles[0].access.extent(project), **content(profiles[0])}

        return Fragment([TOPIC, *topics], draw, common=not access.private)

    def frame() -> Context:
        return {
            "project": project,
            "above": list(project.line())[:0:-1],
            "leadership": access.reader.leadership(project),
            "days": days,
            "periods": period_choices(),
        }

    inserts = {
        "loads": fragment(["jobs"], _loads),
        "jobs": fragment([*LIST_TOPICS], _jobs),
        "outlook": fragment(["quotas"], lambda profile: {"allocation": profile.most_pressing}),
        "allocations": fragment(["quotas"], _allocations),
        "quotas": fragment(["quotas"], _quotas),
        "fair_share": fragment([SHARES_TOPIC], lambda profile: {"shares": fair_shares(profile.access, project)}),
    }
    return live_view(request, "projects/project", fragment([], partial(_main, request)), frame, inserts=inserts)


def _main(request: SignedInRequest, profile: Profile) -> Context:
    """Like any fragment, it is drawn again each minute. Polls would have its usage added up far more often."""
    access, project = profile.access, profile.project
    leads = access.leads(project)
    labels, whole = access.labels(lead.person for lead in leads), access.sees_whole(project)
    context = {
        "days": profile.days,
        "private": access.private,
        "leads": [
            (labels[person], person.key_for(private=access.private), reasons)
            for person, reasons, _ in leads[:LEADS_SHOWN]
        ],
        "more_leads": len(leads[LEADS_SHOWN:]),
        "origins": [(source, access.provider_names.get(source.provider_id)) for source in access.sources_of(project)],
        "joined": access.names_of(project)[1:],
        "cost_centre": project.cost_centre if whole else "",
        "rivals": access.rival_parents(project),
    }
    try:
        return context | _usage(request, profile)
    except NotReady as problem:
        return context | {"problem": problem}


def _usage(request: SignedInRequest, profile: Profile) -> Context:
    access, usage, members = profile.access, profile.usage, profile.members()
    page, most = page_of_list(request, members, MEMBERS_PAGE_SIZE), usage.total.gpu_hours or 1
    children = [child for child in profile.project.children if access.sees(child)]
    listing = Listing(access, profile.loads, rolled_up(access.tree, usage.lines.get("project", ())), profile.sources)
    waste, people = profile.waste(), everyone()
    shares = [round(1000 * ((member.line and member.line.gpu_hours) or 0) / most) for member in page.rows]
    return {
        "total": usage.total,
        "charts": usage_charts(profile.days, profile.step, usage.lines[profile.step])[:1],
        "members": [
            (member, member.person and member.person.key_for(private=access.private), (share, 1000 - share))
            for member, share in zip(page.rows, shares, strict=True)
        ],
        "members_page": page,
        "member_count": sum(member.is_member for member in members),
        "rows": listing.rows(listing.places(children, "-gpu_hours")[:CHILDREN_SHOWN]),
        "child_count": len(children),
        "waste": waste,
        "idlest": [
            (run, person.name if (person := people.by_name.get((run.provider_id, run.owner))) else run.owner)
            for run in waste.idlest
        ],
        "months": profile.statements(),
    }


def _loads(profile: Profile) -> Context:
    return {"loads": profile.loads.get(profile.project, NO_LOADS)}


def _jobs(profile: Profile) -> Context:
    live = filter_jobs(profile.access.reader, project=profile.project.name, state="active")
    live = live.defer(*NOT_IN_ROWS).prefetch_related("provider")
    running = live.exclude(state=JobState.QUEUED).order_by(F("gpus").desc(nulls_last=True), "pk")[: JOBS_SHOWN + 1]
    waiting = live.filter(state=JobState.QUEUED).order_by("submitted_at", "pk")[: JOBS_SHOWN + 1]
    return {
        "rows": job_rows([*list(running)[:JOBS_SHOWN], *list(waiting)[:JOBS_SHOWN]]),
        "more": max(len(running), len(waiting)) > JOBS_SHOWN,
        "only_live": True,
    }


def _allocations(profile: Profile) -> Context:
    own = [it for it in profile.allocations if it.project == profile.project and (it.is_budget or it.can_forecast)]
    charts = {}
    with suppress(NotReady):
        if profile.access.sees_whole(profile.project):
            charts = {id(item): burn_down(item) for item in own[:CHARTS_SHOWN]}
    return {"allocations": [(item, charts.get(id(item))) for item in profile.allocations]}


def _quotas(profile: Profile) -> Context:
    """The fullest, without those that are shown as allocations."""
    shown = [item.id for item in profile.allocations if not item.is_budget]
    quotas = quotas_within(profile.access, profile.project).exclude(pk__in=shown)
    fullest = sorted(quotas, key=lambda quota: (quota.scope == "user", -(quota.share or 0), quota.pk))
    return {"quotas": quota_rows(fullest[:QUOTAS_SHOWN], profile.sources), "quota_count": len(fullest)}
