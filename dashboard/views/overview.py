"""The overview: free GPUs, the fleet's load, and what needs attention."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db.models import Count
from django.db.models.functions import Coalesce
from django.http import HttpResponse
from django.urls import reverse
from django.utils import timezone

from dashboard.accounts.permissions import SignedInRequest
from dashboard.alerts.models import NOTICES_TOPIC, ExtensionRequest, RequestState
from dashboard.charts import fleet_charts
from dashboard.live import Context, Fragment, Subject, live_view, reader_of, state_for
from dashboard.reservation_requests.models import TOPIC as GPU_REQUESTS_TOPIC
from dashboard.reservation_requests.models import ReservationRequest
from dashboard.views.efficiency import idle_holders
from dashboard.views.finder import own_slots
from dashboard.views.own_work import OwnWork
from dashboard.views.quotas import own_quotas
from dashboard.views.subjects import person_subject
from fleet import capacity
from fleet.cache import shared
from fleet.filters import OUT_OF_SERVICE
from fleet.metrics.health import describe_fault
from fleet.models import Action, ActionState, Fault, Node, Provider, Severity
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness
from fleet.providers.registry import kinds
from fleet.providers.reports import HOLDING_STATES, JobState, NodeState
from fleet.upcoming import Upcoming, foremost, upcoming_version
from jobs.filters import workloads
from jobs.models import LIVE, Job

BOOKINGS_SHOWN = 4


@dataclass(frozen=True)
class Concern:
    """One entry under "Needs attention"."""

    tone: str
    title: str
    detail: str
    link: str
    at: datetime | None = None


def overview(request: SignedInRequest) -> HttpResponse:
    own = own_slots(request)

    def content(actor: Actor, sources: list[Freshness]) -> Context:
        now = timezone.now()
        stale = frozenset(item.provider.pk for item in sources if item.stale)
        pools = capacity.own_pools(capacity.fleet_pools(stale), own, stale)
        whole = capacity.Pool("")
        for pool in pools:
            whole.add(pool.states)
        # Those who cannot mend a provider have the warning at the top of the page, if its data is stale.
        for_staff = _feed_concerns(sources) + _pending_concerns(now) if actor.is_operator else []
        return {
            "polled": any(feed.succeeded_at for item in sources for feed in item.feeds if feed.name == "jobs"),
            "all_current": not any(item.stale for item in sources),
            "pools": pools,
            "whole": whole,
            **_loads(),
            "idle": idle_holders(actor),
            "history": fleet_charts(request),
            "concerns": sorted(for_staff + _incidents() + _hardware_concerns(), key=lambda item: item.tone != "bad"),
        }

    work = OwnWork(reader_of(request), state_for(request).sources)
    inserts = work.fragments(person_subject(request.user), every_need=request.GET.get("needs") == "all")
    inserts["quotas"] = Fragment(["quotas"], lambda actor, sources: {"quotas": own_quotas(actor, sources)})
    inserts["coming"] = Fragment([], _coming, subject=Subject(("nodes", "facts"), upcoming_version))
    topics = ["jobs", "nodes", "actions", "metrics", "facts", NOTICES_TOPIC, GPU_REQUESTS_TOPIC]
    return live_view(request, "overview/overview", Fragment(topics, content, common=True, variant=own), inserts=inserts)


def _coming(actor: Actor, sources: list[Freshness]) -> Context:
    bookings = Upcoming(actor).bookings
    return {
        "bookings": foremost(bookings, BOOKINGS_SHOWN),
        "more_bookings": len(bookings[BOOKINGS_SHOWN:]),
        "all_current": not any(item.stale for item in sources),
    }


@shared("jobs")
def _loads() -> dict[str, Counter[str]]:
    """Totals count array tasks. `unsized` rows have an unknown size, which makes the totals lower bounds."""
    loads: dict[str, Counter[str]] = {"running": Counter(), "waiting": Counter()}
    sizes = workloads(Job.objects.filter(LIVE)).values_list("state", "tasks", "gpus").annotate(Count("pk"))
    for state, tasks, gpus, rows in sizes:
        if state in HOLDING_STATES or state == JobState.QUEUED:
            count = rows * (1 if tasks is None else tasks)
            load = loads["waiting" if state == JobState.QUEUED else "running"]
            load.update(count=count, gpu_count=count * (gpus or 0), unsized=rows * (None in (tasks, gpus)))
    return loads


def _feed_concerns(sources: list[Freshness]) -> list[Concern]:
    return [
        Concern(
            "bad" if item.stale else "warn", f"{item.provider} has a failing feed", item.error, reverse("providers")
        )
        for item in sources
        if item.error
    ]


@shared("facts")
def _incidents() -> list[Concern]:
    return [
        Concern(
            "bad" if item.critical else "warn",
            f"{provider} reports: {item.title}",
            item.message,
            reverse("providers"),
            item.started_at,
        )
        for provider in Provider.objects.filter(archived_at=None, kind__in=kinds())
        for item in provider.offline_adapter().incidents()[:3]
    ]


@shared("nodes", "metrics", seconds=5)  # readings go stale with time alone
def _hardware_concerns() -> list[Concern]:
    return _gpu_concerns() + _node_concerns()


def _node_concerns() -> list[Concern]:
    nodes = Node.objects.current().only("name", "state", "reason", "reason_at")
    out = list(nodes.filter(state__in=OUT_OF_SERVICE).order_by(Coalesce("gpus_total", 0).desc(), "sort_name"))
    concerns = [
        Concern(
            "bad" if node.state == "down" else "warn",
            f"{node} is {node.state}",
            node.reason,
            reverse("node", args=[node.pk]),
            node.reason_at,
        )
        for node in out[:5]
    ]
    if more := len(out[5:]):
        concerns.append(Concern("warn", f"{more} more out of service", "", reverse("nodes") + "?state=problem"))
    return concerns


def _gpu_concerns() -> list[Concern]:
    faults = Fault.objects.filter(ended_at=None).order_by("severity", "-seen_at")
    nodes = Node.objects.current().filter(machine__in=faults.values("machine")).only("name", "machine")
    by_machine = {node.machine_id: node for node in nodes.order_by("sort_name")}
    found = [(fault, by_machine[fault.machine_id]) for fault in faults if fault.machine_id in by_machine]
    concerns = [
        Concern(
            "bad" if fault.severity == Severity.FAULT else "warn",
            f"GPU {fault.gpu_index} of {node} has a {fault.severity}",
            describe_fault(fault.kind, fault.code).title,
            reverse("node", args=[node.pk]),
            fault.seen_at,
        )
        for fault, node in found[:4]
    ]
    if more := len(found[4:]):
        concerns.append(Concern("warn", f"{more} more GPU faults or warnings", "", reverse("nodes") + "?state=faulty"))
    unread = Node.objects.current().filter(machine__gpus_until__lt=timezone.now(), scheduled=True, switched_off=False)
    if names := list(unread.exclude(state=NodeState.DOWN).order_by("sort_name").values_list("name", flat=True)):
        title = f"No current readings from {len(names):,} node{'s' * (len(names) > 1)}"
        concerns.append(Concern("warn", title, ", ".join(names[:6]), reverse("providers")))
    return concerns


def _pending_concerns(now: datetime) -> list[Concern]:
    """What waits for an operator's decision."""
    unclear = Action.objects.filter(state=ActionState.UNKNOWN, requested_at__gt=now - timedelta(days=1))
    concerns = [
        Concern("warn", f"Outcome unknown: {action}", "", reverse("actions") + "?state=unknown", action.requested_at)
        for action in unclear.order_by("-pk")[:3]
    ]
    if asked := ExtensionRequest.objects.filter(state=RequestState.PENDING).count():
        title = f"{asked:,} request{'s' * (asked > 1)} for more time"
        concerns.insert(0, Concern("warn", title, "Approve or decline.", reverse("extension_requests")))
    if asked := ReservationRequest.objects.filter(state=RequestState.PENDING, provider__archived_at=None).count():
        title = f"{asked:,} request{'s' * (asked > 1)} for reserved GPUs"
        concerns.insert(0, Concern("warn", title, "See the effect, and decide.", reverse("reservation_requests")))
    return concerns
