"""The list of providers, and adding, editing, renaming, pausing and archiving one."""

from django.contrib import messages
from django.db import transaction
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_POST
from django_htmx.http import HttpResponseClientRedirect

from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.editing import report_kept
from dashboard.forms import ProviderForm, RenameForm
from dashboard.live import Context, Fragment, live_view
from fleet import clusters, config
from fleet.models import Feed, Provider
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness, freshness
from fleet.providers.base import Adapter, Finding
from fleet.providers.registry import kinds
from fleet.providers.reports import Incident, Panel
from fleet.providers.settings import SettingsError
from fleet.sites import unmatched_nodes


def provider_list(request: SignedInRequest) -> HttpResponse:
    def content(actor: Actor, sources: list[Freshness]) -> Context:
        shown = [item.shown_to(admin=actor.is_admin) for item in freshness(archived=True)]
        every = sorted(shown, key=lambda item: item.provider.archived_at is not None)
        unmatched = list(unmatched_nodes().order_by("sort_name").only("name", "provider_id"))
        kept = [item.provider for item in every if not item.provider.deleting]
        return {
            "providers": [
                (
                    item,
                    *_describe(item.provider, request.user.sees_everyone),
                    [node for node in unmatched if node.provider_id == item.provider.pk],
                    clusters.twins_of(item.provider, kept),
                    clusters.lookalikes_of(item.provider, kept),
                )
                for item in every
            ]
        }

    feeds = list(Feed.objects.values_list("succeeded_at", "duration", "due_at", "last_progress"))
    return live_view(request, "providers/list", Fragment(["facts"], content, depends_on=feeds))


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
    provider = _editable(pk)
    return _form_page(request, provider.adapter_class, provider)


def _editable(pk: int) -> Provider:
    return get_object_or_404(Provider, pk=pk, kind__in=kinds(), archived_at=None)


def _form_page(request: SignedInRequest, adapter: type[Adapter], provider: Provider | None) -> HttpResponse:
    form = ProviderForm(adapter, provider, request.POST if request.method == "POST" else None)
    findings: list[Finding] = []
    twins = _new_twins(form) if form.is_valid() and "anyway" not in request.POST else []
    # An archived provider is offered only while none is in use, and the one of this name before any other.
    archived = sorted(twins, key=lambda twin: twin.name != form.cleaned_data["name"])
    restorable = archived[0] if twins and not provider and all(twin.archived_at for twin in twins) else None
    restoring = restorable if restorable and request.POST.get("restore") == str(restorable.pk) else None
    if form.is_valid() and "test" in request.POST:
        findings = config.test_connection(adapter, form.values)
    elif form.is_valid() and (restoring or not twins):
        try:
            with transaction.atomic():
                if provider:  # afresh, since looking for twins can take seconds
                    clusters.lock_all()
                    form = ProviderForm(adapter, _editable(provider.pk), request.POST)
                if form.is_valid():
                    messages.success(request, _save(form, restoring))
                    report_kept(request, form.kept)
                    return HttpResponseClientRedirect(reverse("providers")) if request.htmx else redirect("providers")
        except SettingsError as error:
            form.add_error(None, list(error.problems.values()))
    context: Context = {"form": form, "findings": findings, "adapter": adapter.title, "provider": provider}
    context |= {"twins": twins, "restorable": restorable}
    context["kinds"] = {kind: item.title for kind, item in kinds().items() if not item.server_only}
    # Only the findings are replaced, so a typed secret stays in its field without ever being sent back.
    form.redrawn = not request.htmx
    return render(request, "providers/findings.html" if request.htmx else "providers/form.html", context)


def _new_twins(form: ProviderForm) -> list[Provider]:
    """The providers of the cluster that the form leads to, less the twins that an edited one has already."""
    found = config.already_connected(form.adapter, form.values, form.provider)
    return [twin for twin in found if not form.provider or twin.cluster != form.provider.cluster]


def _save(form: ProviderForm, restoring: Provider | None) -> str:
    if restoring:
        config.save_provider(restoring.name, form.adapter, _over_stored(restoring, form))
        return f"{restoring.name} is restored, with the new settings."
    if form.name_is_archived:
        raise SettingsError(
            {"name": f"An archived provider is called {form.cleaned_data['name']}. Choose another name."}
        )
    config.save_provider(form.cleaned_data["name"], form.adapter, form.values)
    return f"{form.cleaned_data['name']} is saved."


def _over_stored(provider: Provider, form: ProviderForm) -> Context:
    """What was typed, over the archived provider's settings: an empty field must not undo `read_only` or its site."""
    stored = {name: value for name, value in provider.settings.items() if name != "paused"}
    values = stored | form.values
    if problems := form.adapter.settings_problems(values):
        raise SettingsError({name: f"{provider.name}'s stored {name}: {text}" for name, text in problems.items()})
    return values


def rename_provider(request: SignedInRequest, pk: int) -> HttpResponse:
    require_admin(request)
    provider = get_object_or_404(Provider, pk=pk)
    old = provider.name
    form = RenameForm(request.POST if request.method == "POST" else None, initial={"name": old})
    if form.is_valid():
        try:
            config.rename_provider(provider, form.cleaned_data["name"])
            messages.success(request, f"{old} is now called {provider.name}.")
            return redirect("providers")
        except SettingsError as error:
            form.add_error("name", error.problems["name"])
    return render(request, "providers/rename.html", {"form": form, "provider": provider})


@require_POST
def join_provider(request: SignedInRequest, pk: int, other: int) -> HttpResponse:
    require_admin(request)
    provider = get_object_or_404(Provider, pk=pk, deleting=False)
    twin = get_object_or_404(Provider, pk=other, deleting=False)
    if not clusters.lookalikes_of(provider, [twin]):
        return HttpResponse("These two are joined already, or have nothing in common.", "text/plain", 409)
    clusters.join(provider, twin)
    return _changed(request)


def _changed(request: SignedInRequest) -> HttpResponse:
    return HttpResponse(status=204, headers={"HX-Trigger": "changed"}) if request.htmx else redirect("providers")


@require_POST
def change_provider(request: SignedInRequest, pk: int, change: str) -> HttpResponse:
    require_admin(request)
    provider = get_object_or_404(Provider, pk=pk, deleting=False)
    if change in ("pause", "resume"):
        config.set_paused(provider, change == "pause")
    elif change in ("archive", "restore"):
        config.set_archived(provider, change == "archive")
    else:
        raise Http404
    return _changed(request)
