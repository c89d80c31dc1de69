from django.core.exceptions import PermissionDenied
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.http import require_POST

from dashboard.accounts.access import SignedInRequest
from dashboard.pages.live import Context
from dashboard.pages.rows import rows_for
from fleet.actions.targets import Forbidden
from fleet.metrics.meanings import meaning
from fleet.models import Fault, Node
from fleet.people import Actor
from fleet.sites import clear_fault
from jobs.faults import jobs_hit
from jobs.privacy import visible_jobs

PAST_SHOWN = 15


def node_faults(actor: Actor, node: Node, open_faults: list[Fault]) -> list[Context]:
    """The open ones and the latest past ones, each with the jobs that were on its GPU."""
    past = Fault.objects.filter(machine=node.machine, ended_at__isnull=False).order_by("-seen_at")[:PAST_SHOWN]
    faults = [*reversed(open_faults), *past]
    hit = jobs_hit(node, faults)
    ids = {job.pk for jobs in hit.values() for job in jobs}
    shown = ids if actor.sees_everyone else set(visible_jobs(actor).filter(pk__in=ids).values_list("pk", flat=True))
    return [
        {
            "fault": fault,
            "meaning": meaning(fault.kind, fault.code),
            "rows": rows_for(actor, [job for job in hit[fault.pk] if job.pk in shown]),
            "hit": bool(hit[fault.pk]),
        }
        for fault in faults
    ]


@require_POST
def clear(request: SignedInRequest, pk: int) -> HttpResponse:
    try:
        clear_fault(request.user.as_actor(), get_object_or_404(Fault, pk=pk))
    except Forbidden as refusal:
        raise PermissionDenied(str(refusal)) from None
    return HttpResponse(status=204, headers={"HX-Trigger": "changed"}) if request.htmx else redirect("nodes")
