"""The overview: free GPUs, the fleet's load, and what needs attention."""

from collections import Counter

from django.db.models import Count
from django.http import HttpResponse

from dashboard.accounts.permissions import SignedInRequest
from dashboard.attention.views import overview_fragment
from dashboard.charts import fleet_charts
from dashboard.live import Context, Fragment, Subject, latest_version, live_view, reader_of, state_for
from dashboard.views.efficiency import idle_holders
from dashboard.views.finder import own_slots
from dashboard.views.led_projects import led_projects_fragment
from dashboard.views.own_work import OwnWork
from dashboard.views.quotas import own_quotas
from dashboard.views.subjects import person_subject
from fleet import capacity
from fleet.cache import shared
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness
from fleet.providers.reports import HOLDING_STATES, JobState
from fleet.upcoming import Upcoming, foremost, upcoming_version
from jobs.filters import workloads
from jobs.models import LIVE, Job

BOOKINGS_SHOWN = 4


def overview(request: SignedInRequest) -> HttpResponse:
    own = own_slots(request)

    def content(actor: Actor, sources: list[Freshness]) -> Context:
        stale = frozenset(item.provider.pk for item in sources if item.stale)
        pools = capacity.own_pools(capacity.fleet_pools(stale), own, stale)
        whole = capacity.Pool("")
        for pool in pools:
            whole.add(pool.states)
        return {
            "polled": any(feed.succeeded_at for item in sources for feed in item.feeds if feed.name == "jobs"),
            "all_current": not any(item.stale for item in sources),
            "pools": pools,
            "whole": whole,
            **_loads(),
            "idle": idle_holders(actor),
            "history": fleet_charts(request),
        }

    work = OwnWork(reader_of(request), state_for(request).sources)
    inserts = work.fragments(person_subject(request.user), every_need=request.GET.get("needs") == "all")
    inserts["quotas"] = Fragment(["quotas"], lambda actor, sources: {"quotas": own_quotas(actor, sources)})
    inserts["coming"] = Fragment([], _coming, subject=Subject(("nodes", "facts"), upcoming_version))
    with latest_version(request):
        inserts["led_projects"] = led_projects_fragment(reader_of(request))
    inserts["attention"] = overview_fragment(request)
    topics = ["jobs", "nodes", "metrics", "facts"]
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
