"""Extension requests: the dialog that asks, and the list in which operators decide."""

from django import forms
from django.http import HttpResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_http_methods

from dashboard.accounts.permissions import SignedInRequest
from dashboard.alerts import extensions
from dashboard.alerts.models import TOPIC, ExtensionRequest, RequestState
from dashboard.alerts.pages.answers import button, dialog, refused
from dashboard.alerts.visibility import visible_requests
from dashboard.forms import ExtendForm
from dashboard.live import Context, live_view
from dashboard.pagination import page_of
from fleet.actions.request import MAX_REASON
from fleet.actions.targets import Refusal
from fleet.polling.freshness import Freshness
from jobs.permissions import visible_jobs

PAGE_SIZE = 30
PENDING_SHOWN = 200


class AskForm(forms.Form):
    attempt = forms.CharField(widget=forms.HiddenInput, required=False, strip=False)
    amount = ExtendForm.base_fields["amount"]
    unit = ExtendForm.base_fields["unit"]
    reason = forms.CharField(max_length=MAX_REASON, label="Why you need it")


@require_http_methods(["GET", "POST"])
def ask(request: SignedInRequest, pk: int) -> HttpResponse:
    actor = request.user.as_actor()
    job = get_object_or_404(visible_jobs(actor), pk=pk)
    if refusal := extensions.why_no_request(actor, job):
        return refused(request, refusal)
    typed = {name: request.GET[name] for name in ("amount", "unit", "reason") if request.GET.get(name)}
    data = request.POST if request.method == "POST" else None
    form = AskForm(data, initial={"attempt": extensions.attempt_of(job), **typed})
    if form.is_valid():
        given = form.cleaned_data
        try:
            extensions.ask(actor, job, round(given["amount"] * given["unit"]), given["reason"], given["attempt"])
        except Refusal as error:
            form.add_error(None, str(error))
        else:
            text = "An operator will decide. The answer will show on the job's page."
            return dialog(request, "alerts/said.html", {"verb": {"label": "Request sent"}, "text": text, "noun": "job"})
    context = {"verb": {"label": "Ask for more time"}, "form": form, "job": job, "noun": "job"}
    return dialog(request, "alerts/ask.html", context)


def request_list(request: SignedInRequest) -> HttpResponse:
    actor = request.user.as_actor()

    def content(sources: list[Freshness]) -> Context:
        requests = visible_requests(actor).select_related("job", "action").prefetch_related("job__provider")
        pending = requests.filter(state=RequestState.PENDING).order_by("pk")[:PENDING_SHOWN]
        decided = requests.exclude(state=RequestState.PENDING)
        return {
            "pending": [decision(item) for item in pending],
            "page": page_of(request, decided, {"decided": "decided_at"}, "-decided", PAGE_SIZE),
        }

    return live_view(request, "alerts/requests", [TOPIC, "actions"], content)


def decision(item: ExtensionRequest) -> Context:
    """What an operator must know before the one click."""
    return {"item": item, "offer": extensions.extend_offer(item.job), "past_ceiling": extensions.past_ceiling(item)}


def _request(pk: int) -> ExtensionRequest:
    return get_object_or_404(ExtensionRequest, pk=pk)


@button
def approve(request: SignedInRequest, pk: int) -> None:
    override = request.GET.get("override") == "1"
    extensions.approve(request.user.as_actor(), _request(pk), source="web", override=override)


@button
def decline(request: SignedInRequest, pk: int) -> None:
    extensions.decline(request.user.as_actor(), _request(pk))


@button
def withdraw(request: SignedInRequest, pk: int) -> None:
    extensions.withdraw(request.user.as_actor(), _request(pk))
