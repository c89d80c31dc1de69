"""One search over jobs, sweeps, nodes, racks, projects and people."""

from collections.abc import Callable
from typing import TypeVar

from django.db.models import Count, Q, QuerySet
from django.http import HttpResponse
from django.shortcuts import render

from dashboard.accounts.models import User
from dashboard.accounts.permissions import SignedInRequest
from dashboard.directory import Directory
from dashboard.pagination import parameters
from dashboard.projects import listing
from dashboard.projects.access import Access
from fleet import catalog
from fleet.actions.targets import Invalid
from fleet.cache import one_version
from fleet.filters import filter_nodes, racks_like
from fleet.permissions import Actor
from jobs.filters import filter_jobs
from jobs.models import LIVE, Job, Sweep, SweepKind
from jobs.permissions import named_in, visible_sweeps
from jobs.search import may_hold_match
from jobs.sweeps.finding import distinct_sweeps, with_task_in

T = TypeVar("T")

SHOWN, RACKS_SHOWN, SWEEPS_SHOWN, PROJECTS_SHOWN = 6, 3, 4, 5
RECENT_JOBS = 50_000  # searched as people type; the jobs page searches them all


@one_version()
def search(request: SignedInRequest) -> HttpResponse:
    q = parameters(request, "q")["q"]
    try:
        context = {"q": q, **(_results(request, q) if q else {})}
    except Invalid as problem:
        context = {"q": q, "problem": str(problem)}
    return render(request, "search/results.html" if request.htmx else "search/page.html", context)


def _results(request: SignedInRequest, q: str) -> dict[str, object]:
    actor = request.user.as_actor()
    newest = Job.objects.order_by("-pk").values_list("pk", flat=True).first() or 0
    matching = filter_jobs(actor, q=q).select_related("provider").defer("provider__facts")
    named = filter_jobs(actor).filter(Q(native_id=q) | Q(label=q)).select_related("provider").defer("provider__facts")
    jobs = list(named.order_by("-pk")[:SHOWN])  # however old, and however many other ids contain theirs
    sweeps = _sweeps(actor, q, matching, newest - RECENT_JOBS)
    arrays = {sweep.pk for sweep in sweeps if sweep.label == q}
    jobs = [job for job in jobs if job.sweep_id not in arrays]  # an array's id is that of one of its tasks too
    matching = matching.filter(sweep=None).exclude(pk__in=[job.pk for job in jobs])
    jobs += matching.filter(LIVE).order_by("-submitted_at", "-pk")[: SHOWN - len(jobs)]
    jobs += matching.filter(~LIVE, pk__gt=newest - RECENT_JOBS).order_by("-pk")[: SHOWN - len(jobs)]
    nodes = list(filter_nodes(q=q).order_by("sort_name")[:SHOWN])
    if len(nodes) < SHOWN and catalog.current().knows(q):
        nodes += [node for node in filter_nodes(model=q).order_by("sort_name")[:SHOWN] if node not in nodes]
    return {
        "jobs": jobs,
        "sweeps": sweeps,
        "nodes": nodes[:SHOWN],
        "racks": racks_like(q)[:RACKS_SHOWN],
        "people": _people(actor, q),
        "projects": _best(listing.matching(Access(actor), q), q, lambda project: project.name)[:PROJECTS_SHOWN],
    }


def _best(found: list[T], q: str, name_of: Callable[[T], str]) -> list[T]:
    """That very name first, and then those that begin with it."""
    wanted = q.casefold()
    return sorted(found, key=lambda it: ((name := name_of(it).casefold()) != wanted, not name.startswith(wanted), name))


def _people(actor: Actor, q: str) -> list[dict[str, object]]:
    directory = Directory(actor)
    people = _best(directory.matching(q), q, directory.label_of)[:SHOWN]
    if not people:
        return []
    names = {name for person in people for name in person.counted}
    live = filter_jobs(actor, state="active").filter(named_in("owner", names))
    counts = {(pk, owner): count for pk, owner, count in live.values_list("provider", "owner").annotate(Count("pk"))}
    accounts = User.objects.in_bulk([person.user_id for person in people if person.user_id])
    return [
        {
            "label": directory.label_of(person),
            "key": directory.key_of(person),
            "account": accounts.get(person.user_id),
            "other_names": sorted({name for _, name in directory.names_of(person)} - {person.name}),
            "live": sum(counts.get(name, 0) for name in person.counted),
        }
        for person in people
    ]


def _sweeps(actor: Actor, q: str, matching: QuerySet[Job], first_recent: int) -> list[Sweep]:
    """The array with that id, and then the live and the recent sweeps of which a task matches."""
    visible = distinct_sweeps(visible_sweeps(actor)).select_related("provider").defer("provider__facts")
    found = list(visible.filter(key=q, kind=SweepKind.ARRAY).order_by("-pk")[:SWEEPS_SHOWN])
    others = with_task_in(matching, visible, may_hold_match(q)).exclude(pk__in=[it.pk for it in found])
    recent = Q(ended_at__isnull=False, last_job__gt=first_recent)
    for which in (Q(ended_at=None), recent):
        found += others.filter(which).order_by("-first_job")[: SWEEPS_SHOWN - len(found)]
    return found
