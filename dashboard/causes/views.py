"""The lines of a failed job's log that show its cause."""

from django.core.exceptions import PermissionDenied
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from dashboard.accounts.permissions import SignedInRequest
from fleet.providers.errors import told
from jobs.failures.evidence import latest_failure, read_evidence
from jobs.logs import may_read_log, why_not_theirs
from jobs.permissions import visible_jobs


def evidence(request: SignedInRequest, pk: int) -> HttpResponse:
    actor = request.user.as_actor()
    job = get_object_or_404(visible_jobs(actor).select_related("provider"), pk=pk)
    if not may_read_log(actor, job):
        raise PermissionDenied(why_not_theirs(actor, job))
    if not request.htmx:
        return redirect("job", pk)
    reading = read_evidence(latest_failure(job))
    error = reading.error and told(reading.error.explanation, admin=actor.is_admin)
    return render(request, "causes/lines.html", {"finding": reading.finding, "error": error})
