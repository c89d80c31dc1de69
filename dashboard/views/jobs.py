import json
from bisect import bisect_left
from dataclasses import dataclass

from django.core.exceptions import PermissionDenied
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, render
from django.template.loader import render_to_string

from dashboard.accounts.permissions import SignedInRequest
from dashboard.charts import round_bound
from dashboard.live import Context, live_view
from dashboard.pagination import page_of, parameters, provider_names
from dashboard.tables import actions_on, job_rows
from dashboard.views.efficiency import job_use
from fleet.actions.targets import targets_named
from fleet.db import fingerprint
from fleet.models import Partition
from fleet.polling.freshness import Freshness
from fleet.providers.reports import LIVE_STATES, JobKind
from jobs.filters import STATE_CHOICES, STATE_GROUPS, filter_jobs
from jobs.logs import DOWNLOAD_BYTES, NOT_YOURS, TAIL_BYTES, Log, may_read_log, read_log, why_no_log
from jobs.models import OLDEST_FIRST, SORTABLE, Attempt, Job, Training, total_cost
from jobs.permissions import visible_jobs
from jobs.sync.linking import backing_jobs
from jobs.timeline import node_shares, starts_of, timeline
from jobs.training import outlook

SHOWN_LINES = 2000


def job_log(request: SignedInRequest, pk: int) -> HttpResponse:
    actor = request.user.as_actor()
    job = get_object_or_404(visible_jobs(request.user.as_actor()).select_related("provider"), pk=pk)
    if not may_read_log(actor, job):
        raise PermissionDenied(NOT_YOURS)
    work = backing_jobs([job])[job.pk]
    given = parameters(request, "q", "part")
    download = "download" in request.GET
    following = request.htmx.trigger == "log-text"
    # An ended job's log is not read again, but its page keeps asking: the job can be run again.
    final = f"ended-{fingerprint([work.pk, work.attempt, given])}" if job.ended and work.ended else ""
    if final and request.headers.get("X-Log-Version") == final:
        return HttpResponse(status=204)
    why_not = why_no_log(actor, job, work)
    log = (
        Log([], error=why_not) if why_not else read_log(work, given["part"], DOWNLOAD_BYTES if download else TAIL_BYTES)
    )
    if download and not log.error:
        return _download(job, log)
    lines = [line for line in log.lines if given["q"].lower() in line.lower()]
    context = {
        "job": job,
        "given": given,
        "log": log,
        "following": following,
        "text": "\n".join(lines[-SHOWN_LINES:]),
        "shown": len(lines[-SHOWN_LINES:]),
        "cut": log.cut or len(lines) > SHOWN_LINES,
    }
    if not request.htmx:
        return render(request, "logs/page.html", context)
    if request.htmx.target != "log-text":
        return render(request, "logs/card.html", context)
    html = render_to_string("logs/text.html", context, request)
    version = final if final and not log.transient else str(fingerprint(html.encode()))
    if request.headers.get("X-Log-Version") == version:
        return HttpResponse(status=204)
    return HttpResponse(html, headers={"X-Log-Version": version})


def _download(job: Job, log: Log) -> HttpResponse:
    note = (
        [f"[Cut by gpudeck: this is only the end of the log, {DOWNLOAD_BYTES >> 20} MiB at most.]"] if log.cut else []
    )
    headers = {"Content-Disposition": f'attachment; filename="job-{job.pk}.log"'}
    return HttpResponse("\n".join([*note, *log.lines, ""]), content_type="text/plain; charset=utf-8", headers=headers)


# The job page's part on training. Its charts run over steps, not time.

TITLES = {
    "loss": "Loss",
    "eval_loss": "Eval loss",
    "learning_rate": "Learning rate",
    "accuracy": "Accuracy",
    "reward": "Reward",
}
NAMES = {**TITLES, "grad_norm": "Gradient norm"}
WIDTH = 1000
HOVER_POINTS = 150


@dataclass(frozen=True)
class StepChart:
    title: str
    points: list[tuple[int, float | None]]
    last_step: int

    @property
    def _bounds(self) -> tuple[float, float]:
        values = [value for _, value in self.points if value is not None]
        low, high = round_bound(min(0.0, *values)), round_bound(max(0.0, *values))
        return low, high if high > low else 1.0

    @property
    def levels(self) -> list[str]:
        low, high = self._bounds
        return [f"{level:.3g}" for level in (high, low / 2 + high / 2, low)]

    @property
    def steps(self) -> list[int]:
        return [0, self.last_step // 2, self.last_step]

    @property
    def path(self) -> str:
        (low, high), moves, drawing = self._bounds, [], False
        for step, value in self.points:
            if value is not None:
                spot = (
                    f"{WIDTH * step / self.last_step:.0f} {100 * ((high / 2 - value / 2) / (high / 2 - low / 2)):.1f}"
                )
                moves.append(f"L{spot}" if drawing else f"M{spot}h0")
            drawing = value is not None
        return "".join(moves)

    @property
    def hover(self) -> str:
        steps = [step for step, _ in self.points]
        spots = (self.last_step * position / (HOVER_POINTS - 1) for position in range(HOVER_POINTS))
        near = [self.points[min(bisect_left(steps, spot), len(steps) - 1)] for spot in spots]
        values = ["NaN" if value is None else f"{value:.4g}" for _, value in near]
        data = {"steps": [step for step, _ in near], "unit": "", "lines": [[self.title, values, []]]}
        return json.dumps(data, separators=(",", ":"))


def job_training(job: Job, attempt: Attempt, *, current: bool) -> Context | None:
    training = Training.objects.filter(attempt=attempt, step__isnull=False).first()
    if training is None:
        return None
    view = outlook(job, training, current=current)
    curves = {name: training.curves.get(name, []) for name in TITLES}
    drawn = {name: curve for name, curve in curves.items() if any(value is not None for _, value in curve)}
    return {
        "outlook": view,
        "moved_at": training.moved_at,
        "not_numbers": [NAMES[name].lower() for name in view.nan_in],
        "charts": [StepChart(TITLES[name], curve, training.step or 1) for name, curve in drawn.items()],
    }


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
