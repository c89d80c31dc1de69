"""The list of notebook servers, with the progress of those that are starting."""

from django.db.models import Case, Exists, F, OuterRef, Q, When
from django.http import HttpResponse

from dashboard.accounts.permissions import SignedInRequest
from dashboard.live import Context, Fragment, live_view
from dashboard.pagination import checked, flag, page_of, parameters, provider_names
from dashboard.tables import job_rows
from fleet.models import Provider
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness
from fleet.providers.registry import kinds
from fleet.providers.reports import JobKind, JobState
from fleet.sorting import Sort
from jobs.filters import STATE_CHOICES, filter_jobs
from jobs.models import LIVE, STARTING, Job
from jobs.sorts import job_sorts
from jobs.timeline import starts_of

PAGE_SIZE = 50
RECENT_SERVERS = 1000  # of the ended ones that match; the jobs page has them all


def server_list(request: SignedInRequest) -> HttpResponse:
    given = parameters(request, "q", "state", "provider")
    if given["state"] not in STATE_CHOICES:
        given["state"] = "all"
    flags = {"mine": flag(request, "mine")}

    def content(actor: Actor, sources: list[Freshness]) -> Context:
        servers, problem = checked(Job, lambda: filter_jobs(actor, kind=JobKind.SERVER, mine=flags["mine"], **given))  # type: ignore[arg-type]
        end = OuterRef("ended_at")
        later = Job.objects.filter(provider=OuterRef("provider"), native_id=OuterRef("native_id")).filter(
            Q(ended_at=None) | Q(ended_at__gt=end) | Q(ended_at=end, pk__gt=OuterRef("pk"))
        )
        ended = servers.exclude(LIVE).order_by("-ended_at").annotate(replaced=Exists(later))
        recent = list(ended.values_list("pk", "replaced")[:RECENT_SERVERS])
        ids = [*servers.filter(LIVE).values_list("pk", flat=True), *(pk for pk, replaced in recent if not replaced)]
        rank = Case(When(STARTING, then=3), When(LIVE, then=2), When(state=JobState.FAILED, then=1), default=0)
        latest = Job.objects.filter(pk__in=ids).annotate(rank=rank).prefetch_related("provider")
        sorts = {**job_sorts(), "activity": Sort(F("last_activity")), "attention": Sort(F("rank"))}
        page = page_of(request, latest, sorts, "-attention", PAGE_SIZE, ties="ended_at")
        rows = job_rows(page.rows)
        starts = starts_of(page.rows, {row.item.pk: row.work for row in rows})
        return {
            "page": page,
            "given": given,
            "problem": problem,
            "older": len(recent) == RECENT_SERVERS,
            "filtered": given["q"] or given["provider"] or given["state"] != "all" or flags["mine"],
            "starting": [(row, starts[row.item.pk]) for row in rows if row.item.pk in starts],
            "rows": [row for row in rows if row.item.pk not in starts],
            "leads": not actor.sees_everyone and bool(actor.reach),
            "starters": _starters() if actor.can_act else [],
            "kinds": _kinds_with_servers,  # called only by the empty page, since it imports every adapter
        }

    def frame() -> Context:
        return {"given": given, "flags": flags, "states": STATE_CHOICES, "providers": provider_names()}

    common = request.user.sees_everyone and not flags["mine"]
    fragment = Fragment(["jobs", "actions", "metrics"], content, common, seconds=10)  # a start becomes slow with time
    return live_view(request, "servers/list", fragment, frame)


def _starters() -> list[tuple[Provider, str]]:
    """The providers that can start a server, each with its word for that. The dialog says who may."""
    providers = Provider.objects.filter(archived_at=None, kind__in=kinds())
    able = ((provider, provider.offline_adapter().provider_abilities().get("start_server")) for provider in providers)
    return [(provider, ability.label or "Start a server") for provider, ability in able if ability]


def _kinds_with_servers() -> list[str]:
    return [kind.title for kind in kinds().values() if "servers" in kind.support.shows]
