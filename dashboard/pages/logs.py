from django.core.exceptions import PermissionDenied
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, render
from django.template.loader import render_to_string

from dashboard.accounts.access import SignedInRequest
from dashboard.pages.listing import parameters
from fleet.rows import fingerprint
from jobs.logs import DOWNLOAD_BYTES, NOT_YOURS, TAIL_BYTES, Log, may_read_log, read_log, why_no_log
from jobs.models import Job
from jobs.privacy import visible_jobs
from jobs.store.workloads import backing_jobs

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
    version = final if final and not log.passing else str(fingerprint(html.encode()))
    if request.headers.get("X-Log-Version") == version:
        return HttpResponse(status=204)
    return HttpResponse(html, headers={"X-Log-Version": version})


def _download(job: Job, log: Log) -> HttpResponse:
    note = (
        [f"[Cut by gpudeck: this is only the end of the log, {DOWNLOAD_BYTES >> 20} MiB at most.]"] if log.cut else []
    )
    headers = {"Content-Disposition": f'attachment; filename="job-{job.pk}.log"'}
    return HttpResponse("\n".join([*note, *log.lines, ""]), content_type="text/plain; charset=utf-8", headers=headers)
