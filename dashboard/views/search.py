"""One search over jobs, nodes, racks and people."""

from django.db.models import Count, Q
from django.http import HttpResponse
from django.shortcuts import render

from dashboard.accounts.permissions import SignedInRequest
from dashboard.pagination import parameters
from fleet import catalog
from fleet.actions.targets import Invalid
from fleet.cache import one_version
from fleet.filters import filter_nodes, racks_like
from jobs.filters import filter_jobs
from jobs.models import LIVE, Job

SHOWN, RACKS_SHOWN = 6, 3
MATCHES_READ = 1000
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
    matching = matching.exclude(pk__in=[job.pk for job in jobs])
    jobs += matching.filter(LIVE).order_by("-submitted_at", "-pk")[: SHOWN - len(jobs)]
    jobs += matching.filter(~LIVE, pk__gt=newest - RECENT_JOBS).order_by("-pk")[: SHOWN - len(jobs)]
    owners = filter_jobs(actor).filter(owner__icontains=q)
    live = dict(owners.filter(LIVE).values_list("owner").annotate(Count("pk")).order_by("owner")[:SHOWN])
    recent = owners.filter(pk__gt=newest - RECENT_JOBS).values_list("owner", flat=True)
    past = sorted(set(recent[:MATCHES_READ])) if len(live) < SHOWN else []
    nodes = list(filter_nodes(q=q).order_by("sort_name")[:SHOWN])
    if len(nodes) < SHOWN and catalog.current().knows(q):
        nodes += [node for node in filter_nodes(model=q).order_by("sort_name")[:SHOWN] if node not in nodes]
    return {
        "jobs": jobs,
        "nodes": nodes[:SHOWN],
        "racks": racks_like(q)[:RACKS_SHOWN],
        "people": list((live | {name: live.get(name, 0) for name in past}).items())[:SHOWN],
    }
