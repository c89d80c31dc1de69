"""The admins' list of open invitations with its buttons, and the page on which someone accepts theirs."""

from django.conf import settings
from django.contrib import messages
from django.contrib.auth import login
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.forms import SetPasswordForm
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_GET, require_POST

from dashboard.accounts.models import User
from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.pagination import page_of
from dashboard.people import invitations
from dashboard.people.invitations import STATES, state_of, trouble_of
from dashboard.people.onboarding.files import download
from fleet.actions.targets import Refusal
from fleet.providers.utils.text import counted

PAGE_SIZE = 50


@require_GET
def invitation_list(request: SignedInRequest) -> HttpResponse:
    require_admin(request)
    return _list_page(request)


def _list_page(request: SignedInRequest, problem: str = "") -> HttpResponse:
    counts, wanted = invitations.counts_by_state(), request.GET.get("state", "")
    chosen = invitations.in_state(wanted) if wanted in STATES else invitations.unanswered()
    page = page_of(request, chosen, {"person": "user__username"}, "person", PAGE_SIZE)
    context = {
        "page": page,
        "rows": [(item, state_of(item), trouble_of(item)) for item in page.rows],
        "counts": counts,
        "wanted": wanted,
        "in_all": sum(counts.values()),
        "to_repeat": len(invitations.worth_repeating()),
        "mail": bool(settings.EMAIL_HOST),
        "problem": problem,
    }
    return render(request, "people/invitations.html", context, status=409 if problem else 200)


@require_POST
def invite(request: SignedInRequest, pk: int) -> HttpResponse:
    require_admin(request)
    person = get_object_or_404(User, pk=pk)
    try:
        mailed = invitations.invite([person])
    except Refusal as refusal:
        return _list_page(request, str(refusal))
    how = "Their mail is on its way." if mailed else "No mail reaches them, so pass on the link below."
    messages.success(request, f"{person} is invited. {how}")
    return redirect("invitations") if mailed and "listed" in request.POST else redirect("person", pk)


@require_POST
def withdraw(request: SignedInRequest, pk: int) -> HttpResponse:
    require_admin(request)
    person = get_object_or_404(User, pk=pk)
    try:
        invitations.withdraw(person)
    except Refusal as refusal:
        return _list_page(request, str(refusal))
    messages.success(request, f"The invitation of {person} is withdrawn.")
    return redirect("invitations") if "listed" in request.POST else redirect("person", pk)


@require_POST
def repeat(request: SignedInRequest) -> HttpResponse:
    require_admin(request)
    people = invitations.worth_repeating()
    invitations.invite(people)
    messages.success(request, f"{counted(len(people), 'invitation')} made anew.")
    return redirect("invitations")


@require_GET
def links_file(request: SignedInRequest) -> HttpResponseBase:
    require_admin(request)
    return download("invitations.csv", iter(invitations.to_pass_on()))


@login_not_required
def accept(request: HttpRequest, secret: str) -> HttpResponse:
    """Opening the page uses nothing up, since mail filters open links too."""
    if invited := invitations.holder(secret):
        form = SetPasswordForm(invited, request.POST if request.method == "POST" else None)
        if not form.is_valid():
            return render(request, "people/accept.html", {"form": form, "invited": invited})
        if user := invitations.accept(secret, invited, form.cleaned_data["new_password1"]):
            login(request, user)
            return redirect("overview")
    return render(request, "people/accept.html", status=404)
