"""Each person's own page: what they hear of, and the GPUs that they wait for."""

from django import forms
from django.contrib import messages
from django.db import transaction
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.utils import timezone
from django.views.decorators.http import require_http_methods, require_POST

from dashboard.accounts.permissions import SignedInRequest
from dashboard.alerts import watches
from dashboard.alerts.delivery import outbox
from dashboard.alerts.delivery.audience import Audience, why_unreachable
from dashboard.alerts.kinds import TOPICS
from dashboard.alerts.models import TOPIC, Preference
from dashboard.alerts.pages.answers import button, refused
from dashboard.live import Context, live_view
from fleet import audit
from fleet.actions.targets import Forbidden, Refusal
from fleet.polling.freshness import Freshness

MESSAGES_SHOWN = 15


class WatchForm(forms.Form):
    gpus = forms.IntegerField(min_value=1, max_value=100_000, initial=1, label="How many")
    model = forms.CharField(max_length=255, widget=forms.Select)
    one_node = forms.BooleanField(required=False, label="On one node")


@require_http_methods(["GET", "POST"])
def notifications(request: SignedInRequest) -> HttpResponse:
    user = request.user
    topics = [topic for topic in TOPICS.values() if topic.personal or user.is_staff]
    form = WatchForm(request.POST if request.method == "POST" else None)
    if form.is_valid():
        try:
            watches.add(user.as_actor(), **form.cleaned_data)
        except Forbidden as refusal:
            return refused(request, refusal)
        except Refusal as refusal:
            form.add_error(None, str(refusal))
        else:
            return redirect("notifications")

    def content(sources: list[Freshness]) -> Context:
        return {
            "watches": user.watches.filter(expires_at__gt=timezone.now()).order_by("-pk"),
            "deliveries": user.deliveries.order_by("-pk")[:MESSAGES_SHOWN],
        }

    def frame() -> Context:
        audience, models = Audience(), watches.gpu_models()
        form.fields["model"].widget.choices = [(model, model.upper() if model.islower() else model) for model in models]
        choices = [(topic, audience.hears(user, topic.name)) for topic in topics]
        return {
            "unreachable": why_unreachable(user),
            "groups": {
                "About your own jobs": [item for item in choices if item[0].personal],
                "About the fleet": [item for item in choices if not item[0].personal],
            },
            "form": form if models and user.as_actor().can_act else None,
        }

    return live_view(request, "alerts/notifications", [TOPIC, "deliveries"], content, frame)


@require_POST
@transaction.atomic
def choose(request: SignedInRequest) -> HttpResponse:
    offered = [name for name, topic in TOPICS.items() if topic.personal or request.user.is_staff]
    choices = {name: name in request.POST.getlist("topic") for name in offered}
    audience = Audience()
    before = {TOPICS[name].label: audience.hears(request.user, name) for name in offered}
    after = {TOPICS[name].label: choices[name] for name in offered}
    audit.record("change", "notification", request.user, before, after, concerns=request.user.pk)
    Preference.objects.update_or_create(user=request.user, defaults={"choices": choices})
    messages.success(request, "Your choices are saved.")
    return redirect("notifications")


@button
@transaction.atomic
def send_test(request: SignedInRequest) -> None:
    audit.record("test", "notification", request.user, concerns=request.user.pk)
    outbox.post_test(request.user, request.user)


@button
def remove_watch(request: SignedInRequest, pk: int) -> None:
    watches.remove(get_object_or_404(request.user.watches, pk=pk))
