"""The page that deletes a provider, and its count of what goes, which the API and the command line show too."""

from dataclasses import dataclass

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.alerts.models import Alert
from dashboard.forms import DeleteForm
from dashboard.reclaim.models import Policy
from dashboard.wall.models import Display
from fleet import deletion
from fleet.models import Provider
from jobs.models import LIVE
from jobs.usage.periods import EARLIEST, LATEST
from jobs.usage.reports import NotReady, report
from jobs.usage.selections import Selection


@dataclass(frozen=True)
class Losses:
    jobs: int
    live_jobs: int
    gpu_hours: float | None  # None while usage is being counted
    nodes: int
    quotas: int
    links: int
    policies: int
    alerts: int
    displays: list[str]  # they stop showing it
    emptied_displays: list[str]  # of those, the ones that show no other provider
    twins: list[str]  # one of them keeps its usage

    def lines(self) -> list[tuple[str, str]]:
        return [
            ("Jobs", f"{self.jobs:,}" + (f", of which {self.live_jobs:,} live" if self.live_jobs else "")),
            ("GPU-hours of usage", "still being counted" if self.gpu_hours is None else f"{self.gpu_hours:,.1f}"),
            ("Nodes", f"{self.nodes:,}"),
            ("Quotas", f"{self.quotas:,}"),
            ("Links to people", f"{self.links:,}"),
            ("Reclaim policies", f"{self.policies:,}"),
            ("Alerts", f"{self.alerts:,}"),
        ]

    def notes(self) -> list[str]:
        notes = ["Closed statements stay as they are. The next one gets an adjustment for the hours that go."]
        if self.twins:
            notes = [f"Its usage stays, under {' or '.join(self.twins)}, which is the same cluster."]
        for name in self.displays:
            rest = "will show nothing" if name in self.emptied_displays else "keeps its other providers"
            notes.append(f"The wall display {name} {rest}.")
        return [*notes, "The audit log keeps its entries. Nothing is stopped at the provider."]


def losses_of(provider: Provider) -> Losses:
    try:
        gpu_hours = report(Selection(EARLIEST, LATEST, provider=provider.name)).total.gpu_hours
    except NotReady:
        gpu_hours = None
    displays = Display.objects.filter(all_providers=False, providers=provider)
    twins = Provider.objects.filter(cluster=provider.cluster, deleting=False).exclude(pk=provider.pk)
    return Losses(
        jobs=provider.jobs.count(),
        live_jobs=provider.jobs.filter(LIVE).count(),
        gpu_hours=0 if twins else gpu_hours,
        nodes=provider.nodes.count(),
        quotas=provider.quotas.count(),
        links=provider.identities.count(),
        policies=Policy.objects.filter(provider=provider).count(),
        alerts=Alert.objects.raised().filter(provider=provider).count(),
        displays=[display.name for display in displays],
        emptied_displays=[display.name for display in displays if display.providers.count() == 1],
        twins=[twin.name for twin in twins],
    )


def delete_page(request: SignedInRequest, pk: int) -> HttpResponse:
    require_admin(request)
    provider = get_object_or_404(Provider, pk=pk)
    form = DeleteForm(provider, request.POST if request.method == "POST" else None)
    if form.is_valid():
        done = deletion.delete_provider(provider)
        messages.success(request, f"{provider.name} is {'deleted' if done else 'being deleted in the background'}.")
        return redirect("providers")
    return render(request, "providers/delete.html", {"form": form, "provider": provider, "losses": losses_of(provider)})
