"""The page behind a warning's link, for someone who cannot sign in."""

from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from dashboard.reclaim import exemptions
from dashboard.reclaim.keep_links import warned
from fleet import audit
from fleet.actions.targets import Refusal


@login_not_required
def keep(request: HttpRequest, secret: str) -> HttpResponse:
    """Opening the page changes nothing, since mail filters open links too."""
    if (found := warned(secret)) is None:
        return render(request, "reclaim/keep.html", status=404)
    case, owner = found
    if request.method != "POST":
        return render(request, "reclaim/keep.html", {"case": case})
    try:
        with audit.acting_as(audit.Author(owner.username, "mail", owner.pk)):
            exemption = exemptions.keep(owner.as_actor(), case.job)
    except Refusal as refusal:
        return render(request, "reclaim/keep.html", {"case": case, "problem": str(refusal)}, status=409)
    return render(request, "reclaim/keep.html", {"case": case, "exemption": exemption})
