from django.http import HttpResponse
from django.shortcuts import get_object_or_404

from dashboard.accounts.access import SignedInRequest
from dashboard.pages.gpu_use import job_use
from dashboard.pages.listing import page_of, parameters, provider_names
from dashboard.pages.live import Context, live_view
from dashboard.pages.rows import actions_on, job_rows
from dashboard.pages.training import job_training
from fleet.actions.targets import targets_named
from fleet.freshness import Freshness
from fleet.models import Partition
from fleet.providers.reports import LIVE_STATES, JobKind
from jobs.logs import why_no_log
from jobs.models import OLDEST_FIRST, SORTABLE, Attempt, Job, total_cost
from jobs.privacy import visible_jobs
from jobs.search import STATE_CHOICES, STATE_GROUPS, filter_jobs
from jobs.starts import starts_of
from jobs.timeline import node_shares, timeline

PAGE_SIZE = 50
NOT_IN_ROWS = ("messages", "panels", "details", "aliases", "runs_as", "recorded_outcome", "observed_at")
SORTS = {
    "name": "name",
    "owner": "owner",
    "state": "state",
    "gpus": "gpus",
    "submitted": "submitted_at",
    "started": "started_at",
    "deadline": "deadline",
}


def job_list(request: SignedInRequest) -> HttpResponse:
    actor = request.user.as_actor()
    given = parameters(request, "q", "state", "provider", "owner", "project", "partition", "kind", "node")
    if given["state"] not in STATE_CHOICES:
        given["state"] = "active"
    flags = {name: request.GET.get(name, "") not in ("", "0", "false") for name in ("mine", "gpu")}

    def content(sources: list[Freshness]) -> Context:
        jobs = filter_jobs(actor, **given, **flags)  # type: ignore[arg-type]
        jobs = jobs.defer(*NOT_IN_ROWS).prefetch_related("provider")
        if STATE_GROUPS.get(given["state"], {given["state"]}) <= LIVE_STATES:
            # They have an index of their own. By any other, the database might have to pass all the ended ones first.
            page = page_of(request, jobs.order_by("-submitted_at"), SORTS, "-submitted", PAGE_SIZE, ["submitted_at"])
        else:
            page = page_of(request, jobs, SORTS, "-submitted", PAGE_SIZE, SORTABLE)
        return {"page": page, "rows": job_rows(actor, page.rows), "given": given, "selectable": actor.can_act}

    def frame() -> Context:
        return {
            "flags": flags,
            "route": "job_act",
            "verbs": targets_named("job").bulk_verbs,
            "states": STATE_CHOICES,
            "providers": provider_names(),
            "partitions": sorted({*Partition.objects.values_list("name", flat=True), given["partition"]} - {""}),
            "extra": {name: given[name] for name in ("owner", "project", "kind", "node") if given[name]},
        }

    return live_view(request, "jobs/list", ["jobs", "actions", "metrics"], content, frame)


def job_page(request: SignedInRequest, pk: int) -> HttpResponse:
    actor = request.user.as_actor()
    site = get_object_or_404(visible_jobs(actor).select_related("provider").only("provider__site"), pk=pk).provider.site

    def content(sources: list[Freshness]) -> Context:
        job = get_object_or_404(Job.objects.select_related("provider"), pk=pk)
        row = job_rows(actor, [job])[0]
        work, attempts = row.work, _attempts(job)
        its_attempts = attempts if work is job else _attempts(work)
        shares = node_shares(its_attempts[-1])
        nodes = list(work.provider.nodes.filter(name__in=work.nodes))
        related = visible_jobs(actor).filter(provider=job.provider).prefetch_related("provider")
        related = related.order_by("-submitted_at", "-pk")
        children = related.filter(parent=job.native_id)[:PAGE_SIZE] if job.kind == JobKind.SERVICE else []
        node_ids = {node.name: node.pk for node in nodes}
        return {
            "job": job,
            "row": row,
            "work": work,
            "parent": related.filter(native_id=job.parent).first() if job.parent else None,
            "rows": job_rows(actor, list(children)),
            "start": starts_of([job], {job.pk: work}).get(job.pk),
            "training": job_training(
                job, attempts[-1], current=not any(item.stale and item.provider == job.provider for item in sources)
            ),
            "cost": total_cost(attempts),
            "why_no_log": why_no_log(actor, job, work),
            "timeline": timeline(job, attempts),
            "shares": [(share, node_ids.get(share.node)) for share in shares],
            "use": job_use(request, work, its_attempts, nodes),
            "actions": actions_on(job),
        }

    return live_view(request, "jobs/job", ["jobs", "actions", "metrics", "training"], content, site=site)


def _attempts(job: Job) -> list[Attempt]:
    return list(job.attempts.order_by(*OLDEST_FIRST).select_related("gpu_use").prefetch_related("allocations"))
