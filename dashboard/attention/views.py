"""The list on the alerts page and on the overview, its count for the navigation, and a person's looks at it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from django.core.paginator import Paginator
from django.http import HttpResponse, JsonResponse
from django.utils import timezone
from django.views.decorators.http import require_POST, require_safe

from dashboard.accounts.permissions import SignedInRequest
from dashboard.alerts import triage
from dashboard.alerts.evaluation import last_run_if_overdue
from dashboard.alerts.kinds import KINDS
from dashboard.alerts.models import TOPIC
from dashboard.alerts.views import ALERTS_PER_PAGE, SILENCES, alerts_fragment, button
from dashboard.attention.facts import Concern, Fact, OpenAlert, Readers, Step
from dashboard.attention.listing import TOPICS, Listing, alerts_of_others, listing_for, matching, version_for
from dashboard.attention.models import LOOKS_TOPIC
from dashboard.attention.visits import LastLook, last_look, record_look, since_of
from dashboard.live import Context, Fragment, Subject, latest_version, live_view, reader_of, state_for
from dashboard.pagination import flag, parameters, provider_names
from fleet.models import Provider
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness
from jobs.models import Job

ON_OVERVIEW = 6
PRESSING_NAMED = 5
OTHER_FACTS_SHOWN = 3
STATES = {
    "": "Needs attention",
    "open": "Every open alert",
    "silenced": "Silenced",
    "resolved": "Resolved",
    "all": "All alerts and events",
}


class Chosen(NamedTuple):
    """The alerts that one button handles."""

    pk: int
    also: str


def _chosen(alerts: Sequence[OpenAlert]) -> Chosen | None:
    also = ",".join(str(alert.pk) for alert in alerts[1 : triage.MOST_AT_ONCE])
    return Chosen(alerts[0].pk, also) if alerts else None


@dataclass(frozen=True)
class Row:
    """A concern as one person sees it."""

    concern: Concern
    new: bool
    actor: Actor
    providers: Mapping[int, Provider]

    @cached_property
    def step(self) -> Step:
        return self.concern.step_for(operator=self.actor.is_operator)

    @property
    def others(self) -> Sequence[Fact]:
        return self.concern.facts[1 : 1 + OTHER_FACTS_SHOWN]

    @property
    def more(self) -> int:
        return len(self.concern.facts[1 + OTHER_FACTS_SHOWN :])

    @cached_property
    def _theirs(self) -> list[OpenAlert]:
        def may_handle(alert: OpenAlert) -> bool:
            provider_id, owner, project = alert.job or (0, "", "")
            provider = self.providers.get(provider_id)
            job = Job(provider=provider, owner=owner, project=project) if provider else None
            return not self.actor.why_forbidden(job)

        return list(filter(may_handle, self.concern.alerts))

    @property
    def to_acknowledge(self) -> Chosen | None:
        return _chosen([alert for alert in self._theirs if not alert.acknowledged_by])

    @property
    def to_silence(self) -> Chosen | None:
        now = timezone.now()
        return _chosen([alert for alert in self._theirs if not alert.is_silenced(now)])


@dataclass(frozen=True)
class _Reading:
    actor: Actor
    sources: Sequence[Freshness]
    look: LastLook
    listing: Listing

    def rows(self, concerns: Sequence[Concern]) -> list[Row]:
        providers = {item.provider.pk: item.provider for item in self.sources}
        return [Row(concern, self.look.missed(concern), self.actor, providers) for concern in concerns]


def _fragment(request: SignedInRequest, shown: Callable[[_Reading], Context]) -> Fragment:
    """It is personal for its marks, and is drawn again only when the person's own list changes."""
    actor, sources = reader_of(request), state_for(request).sources

    def content(actor: Actor, _: list[Freshness]) -> Context:
        look = last_look(actor, reading=bool(request.htmx))
        listing = listing_for(actor, sources, look.at)
        return {
            "concerns": listing.concerns,
            "silenced": listing.silenced,
            "new": sum(map(look.missed, listing.concerns)),
            "looked_at": look.at,
            "all_current": not any(item.stale for item in sources),
            **shown(_Reading(actor, sources, look, listing)),
        }

    subject = Subject((*TOPICS, LOOKS_TOPIC), lambda: (version_for(actor, sources), since_of(request.user.pk)))
    return Fragment([], content, subject=subject)


def overview_fragment(request: SignedInRequest) -> Fragment:
    def shown(reading: _Reading) -> Context:
        concerns = reading.listing.concerns
        if not reading.actor.is_operator:  # their own jobs lead the page already
            concerns = [concern for concern in concerns if concern.lead.readers is Readers.EVERYONE]
        rest, own = concerns[ON_OVERVIEW:], len(reading.listing.concerns) - len(concerns)
        pressing = [concern.lead for concern in rest if concern.pressing]
        return {
            "leading": reading.rows(concerns[:ON_OVERVIEW]),
            "more": len(rest),
            "pressing": pressing[:PRESSING_NAMED],
            "more_pressing": len(pressing[PRESSING_NAMED:]),
            "own": own,
        }

    return _fragment(request, shown)


def alerts_page(request: SignedInRequest) -> HttpResponse:
    given, mine, only_new = (
        parameters(request, "q", "state", "kind", "provider"),
        flag(request, "mine"),
        flag(request, "new"),
    )
    if given["state"] not in STATES:
        given["state"] = ""

    def frame() -> Context:
        choices = {"states": STATES, "kinds": KINDS, "providers": provider_names()}
        return {"given": given, "mine": mine, "only_new": only_new, **choices}

    def shown(reading: _Reading) -> Context:
        actor, sources, look = reading.actor, reading.sources, reading.look
        listing = listing_for(actor, sources, look.at, mine=True) if mine else reading.listing
        found = matching(listing.concerns, sources, given["q"], given["kind"], given["provider"])
        found = [concern for concern in found if not only_new or look.missed(concern)]
        page = Paginator(found, ALERTS_PER_PAGE).get_page(request.GET.get("page"))
        return {
            "page": page,
            "rows": reading.rows(list(page)),
            "filtered": mine or only_new or any(given.values()),
            "of_others": alerts_of_others(actor, sources),
            "silences": SILENCES,
            "evaluated_at": last_run_if_overdue(),
        }

    if given["state"]:
        return live_view(request, "alerts/list", alerts_fragment(request, given, mine=mine), frame)
    return live_view(request, "attention/list", replace(_fragment(request, shown), topics=[TOPIC]), frame)


@require_safe
def count(request: SignedInRequest) -> HttpResponse:
    """A page asks for it once it is shown, so that no page waits for the list."""
    actor = reader_of(request)
    with latest_version(request):
        listing = listing_for(actor, state_for(request).sources, last_look(actor).at)
    return JsonResponse({"count": len(listing.concerns)})


@require_POST
def looked(request: SignedInRequest) -> HttpResponse:
    """A page says so once it is in view, so that a tab that a browser restores behind others does not count."""
    with latest_version(request):
        record_look(reader_of(request), state_for(request).sources)
    return HttpResponse(status=204)


@button
def mark_seen(request: SignedInRequest) -> None:
    with latest_version(request):
        record_look(reader_of(request), state_for(request).sources, all_seen=True)
