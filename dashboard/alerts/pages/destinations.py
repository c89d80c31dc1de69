"""Where alerts go besides people's own mail, and the log of every message."""

from typing import Any

from django import forms
from django.conf import settings
from django.contrib import messages
from django.db import transaction
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_http_methods

from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.alerts.delivery import outbox
from dashboard.alerts.delivery.services import SERVICES, BadAddress, service_of
from dashboard.alerts.kinds import DESTINATION_DEFAULTS, TOPICS
from dashboard.alerts.models import TOPIC, Delivery, DeliveryState, Destination
from dashboard.alerts.pages.answers import button
from dashboard.links import site_address
from dashboard.live import Context, live_view
from dashboard.pagination import page_of
from fleet import audit, encryption
from fleet.models import ChangeCounter
from fleet.polling.freshness import Freshness

PAGE_SIZE = 30
MOST = 50


class DestinationForm(forms.ModelForm):  # type: ignore[type-arg]
    address = forms.CharField(
        widget=forms.PasswordInput({"autocomplete": "new-password"}),
        help_text="An e-mail address, a service's own webhook address, or an Apprise address such as "
        f"jsons://HOST/PATH. It is stored encrypted and never shown. Services: {', '.join(SERVICES)}.",
    )
    topics = forms.MultipleChoiceField(
        choices=[(name, topic.label) for name, topic in TOPICS.items()],
        widget=forms.CheckboxSelectMultiple,
        required=False,
    )

    class Meta:
        model = Destination
        fields = ["name", "topics", "names", "enabled"]
        labels = {"enabled": "Switched on", "names": "Names of people, projects and jobs"}

    def __init__(self, data: Any, instance: Destination) -> None:
        super().__init__(data, instance=instance)
        self.fields["names"].required = False  # a post without it leaves the choice as it is
        self.fields["names"].help_text = (
            f"The privacy setting is {'on' if settings.PRIVATE_JOBS else 'off'}. "
            "Without names, a message says what happened and where, and links to the details."
        )
        if instance.pk:
            self.fields["address"].required = False
            hint = "Enter it again" if instance.needs_address else "Leave empty to keep it"
            self.fields["address"].widget.attrs["placeholder"] = hint

    def clean_address(self) -> str:
        if address := self.cleaned_data["address"]:
            try:
                self.instance.service = service_of(address)
            except BadAddress as error:
                raise forms.ValidationError(str(error)) from None
            self.instance.secret = encryption.encrypt({"address": address})
            self.instance.error = ""
        return ""

    def clean(self) -> None:
        super().clean()
        if not self.instance.pk and Destination.objects.count() >= MOST:
            self.add_error("name", f"There can be at most {MOST} destinations.")


def _described(destination: Destination) -> audit.Values:
    chosen = audit.values_of(destination, ("service", *DestinationForm.Meta.fields))
    return chosen | {"address": audit.Secret(destination.secret)}


def destination_list(request: SignedInRequest) -> HttpResponse:
    require_admin(request)
    only_undelivered = bool(request.GET.get("undelivered"))

    def content(sources: list[Freshness]) -> Context:
        log = Delivery.objects.exclude(state=DeliveryState.DELIVERED) if only_undelivered else Delivery.objects.all()
        return {
            "destinations": [
                (item, [topic.label for name, topic in TOPICS.items() if name in item.topics])
                for item in Destination.objects.all()
            ],
            "page": page_of(request, log, {"created": "created_at"}, "-created", PAGE_SIZE),
            "only_undelivered": only_undelivered,
        }

    def frame() -> Context:
        return {"has_mail": bool(settings.EMAIL_HOST), "guessed_address": not settings.PUBLIC_URL and site_address()}

    return live_view(request, "alerts/destinations", [TOPIC, "deliveries"], content, frame)


@sensitive_post_parameters("address")
@require_http_methods(["GET", "POST"])
def edit(request: SignedInRequest, pk: int | None = None) -> HttpResponse:
    require_admin(request)
    destination = get_object_or_404(Destination, pk=pk) if pk else Destination(topics=DESTINATION_DEFAULTS)
    title = f"Edit {destination}" if pk else "Add destination"
    form = DestinationForm(request.POST if request.method == "POST" else None, destination)
    if not form.is_valid():
        return render(request, "alerts/destination.html", {"form": form, "title": title})
    with audit.changing("destination", destination, _described):
        form.save()
    ChangeCounter.bump("deliveries")
    messages.success(request, f"{destination} is saved. Send it a test to see that it works.")
    return redirect("destinations")


@button
@transaction.atomic
def send_test(request: SignedInRequest, pk: int) -> None:
    require_admin(request)
    destination = get_object_or_404(Destination, pk=pk)
    audit.record("test", "destination", destination)
    outbox.post_test(destination, request.user)


@button
def remove(request: SignedInRequest, pk: int) -> None:
    require_admin(request)
    destination = get_object_or_404(Destination, pk=pk)
    with audit.changing("destination", destination, _described):
        outbox.drop(destination.deliveries.all(), "Its destination was removed.")
        destination.delete()
    ChangeCounter.bump("deliveries")
