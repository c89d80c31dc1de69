"""The first page of the settings area: how the installation is set up, and what each of the other pages holds."""

from collections import Counter
from typing import NamedTuple

from django.db.models import Count
from django.http import HttpResponse
from django.shortcuts import render
from django.template.defaultfilters import pluralize
from django.views.decorators.http import require_safe

from dashboard.accounts.models import User
from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.alerts.models import Destination, rules_by_kind
from dashboard.announcements.models import posted
from dashboard.navigation import SETTINGS
from dashboard.reclaim.models import Mode, Policy
from dashboard.site_settings.installation import site_settings
from dashboard.wall.models import Display
from fleet.models import GpuSpelling
from fleet.polling.freshness import freshness
from jobs.capacity.models import Tariff
from jobs.failures.models import SiteRule
from jobs.usage.models import Budget, Price


class Summary(NamedTuple):
    purpose: str
    holds: str = ""
    problem: str = ""


@require_safe
def general(request: SignedInRequest) -> HttpResponse:
    require_admin(request)
    summaries = _summaries()
    pages = [(entry, summaries[entry.route]) for entry in SETTINGS if entry.route in summaries]
    return render(request, "settings/general.html", {"site_settings": site_settings(), "pages": pages})


def _summaries() -> dict[str, Summary]:
    sources, rules, announced = freshness(), rules_by_kind().values(), posted()
    unwell = Counter(source.status for source in sources if source.stale)
    modes = dict(Policy.objects.values_list("mode").annotate(Count("pk")))
    failing = Destination.objects.filter(enabled=True).exclude(error="").count()
    policies = _count(sum(modes.values()), "polic", "y,ies")
    return {
        "providers": Summary(
            "The schedulers, hubs and exporters that are read.",
            _count(len(sources), "provider"),
            ", ".join(f"{count:,} {status}" for status, count in unwell.items()),
        ),
        "people": Summary(
            "Accounts, roles and their names at providers.", f"{User.objects.filter(is_active=True).count():,} active"
        ),
        "displays": Summary(
            "Links for screens that need no sign-in.", _count(Display.objects.exclude(digest=None).count(), "link")
        ),
        "announcement": Summary(
            "A line at the top of pages and walls, and help links.",
            f"{'Posted' if announced.announcement else 'None'}, {_count(len(announced.links), 'link').lower()}",
        ),
        "gpu_models": Summary("One name for each spelling of a card.", _count(GpuSpelling.objects.count(), "mapping")),
        "cause_rules": Summary(
            "What a line of a log says about a failure.", _count(SiteRule.objects.count(), "own rule")
        ),
        "prices": Summary("What an hour of each model costs.", _count(Price.objects.count(), "price")),
        "budgets": Summary("Hours or money for a person or project.", _count(Budget.objects.count(), "budget")),
        "tariffs": Summary("Each site's PUE, price of a kWh and CO₂ factor.", _count(Tariff.objects.count(), "tariff")),
        "alert_rules": Summary(
            "What raises an alert, and after how long.", f"{sum(rule.enabled for rule in rules)} of {len(rules)} on"
        ),
        "destinations": Summary(
            "Mailing lists, chat rooms and webhooks.",
            _count(Destination.objects.count(), "destination"),
            f"{failing} failing" if failing else "",
        ),
        "policies": Summary(
            "When an idle job is warned and then stopped.",
            f"{policies}, {modes.get(Mode.ENFORCE, 0)} enforced" if modes else policies,
        ),
        "admin:index": Summary("The stored rows, table by table."),
    }


def _count(count: int, noun: str, endings: str = "s") -> str:
    return f"{f'{count:,}' if count else 'No'} {noun}{pluralize(count, endings)}"
