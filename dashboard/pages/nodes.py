from django.http import HttpResponse
from django.shortcuts import get_object_or_404

from dashboard.accounts.access import SignedInRequest
from dashboard.pages.listing import page_of, parameters, provider_names
from dashboard.pages.live import Context, live_view
from dashboard.pages.rows import actions_on, rows_for
from fleet.actions.targets import targets_named
from fleet.freshness import Freshness
from fleet.models import Node, Partition
from fleet.search import NODE_STATE_CHOICES, filter_nodes
from jobs.models import Allocation, Job

PAGE_SIZE = 200
MAX_JOBS = 200
SORTS = {"name": "sort_name", "state": "state", "gpus": "gpus_total", "free": "gpus_free"}


def node_list(request: SignedInRequest) -> HttpResponse:
    actor = request.user.as_actor()
    given = parameters(request, "q", "state", "provider", "site", "partition", "model")

    def content(sources: list[Freshness]) -> Context:
        page = page_of(request, filter_nodes(**given).prefetch_related("provider"), SORTS, "name", PAGE_SIZE)
        return {
            "page": page,
            "rows": rows_for(actor, page.rows),
            "gpu_nodes": [node for node in page.rows if node.gpus],
            "stale_providers": {item.provider.pk for item in sources if item.stale},
            "selectable": actor.is_operator,
        }

    def frame() -> Context:
        return {
            "given": given,
            "route": "node_act",
            "verbs": targets_named("node").verbs,
            "states": NODE_STATE_CHOICES,
            "providers": provider_names(),
            "partitions": sorted({*Partition.objects.values_list("name", flat=True), given["partition"]} - {""}),
            "extra": {name: given[name] for name in ("site", "model") if given[name]},
        }

    return live_view(request, "nodes/list", ["nodes", "actions"], content, frame)


def node_page(request: SignedInRequest, pk: int) -> HttpResponse:
    actor = request.user.as_actor()
    provider_id = get_object_or_404(Node.objects.only("provider_id"), pk=pk).provider_id

    def content(sources: list[Freshness]) -> Context:
        node = get_object_or_404(Node.objects.select_related("provider"), pk=pk)
        held = Allocation.objects.filter(node=node.name, ended_at=None, attempt__job__provider=node.provider)
        slots = list(held.values_list("gpu_index", "attempt__job_id"))
        jobs = Job.objects.filter(pk__in={job_id for _, job_id in slots}).prefetch_related("provider")
        by_id = {job.pk: job for job in jobs.order_by("-gpus", "pk")}
        holders = {index: by_id.get(job_id) for index, job_id in slots}
        return {
            "node": node,
            "current": not node.retired_at and not any(item.stale for item in sources),
            "row": rows_for(actor, [node])[0],
            "slots": [(gpu, holders.get(gpu["index"])) for gpu in node.gpus],
            "rows": rows_for(actor, list(by_id.values())[:MAX_JOBS]),
            "events": node.events.order_by("-at", "-pk")[:30],
            "actions": actions_on(node),
        }

    return live_view(request, "nodes/node", ["nodes", "jobs", "actions"], content, provider_id=provider_id)
