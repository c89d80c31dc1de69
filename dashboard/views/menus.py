"""The menu of a list's row. It is fetched when it is opened, so that the list is the same for everyone of a role."""

from collections import defaultdict
from typing import NamedTuple
from urllib.parse import urlencode

from django.db.models import Model
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, render
from django.urls import reverse
from django.views.decorators.http import require_safe

from dashboard.accounts.permissions import SignedInRequest
from dashboard.tables import offers_for
from fleet.actions.targets import targets_of
from fleet.models import Node
from fleet.providers.reports import JobState
from jobs.filters import filter_quotas
from jobs.logs import why_no_log
from jobs.permissions import visible_jobs
from jobs.sync.linking import backing_jobs


class Link(NamedTuple):
    label: str
    address: str
    external: bool = False


@require_safe
def job_menu(request: SignedInRequest, pk: int) -> HttpResponse:
    actor = request.user.as_actor()
    job = get_object_or_404(visible_jobs(actor).select_related("provider"), pk=pk)
    links = [Link("Open", job.url, external=True)] if job.url and job.state == JobState.RUNNING else []
    links.append(Link("Details", reverse("job", args=[pk])))
    if not why_no_log(actor, job, backing_jobs([job])[pk]):
        links.append(Link("Log", reverse("job_log", args=[pk])))
    return _menu(request, job, links)


@require_safe
def node_menu(request: SignedInRequest, pk: int) -> HttpResponse:
    node = get_object_or_404(Node.objects.select_related("provider"), pk=pk)
    past = _jobs("Jobs that ran here", state="all", node=node.name)
    return _menu(request, node, [Link("Details", reverse("node", args=[pk])), past])


@require_safe
def quota_menu(request: SignedInRequest, pk: int) -> HttpResponse:
    quota = get_object_or_404(filter_quotas(request.user.as_actor()).select_related("provider"), pk=pk)
    where = quota.provider.name
    jobs = _jobs(
        f"Jobs of {quota.project}" if quota.project else f"Jobs on {where}", provider=where, project=quota.project
    )
    return _menu(request, quota, [jobs])


def _jobs(label: str, **filters: str) -> Link:
    return Link(label, f"{reverse('jobs')}?{urlencode({name: value for name, value in filters.items() if value})}")


def _menu(request: SignedInRequest, item: Model, links: list[Link]) -> HttpResponse:
    targets, by_reason = targets_of(item), defaultdict(list)
    for offer in offers_for(request.user.as_actor(), item):
        by_reason[offer.blocked].append(offer)
    context = {
        "item": item,
        "title": targets.subject(item).label,
        "route": f"{targets.name}_act",
        "links": links,
        "possible": by_reason.pop("", []),
        "blocked": list(by_reason.items()),
    }
    response = render(request, "parts/row_menu.html", context)
    response["X-Fragment"] = "menu"  # tells it from a proxy's page
    return response
