"""How buttons and dialogs are answered."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.core.exceptions import PermissionDenied
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from dashboard.accounts.permissions import SignedInRequest
from dashboard.live import Context
from fleet.actions.targets import Refusal


def require_operator(request: SignedInRequest) -> None:
    if not request.user.as_actor().is_operator:
        raise PermissionDenied("Only operators can see this.")


def dialog(request: SignedInRequest, template: str, context: Context, status: int = 200) -> HttpResponse:
    frame = "actions/in_dialog.html" if request.htmx else "actions/in_page.html"
    response = render(request, template, {"frame": frame, "noun": "alert", **context}, status=status)
    response["X-Fragment"] = "dialog"
    response["HX-Retarget"], response["HX-Reswap"] = "#dialog", "innerHTML"
    if request.method == "POST":
        response["HX-Trigger"] = "changed"
    return response


def refused(request: SignedInRequest, refusal: Refusal) -> HttpResponse:
    context = {"verb": {"label": "Not possible"}, "text": refusal, "tone": "bad"}
    return dialog(request, "alerts/said.html", context, refusal.status)


def button(act: Callable[..., object]) -> Callable[..., HttpResponse]:
    """The view of a button in a live page, which then shows the effect. A refusal opens the dialog."""

    @wraps(act)
    def view(request: SignedInRequest, **parts: Any) -> HttpResponse:
        try:
            act(request, **parts)
        except Refusal as refusal:
            return refused(request, refusal)
        return HttpResponse(status=204, headers={"HX-Trigger": "changed"}) if request.htmx else redirect("alerts")

    return require_POST(view)
