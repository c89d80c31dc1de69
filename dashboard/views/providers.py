"""The list of providers, and adding, editing, pausing and archiving one."""

from django.contrib import messages
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_POST
from django_htmx.http import HttpResponseClientRedirect

from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.forms import ProviderForm
from dashboard.live import Context, live_view
from fleet import config
from fleet.models import Feed, Provider
from fleet.polling.freshness import Freshness, freshness
from fleet.providers.base import Adapter, Finding
from fleet.providers.registry import kinds
from fleet.providers.reports import Incident, Panel
from fleet.sites import unmatched_nodes


def provider_list(request: SignedInRequest) -> HttpResponse:
    def content(sources: list[Freshness]) -> Context:
        shown = [item.shown_to(request.user.sees_everyone) for item in freshness(archived=True)]
        every = sorted(shown, key=lambda item: item.provider.archived_at is not None)
        unmatched = list(unmatched_nodes().order_by("sort_name").only("name", "provider_id"))
        return {
            "providers": [
                (
                    item,
                    *_describe(item.provider, request.user.sees_everyone),
                    [node for node in unmatched if node.provider_id == item.provider.pk],
                )
                for item in every
            ]
        }

    feeds = list(Feed.objects.values_list("succeeded_at", "duration", "due_at"))
    return live_view(request, "providers/list", [], content, depends_on=feeds)


def _describe(provider: Provider, with_names: bool) -> tuple[str, list[Incident], list[Panel]]:
    if provider.kind not in kinds():
        return provider.kind, [], []
    adapter = provider.offline_adapter()
    about = adapter.describe() if with_names else ""  # it can name the token's owner
    return f"{adapter.title} {about}", adapter.incidents(), adapter.panels()


@sensitive_post_parameters()
def add_provider(request: SignedInRequest) -> HttpResponse:
    require_admin(request)
    kind = request.GET.get("kind") or next(iter(kinds()))
    if kind not in kinds() or kinds()[kind].server_only:
        raise Http404
    return _form_page(request, kinds()[kind], None)


@sensitive_post_parameters()
def edit_provider(request: SignedInRequest, pk: int) -> HttpResponse:
    require_admin(request)
    provider = get_object_or_404(Provider, pk=pk, kind__in=kinds(), archived_at=None)
    return _form_page(request, provider.adapter_class, provider)


def _form_page(request: SignedInRequest, adapter: type[Adapter], provider: Provider | None) -> HttpResponse:
    form = ProviderForm(adapter, provider, request.POST if request.method == "POST" else None)
    findings: list[Finding] = []
    if form.is_valid() and "test" in request.POST:
        findings = config.test_connection(adapter, form.values)
    elif form.is_valid():
        config.save_provider(form.cleaned_data["name"], adapter, form.values)
        messages.success(request, f"{form.cleaned_data['name']} is saved.")
        return HttpResponseClientRedirect(reverse("providers")) if request.htmx else redirect("providers")
    context = {"form": form, "findings": findings, "adapter": adapter.title, "provider": provider}
    context["kinds"] = {kind: item.title for kind, item in kinds().items() if not item.server_only}
    # Only the findings are replaced, so a typed secret stays in its field without ever being sent back.
    return render(request, "providers/findings.html" if request.htmx else "providers/form.html", context)


@require_POST
def change_provider(request: SignedInRequest, pk: int, change: str) -> HttpResponse:
    require_admin(request)
    provider = get_object_or_404(Provider, pk=pk)
    if change in ("pause", "resume"):
        config.set_paused(provider, change == "pause")
    elif change in ("archive", "restore"):
        config.set_archived(provider, change == "archive")
    else:
        raise Http404
    return HttpResponse(status=204, headers={"HX-Trigger": "changed"}) if request.htmx else redirect("providers")
