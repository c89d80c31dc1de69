from django.db.models import Case, QuerySet, When
from django.http import HttpResponse
from django.shortcuts import get_object_or_404

from dashboard.accounts.permissions import SignedInRequest
from dashboard.alerts import handling
from dashboard.alerts.evaluation import last_run_if_overdue
from dashboard.alerts.kinds import KINDS
from dashboard.alerts.models import TOPIC, Alert, RequestState, Severity
from dashboard.alerts.pages.answers import button
from dashboard.alerts.visibility import visible_alerts, visible_requests
from dashboard.live import Context, live_view
from dashboard.pagination import Page, page_of, parameters, provider_names, whole_number
from fleet.polling.freshness import Freshness

PAGE_SIZE = 50
SILENCES = {60: "1 h", 1440: "1 day", 10_080: "1 week"}
_URGENCY = Case(When(severity=Severity.CRITICAL, then=2), When(severity=Severity.WARNING, then=1), default=0)


def alert_list(request: SignedInRequest) -> HttpResponse:
    actor = request.user.as_actor()
    given = parameters(request, "q", "state", "kind", "provider")
    if given["state"] not in handling.STATES:
        given["state"] = "open"
    mine = request.GET.get("mine", "") not in ("", "0", "false")

    def content(sources: list[Freshness]) -> Context:
        page = _page(request, handling.filter_alerts(actor, **given, mine=mine), gravest_first=given["state"] == "open")
        return {
            "page": page,
            "rows": [(alert, not alert.resolved_at and handling.may_handle(actor, alert)) for alert in page.rows],
            "filtered": mine or given["state"] != "open" or any(given[name] for name in ("q", "kind", "provider")),
            "silences": SILENCES,
            "waiting": actor.is_operator and visible_requests(actor).filter(state=RequestState.PENDING).count(),
            "evaluated_at": last_run_if_overdue(),
        }

    def frame() -> Context:
        return {"given": given, "mine": mine, "states": handling.STATES, "kinds": KINDS, "providers": provider_names()}

    return live_view(request, "alerts/list", [TOPIC], content, frame)


def _page(request: SignedInRequest, alerts: QuerySet[Alert], *, gravest_first: bool) -> Page[Alert]:
    alerts = alerts.prefetch_related("job__provider")
    if gravest_first:
        return page_of(request, alerts.annotate(urgency=_URGENCY), {"urgency": "urgency"}, "-urgency", PAGE_SIZE)
    return page_of(request, alerts, {"id": "pk"}, "-id", PAGE_SIZE, indexed=["pk"])


@button
def acknowledge(request: SignedInRequest, pk: int) -> None:
    actor = request.user.as_actor()
    handling.acknowledge(actor, get_object_or_404(visible_alerts(actor), pk=pk))


@button
def silence(request: SignedInRequest, pk: int) -> None:
    actor, minutes = request.user.as_actor(), whole_number(request.GET.get("minutes", ""))
    handling.silence(actor, get_object_or_404(visible_alerts(actor), pk=pk), -1 if minutes is None else minutes)
