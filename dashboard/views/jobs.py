"""A job's page, and its log."""

from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, render
from django.template.loader import render_to_string

from dashboard.accounts.permissions import SignedInRequest
from dashboard.alerts.extensions import suggest
from dashboard.alerts.models import NOTICES_TOPIC
from dashboard.charts import StepChart
from dashboard.history import actions_on
from dashboard.live import Context, Fragment, latest_version, live_view, reader_of, state_for
from dashboard.pagination import parameters
from dashboard.project_links import project_link
from dashboard.tables import job_rows, rows_for
from dashboard.views.efficiency import job_history, job_use
from dashboard.views.job_list import LIST_TOPICS, PAGE_SIZE
from dashboard.views.subjects import job_subject, possible_names, was_acted_on, watched_job
from dashboard.views.waiting import WAITING_TOPICS, waiting_context
from fleet.db import fingerprint
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness
from fleet.providers.errors import told
from fleet.providers.reports import JobKind
from jobs.failures.evidence import earlier_failures, failure_of, log_locations, why_stuck
from jobs.failures.wording import cause_of
from jobs.logs import DOWNLOAD_BYTES, TAIL_BYTES, Log, may_read_log, read_log, why_no_log, why_not_theirs
from jobs.models import OLDEST_FIRST, Attempt, Job, Training
from jobs.permissions import visible_jobs
from jobs.queue.clashes import clash_of
from jobs.sync.linking import backing_jobs
from jobs.timeline import node_shares, starts_of, timeline
from jobs.training import outlook

MAX_LOG_LINES = 2000
LOG_TEXT = "div#log-text"  # the element that follows a log, as htmx names it in its headers
CURVE_TITLES = {
    "loss": "Loss",
    "eval_loss": "Eval loss",
    "learning_rate": "Learning rate",
    "accuracy": "Accuracy",
    "reward": "Reward",
}
METRIC_NAMES = {**CURVE_TITLES, "grad_norm": "Gradient norm"}


def job_page(request: SignedInRequest, pk: int) -> HttpResponse:
    with latest_version(request):
        asked, names, led = watched_job(pk), possible_names(request.user), reader_of(request).reach
    if asked is None:
        raise Http404

    def job_and_work(actor: Actor) -> tuple[Job, Job]:
        job = get_object_or_404(visible_jobs(actor).select_related("provider"), pk=pk)
        return job, backing_jobs([job])[pk] if job.kind == JobKind.SERVER else job

    def charts(actor: Actor, sources: list[Freshness]) -> Context:
        _, work = job_and_work(actor)
        return {"history": job_history(request, work, _attempts(work)[-1])}

    def waiting(actor: Actor, sources: list[Freshness]) -> Context:
        return waiting_context(actor, job_and_work(actor)[0])

    def content(actor: Actor, sources: list[Freshness]) -> Context:
        job, work = job_and_work(actor)
        attempts = _attempts(job)
        its_attempts = attempts if work is job else _attempts(work)
        shares = node_shares(its_attempts[-1])
        nodes = list(work.provider.nodes.filter(name__in=work.nodes))
        children = _related(actor, job, parent=job.native_id)[:PAGE_SIZE] if job.kind == JobKind.SERVICE else []
        current = not any(item.stale and item.provider == job.provider for item in sources)
        failure = failure_of(job, attempts, its_attempts)
        node_ids = {node.name: node.pk for node in nodes}
        return {
            "job": job,
            "row": rows_for(actor, [job])[0],
            "work": work,
            "project_link": project_link(job.project, known=actor.may_see(job)),
            "front": visible_jobs(actor).filter(pk=job.front_id).first() if job.front_id else None,
            "parent": _related(actor, job, native_id=job.parent).first() if job.parent else None,
            "rows": job_rows(list(children)),
            "start": starts_of([job], {job.pk: work}).get(job.pk),
            "training": _training(actor, job, attempts[-1], current=current) if asked.trains else None,
            "clash": clash_of(actor, work),
            "failure": failure,
            "cause": failure and cause_of(failure),
            "stuck": why_stuck(job, work),
            "earlier_failures": earlier_failures(attempts),
            "why_no_log": why_no_log(actor, job, work),
            "log_locations": log_locations(actor, job, work),
            "timeline": timeline(job, attempts),
            "blamed_node": node_ids.get(failure.node) if failure else None,
            "shares": [(share, node_ids.get(share.node)) for share in shares],
            "use": job_use(work, its_attempts, nodes, sources if work is job else ()),
            "stop_verbs": ("stop", "stop_array"),
            "actions": actions_on(actor, job) if was_acted_on(("job", pk)) else [],
        }

    # Its owner and its leads have buttons, a log and notices that others lack. A deployment's page lists other jobs.
    common = request.user.sees_everyone and asked.owner not in names and (asked.provider, asked.project) not in led
    topics = [NOTICES_TOPIC, *(LIST_TOPICS if asked.kind == JobKind.SERVICE else ())]
    fragment = Fragment(topics, content, common, subject=job_subject(pk))
    inserts = {"charts": Fragment([], charts, request.user.sees_everyone, subject=fragment.subject, can_wait=True)}
    if asked.waits:
        inserts["waiting"] = Fragment(WAITING_TOPICS, waiting, common, subject=fragment.subject, can_wait=True)

    def frame() -> Context:
        return {"job": get_object_or_404(Job.objects.only("label", "name"), pk=pk)}

    site = state_for(request).site_of(asked.provider)
    return live_view(request, "jobs/job", fragment, frame, site=site, inserts=inserts)


