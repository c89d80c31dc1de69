from datetime import timedelta

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import Count, Q, QuerySet, Sum
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.http import require_http_methods, require_safe

from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.alerts.models import SETTINGS_TOPIC, TOPIC
from dashboard.alerts.views import button
from dashboard.editing import atomic_post, report_kept, row_to_edit
from dashboard.live import Context, Fragment, live_view
from dashboard.pagination import page_of
from dashboard.reclaim import exemptions
from dashboard.reclaim.forms import PolicyForm, audit_values
from dashboard.reclaim.models import Case, IndexOrder, Policy, active_exemptions, visible_cases
from fleet import audit
from fleet.models import ChangeCounter, Provider
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness
from jobs.permissions import visible_jobs

PAGE_SIZE = 30
EXEMPTIONS_SHOWN = 100
SUMMED_DAYS = 30


def overview(request: SignedInRequest) -> HttpResponse:
    if not request.user.as_actor().is_operator:
        raise PermissionDenied("Only operators can see this.")
    only_stops = bool(request.GET.get("stops"))

    def content(actor: Actor, sources: list[Freshness]) -> Context:
        cases = visible_cases(actor).select_related("job", "action", "first_warning", "second_warning")
        cases = cases.exclude(stopped_at=None) if only_stops else cases
        cases = cases.annotate(is_open=Q(closed_at=None)).prefetch_related("job__provider")
        confirmed = IndexOrder.objects.in_bulk()
        measured = {item.provider.site for item in sources if item.measures}
        schedulers = [item.provider for item in sources if any(feed.name == "nodes" for feed in item.feeds)]
        return {
            "policies": _policies(),
            "totals": _totals(),
            "days": SUMMED_DAYS,
            "page": page_of(request, cases, {"open": "is_open"}, "-open", PAGE_SIZE),
            "only_stops": only_stops,
            "exemptions": active_exemptions().select_related("job").order_by("-pk")[:EXEMPTIONS_SHOWN],
            "orders": [(item, confirmed.get(item.pk)) for item in schedulers if item.site in measured],
        }

    return live_view(request, "reclaim/overview", Fragment([TOPIC, SETTINGS_TOPIC, "actions"], content, common=True))


@require_safe
def policy_list(request: SignedInRequest) -> HttpResponse:
    require_admin(request)
    return render(request, "reclaim/policies.html", {"policies": _policies()})


def _policies() -> QuerySet[Policy]:
    return Policy.objects.select_related("provider").order_by("provider__name", "project")


def _totals() -> Context:
    recent = Case.objects.filter(stopped_at__gt=timezone.now() - timedelta(days=SUMMED_DAYS))
    sums = {"jobs": Count("job", distinct=True), "saved": Sum("saved_gpu_hours"), "known": Count("saved_gpu_hours")}
    return {
        "open": Case.objects.filter(closed_at=None).aggregate(jobs=Count("pk"), gpus=Sum("gpus")),
        "trial": recent.filter(trial=True).aggregate(**sums),
        "real": recent.filter(action__state="confirmed").aggregate(**sums),
    }


@require_http_methods(["GET", "POST"])
@atomic_post
def edit_policy(request: SignedInRequest, pk: int | None = None) -> HttpResponse:
    require_admin(request)
    policy = row_to_edit(request, Policy, pk) if pk else Policy()
    form = PolicyForm(request.POST if request.method == "POST" else None, policy)
    if not form.is_valid():
        title = f"Policy for {policy}" if pk else "Add policy"
        return render(request, "reclaim/policy.html", {"form": form, "title": title})
    policy.changed_by = request.user.username
    with audit.changing("policy", policy, audit_values):
        form.save()
    ChangeCounter.bump(SETTINGS_TOPIC)
    messages.success(request, f"The policy for {policy} is saved.")
    report_kept(request, form.kept)
    return redirect("reclaim")


@button
def remove_policy(request: SignedInRequest, pk: int) -> None:
    require_admin(request)
    policy = get_object_or_404(Policy, pk=pk)
    with audit.changing("policy", policy, audit_values):
        policy.delete()
    ChangeCounter.bump(SETTINGS_TOPIC)


@button
@transaction.atomic
def set_order(request: SignedInRequest, pk: int, confirmed: bool) -> None:
    require_admin(request)
    provider = get_object_or_404(Provider, pk=pk)
    was = IndexOrder.objects.filter(provider=provider).exists()
    verb, label = "confirm" if confirmed else "withdraw", f"the order of GPUs on {provider}"
    audit.record(verb, "policy", provider, {"confirmed": was}, {"confirmed": confirmed}, label=label)
    if confirmed:
        IndexOrder.objects.get_or_create(provider=provider, defaults={"confirmed_by": request.user.username})
    else:
        IndexOrder.objects.filter(provider=provider).delete()
    ChangeCounter.bump(SETTINGS_TOPIC)


@button
def keep(request: SignedInRequest, pk: int, for_good: bool = False) -> None:
    actor = request.user.as_actor()
    exemptions.keep(actor, get_object_or_404(visible_jobs(actor), pk=pk), for_good=for_good)


@button
def release(request: SignedInRequest, pk: int) -> None:
    actor = request.user.as_actor()
    exemptions.release(actor, get_object_or_404(visible_jobs(actor), pk=pk))
