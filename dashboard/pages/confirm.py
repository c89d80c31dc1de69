"""Confirming and requesting an action on one job or node, or on a selection."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from django import forms
from django.core.exceptions import PermissionDenied
from django.db.models import Model
from django.http import Http404, HttpResponse
from django.shortcuts import render
from django.urls import reverse
from django.views.decorators.http import require_http_methods

from dashboard.accounts.access import SignedInRequest
from dashboard.pages.listing import whole_number
from fleet.actions.request import MAX_REASON, Offer, offers, request_action
from fleet.actions.targets import Refusal, Targets, Verb, targets_named
from fleet.broker import nudge_action
from fleet.models import Action
from fleet.people import Actor
from jobs.actions import MAX_EXTENSION, allowance_left

MAX_SELECTION = 500


class ConfirmForm(forms.Form):
    key = forms.UUIDField(widget=forms.HiddenInput, initial=uuid.uuid4)  # makes a double click one request
    source = forms.ChoiceField(choices=[("web", "web"), ("admin", "admin")], widget=forms.HiddenInput)
    reason = forms.CharField(max_length=MAX_REASON, required=False)

    def __init__(self, verb: Verb, data: Any = None, source: str = "web") -> None:
        super().__init__(data, initial={"source": source})
        self.fields["reason"].required = verb.needs_reason

    def params(self) -> dict[str, Any]:
        return {}


class ExtendForm(ConfirmForm):
    amount = forms.DecimalField(min_value=0, max_value=MAX_EXTENSION, initial=1)
    unit = forms.TypedChoiceField(
        choices=[(1, "minutes"), (60, "hours"), (1440, "days")],
        coerce=int,
        initial=60,
        widget=forms.Select({"aria-label": "Unit"}),
    )
    override = forms.BooleanField(required=False)

    def params(self) -> dict[str, Any]:
        minutes = round(self.cleaned_data["amount"] * self.cleaned_data["unit"])
        return {"minutes": minutes, "override": True} if self.cleaned_data["override"] else {"minutes": minutes}


@dataclass(frozen=True)
class Choice:
    item: Model
    label: str
    owner: str | None
    attempt: str
    group: tuple[int, str]
    offer: Offer


@require_http_methods(["GET", "POST"])
def confirm(request: SignedInRequest, target_type: str, verb_name: str) -> HttpResponse:
    targets = targets_named(target_type)
    verb = targets.verb(verb_name)
    if verb is None:
        raise Http404
    if not request.user.as_actor().can_act:
        raise PermissionDenied("Viewers cannot act.")
    if request.method == "GET":
        return confirmation(request, targets, verb, _load(targets, request.GET.getlist("id")))
    seen = dict(value.partition(":")[::2] for value in request.POST.getlist("target"))
    items = _load(targets, list(seen))
    form = _form_class(verb)(verb, request.POST)
    if not items or len(items) > MAX_SELECTION or not form.is_valid():
        return confirmation(request, targets, verb, items, form=form, status=422)
    accepted, refused = _request_all(request.user.as_actor(), items, seen, verb, form)
    if not accepted:
        return confirmation(request, targets, verb, items, form=form, refused=refused, status=refused[0][1].status)
    watch = reverse("outcome") + "?" + urlencode([("id", action.pk) for action in accepted])
    return _dialog(
        request,
        "actions/requested.html",
        {"verb": verb, "noun": targets.name, "actions": accepted, "refused": refused, "watch": watch},
    )


def confirmation(
    request: SignedInRequest,
    targets: Targets[Any],
    verb: Verb,
    items: Sequence[Model],
    *,
    source: str = "web",
    form: ConfirmForm | None = None,
    refused: Sequence[tuple[Model, Refusal]] = (),
    status: int = 200,
) -> HttpResponse:
    actor = request.user.as_actor()
    too_many = len(items) > MAX_SELECTION
    choices = [] if too_many else [_choice(actor, targets, verb, item) for item in items]
    if verb.whole_group:  # one request for each group, however many of its rows are ticked
        choices = list({choice.group: choice for choice in sorted(choices, key=lambda c: not c.offer.blocked)}.values())
    possible = [choice for choice in choices if not choice.offer.blocked]
    context = {
        "verb": verb,
        "noun": targets.name,
        "address": reverse(f"{targets.name}_act", args=[verb.name]),
        "form": form or _form_class(verb)(verb, source=source),
        "possible": possible,
        "blocked": [choice for choice in choices if choice.offer.blocked],
        "consequences": list(dict.fromkeys(filter(None, (choice.offer.consequence for choice in possible)))),
        "refused": refused,
        "too_many": too_many and MAX_SELECTION,
        "is_operator": actor.is_operator,
    }
    if verb.name == "extend" and len(possible) == 1:
        job: Any = possible[0].item
        context["ceiling"] = job.provider.offline_adapter().time_ceiling(job.as_report())
        context["allowance"] = None if actor.is_operator else allowance_left(job)
    return _dialog(request, "actions/confirm.html", context, status)


def _form_class(verb: Verb) -> type[ConfirmForm]:
    return ExtendForm if verb.name == "extend" else ConfirmForm


def _load(targets: Targets[Any], ids: Sequence[str]) -> list[Model]:
    wanted = [pk for pk in map(whole_number, ids) if pk]
    return list(targets.model._default_manager.filter(pk__in=wanted).prefetch_related("provider").order_by("pk"))


def _choice(actor: Actor, targets: Targets[Any], verb: Verb, item: Model) -> Choice:
    subject = targets.subject(item)
    absent = Offer(verb, "This action does not apply here.", "")
    offer = next((offer for offer in offers(actor, item) if offer.verb == verb), absent)
    return Choice(
        item,
        subject.label,
        subject.owner,
        subject.attempt,
        (subject.provider.pk, subject.group or f"#{item.pk}"),
        offer,
    )


def _request_all(
    actor: Actor, items: Sequence[Model], seen: dict[str, str], verb: Verb, form: ConfirmForm
) -> tuple[list[Action], list[tuple[Model, Refusal]]]:
    accepted, refused = [], []
    for item in items:
        try:
            action = request_action(
                actor,
                item,
                verb.name,
                source=form.cleaned_data["source"],
                params=form.params(),
                reason=form.cleaned_data["reason"],
                attempt=seen.get(str(item.pk), ""),
                key=f"{form.cleaned_data['key']}:{item.pk}",
                nudge=False,
            )
            accepted.append(action)
        except Refusal as refusal:
            refused.append((item, refusal))
    # Each finished action nudges the next, so a few are enough, and a broker that is away costs one wait.
    all(nudge_action(action.pk) for action in accepted[:4])
    return accepted, refused


def _dialog(request: SignedInRequest, template: str, context: dict[str, Any], status: int = 200) -> HttpResponse:
    frame = "actions/in_dialog.html" if request.htmx else "actions/in_page.html"
    response = render(request, template, {**context, "frame": frame}, status=status)
    response["X-Fragment"] = "dialog"  # shown whatever its status
    return response