def _related(actor: Actor, job: Job, **wanted: str) -> QuerySet[Job]:
    found = visible_jobs(actor).filter(provider=job.provider, **wanted)
    return found.prefetch_related("provider").order_by("-submitted_at", "-pk")


def _attempts(job: Job) -> list[Attempt]:
    return list(
        job.attempts.order_by(*OLDEST_FIRST).select_related("gpu_use", "failure").prefetch_related("allocations")
    )


def _training(actor: Actor, job: Job, attempt: Attempt, *, current: bool) -> Context | None:
    training = Training.objects.filter(attempt=attempt, step__isnull=False).first()
    if training is None:
        return None
    view = outlook(job, training, current=current)
    curves = {name: training.curves.get(name, []) for name in CURVE_TITLES}
    drawn = {name: curve for name, curve in curves.items() if any(value is not None for _, value in curve)}
    return {
        "outlook": view,
        "suggestion": suggest(actor, job, view.needed_minutes) if view.needed_minutes else None,
        "moved_at": training.moved_at,
        "not_numbers": [METRIC_NAMES[name].lower() for name in view.nan_in],
        "charts": [StepChart(CURVE_TITLES[name], curve, training.step or 1) for name, curve in drawn.items()],
    }


def job_log(request: SignedInRequest, pk: int) -> HttpResponse:
    actor = request.user.as_actor()
    job = get_object_or_404(visible_jobs(request.user.as_actor()).select_related("provider"), pk=pk)
    if not may_read_log(actor, job):
        raise PermissionDenied(why_not_theirs(actor, job))
    work = backing_jobs([job])[job.pk]
    given = parameters(request, "q", "part")
    download = "download" in request.GET
    following = request.htmx.source == LOG_TEXT
    # An ended job's log is not read again, but its page keeps asking: the job can be run again.
    final = f"ended-{fingerprint([work.pk, work.attempt, given])}" if job.ended and work.ended else ""
    if final and request.headers.get("X-Log-Version") == final:
        return HttpResponse(status=204)
    why_not = why_no_log(actor, job, work)
    log = (
        Log([], error=why_not) if why_not else read_log(work, given["part"], DOWNLOAD_BYTES if download else TAIL_BYTES)
    )
    if download and not log.error:
        return _log_file(job, log)
    lines = [line for line in log.lines if given["q"].lower() in line.lower()]
    context = {
        "job": job,
        "given": given,
        "log": log,
        "error": told(log.error, admin=actor.is_admin),
        "following": following,
        "text": "\n".join(lines[-MAX_LOG_LINES:]),
        "shown": len(lines[-MAX_LOG_LINES:]),
        "cut": log.cut or len(lines) > MAX_LOG_LINES,
    }
    if not request.htmx:
        return render(request, "logs/page.html", context)
    if request.htmx.target != LOG_TEXT:
        return render(request, "logs/card.html", context)
    html = render_to_string("logs/text.html", context, request)
    version = final if final and not log.transient else str(fingerprint(html.encode()))
    if request.headers.get("X-Log-Version") == version:
        return HttpResponse(status=204)
    return HttpResponse(html, headers={"X-Log-Version": version})


def _log_file(job: Job, log: Log) -> HttpResponse:
    note = (
        [f"[Cut by gpudeck: this is only the end of the log, {DOWNLOAD_BYTES >> 20} MiB at most.]"] if log.cut else []
    )
    headers = {"Content-Disposition": f'attachment; filename="job-{job.pk}.log"'}
    return HttpResponse("\n".join([*note, *log.lines, ""]), content_type="text/plain; charset=utf-8", headers=headers)
