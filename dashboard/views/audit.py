"""The audit log, and the outcome of actions that were just requested."""

from typing import Any, NamedTuple

from django.db.models import Max
from django.http import HttpResponse
from django.urls import reverse

from dashboard.accounts.permissions import SignedInRequest
from dashboard.history import shown_to
from dashboard.live import Context, Fragment, live_view
from dashboard.pagination import page_of, parameters, provider_names, whole_number
from dashboard.templatetags.display import source_name, target_link
from fleet.filters import filter_audit
from fleet.models import ActionState, AuditEntry
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness
from jobs.permissions import visible_actions, visible_audit

PAGE_SIZE = 50
CHANGES_SHOWN = 3  # the rest are folded away, as are long ones
SHORT_CHANGE = 120  # characters
_ADMINS_ONLY = {
    "address_pattern",
    "gpu_model",
    "rule",
    "cause_rule",
    "destination",
    "display",
    "announcement",
    "help_link",
    "price",
    "project",
    "tariff",
    "installation",
    "backup",
    "statement",
}
_ONE_SIDED = {
    "add",
    "invite",
    "join",
    "separate",
    "remove",
    "ask",
    "restore",
    "rotate",
    "close",
}  # these have no earlier value, or no later one


class Kind(NamedTuple):
    label: str
    page: str = ""  # a list, since the target itself may be gone
    admins_page: bool = False


KINDS = {
    "job": Kind("Job"),
    "sweep": Kind("Sweep"),
    "node": Kind("Node"),
    "reservation": Kind("Reservation"),
    "fault": Kind("GPU fault", "nodes"),
    "gpu_model": Kind("GPU model", "gpu_models", admins_page=True),
    "quota": Kind("Quota"),
    "alert": Kind("Alert", "alerts"),
    "request": Kind("Request for time", "extension_requests"),
    "gpu_request": Kind("Request for GPUs", "reservation_requests"),
    "replay": Kind("What if", "replays"),
    "policy": Kind("Reclaim policy", "reclaim"),
    "provider": Kind("Provider", "providers"),
    "person": Kind("Person", "people", admins_page=True),
    "address_pattern": Kind("Address pattern", "onboard", admins_page=True),
    "token": Kind("API token"),
    "notification": Kind("Notifications"),
    "rule": Kind("Alert rule", "alert_rules", admins_page=True),
    "cause_rule": Kind("Rule for causes", "cause_rules", admins_page=True),
    "destination": Kind("Alert destination", "destinations", admins_page=True),
    "display": Kind("Wall display", "displays", admins_page=True),
    "announcement": Kind("Announcement", "announcement", admins_page=True),
    "help_link": Kind("Help link", "announcement", admins_page=True),
    "price": Kind("Price", "prices"),
    "project": Kind("Project", "projects"),
    "tariff": Kind("Energy tariff", "tariffs", admins_page=True),
    "budget": Kind("Budget", "budgets"),
    "installation": Kind("Installation", "settings", admins_page=True),
    "backup": Kind("Backup"),
    "statement": Kind("Statement", "statements"),
}


def action_list(request: SignedInRequest) -> HttpResponse:
    given = parameters(request, "q", "target_type", "state", "provider", "verb", "actor", "source")

    def content(actor: Actor, sources: list[Freshness]) -> Context:
        entries = filter_audit(visible_audit(actor), **given).prefetch_related("provider", "action")
        page = page_of(request, entries, {"requested": "pk"}, "-requested", PAGE_SIZE, indexed=["requested"])
        shown_to(actor, [entry.action for entry in page.rows if entry.action])
        return {"page": page, "rows": [_row(entry, request.user.is_admin) for entry in page.rows]}

    def frame() -> Context:
        extra = {name: given[name] for name in ("verb", "actor", "source") if given[name]}
        kinds = {name: kind for name, kind in KINDS.items() if request.user.is_admin or name not in _ADMINS_ONLY}
        choices = {"kinds": kinds, "states": ActionState.values, "providers": provider_names()}
        return {"given": given, "extra": extra, **choices}

    # Not a change counter: every transaction that records anything would queue for its row.
    newest = AuditEntry.objects.aggregate(Max("pk"))
    return live_view(request, "actions/list", Fragment(["actions"], content, depends_on=newest), frame)


def _row(entry: AuditEntry, for_admin: bool) -> Context:
    kind = KINDS.get(entry.target_type, Kind(entry.target_type))
    provider = entry.provider.name if entry.provider else ""
    if entry.action or entry.target_type == "job":
        link = target_link(entry)
    else:
        link = reverse(kind.page) if kind.page and (for_admin or not kind.admins_page) else ""
    unset = "" if entry.verb in _ONE_SIDED else "none"
    changes = [
        {
            "field": name.replace("_", " "),
            "before": _format_value(before) or unset,
            "after": _format_value(after) or unset,
        }
        for name, before, after in entry.changes
    ]
    shown = [change for change in changes if len(change["before"] + change["after"]) <= SHORT_CHANGE][:CHANGES_SHOWN]
    return {
        "entry": entry,
        "source": source_name(entry.source),
        "link": link,
        "about": f"{kind.label} · {provider}" if provider and provider != entry.target_label else kind.label,
        "changes": shown,
        "folded": [change for change in changes if change not in shown],
    }


def _format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(_format_value, value))
    if isinstance(value, float):
        return f"{value:.15g}"
    return "" if value is None else str(value)


def outcome(request: SignedInRequest) -> HttpResponse:
    """The live part of the dialog that follows a confirmation."""
    ids = [pk for pk in map(whole_number, request.GET.getlist("id")) if pk]

    def content(actor: Actor, sources: list[Freshness]) -> Context:
        return {"actions": shown_to(actor, visible_actions(actor).filter(pk__in=ids).order_by("pk"))}

    return live_view(request, "actions/outcome", Fragment(["actions"], content))
