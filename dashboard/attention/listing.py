"""The one list of what needs attention. The overview, the alerts page, walls, the navigation and the API all read it.

Operators and walls get all of it. Everyone else gets what is wrong with the fleet, and with their own work.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from itertools import chain

from django.utils import timezone

from dashboard.alerts import models as alerts
from dashboard.alerts.permissions import about_led
from dashboard.attention import decisions, failures
from dashboard.attention.alerts import machine_alert_facts, work_alert_facts
from dashboard.attention.decisions import decision_facts
from dashboard.attention.facts import Concern, Fact, Readers, concerns_in
from dashboard.attention.failures import OVERNIGHT, Tally, failure_facts, overnight, tallies_since
from dashboard.attention.nodes import Chosen, node_facts
from dashboard.attention.providers import incident_facts, provider_facts
from fleet.cache import shared
from fleet.models import Identity
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness
from jobs.failures.suspects.models import SUSPECTS_TOPIC

TOPICS = ("nodes", "metrics", "facts", SUSPECTS_TOPIC, *failures.TOPICS, *decisions.TOPICS)
LONGEST_ABSENCE = timedelta(days=7)  # failures from before that are not caught up on
_WITH_TIME = 5  # seconds in which a silence can end, or readings go stale


@dataclass(frozen=True)
class Listing:
    concerns: list[Concern]  # with the most GPUs at stake first
    silenced: int  # problems that are left out

    @cached_property
    def version(self) -> int:
        return hash((tuple(concern.version for concern in self.concerns), self.silenced))

    @cached_property
    def marks(self) -> frozenset[int]:
        return frozenset(chain.from_iterable(concern.marks for concern in self.concerns))


@dataclass(frozen=True)
class _Fleet:
    """What a list depends on besides the change counters."""

    providers: frozenset[int]
    stale: frozenset[int]
    trouble: tuple[Fact, ...]  # of the providers, in the words for this reader

    @classmethod
    def of(cls, sources: Sequence[Freshness], *, admin: bool) -> "_Fleet":
        troubled = [item.shown_to(admin=admin) for item in sources if item.stale or item.error]
        stale = frozenset(item.provider.pk for item in troubled if item.stale)
        return cls(frozenset(item.provider.pk for item in sources), stale, tuple(provider_facts(troubled)))


def listing_for(actor: Actor, sources: Sequence[Freshness], since: datetime | None, *, mine: bool = False) -> Listing:
    """Failures go back a day, or to `since` for someone who has been away for longer."""
    fleet, now = _Fleet.of(sources, admin=actor.is_admin), timezone.now()
    start = max(since, now - LONGEST_ABSENCE) if since and since < now - OVERNIGHT else None
    if actor.is_operator and not mine:
        return _all_of_it(fleet, start and start.replace(second=0, microsecond=0), None)
    names = {item.provider.pk: actor.names_at(item.provider) for item in sources}
    owners = set(chain.from_iterable(names.values()))
    tallies = tallies_since(start, owners) if start else _overnight_of(owners)
    failed = failure_facts((it for it in tallies if it.owner in names.get(it.provider, ())), owner=True)
    own = _ranked(concerns_in([*_own_alerts(actor, fleet), *failed]))
    if mine:
        return own
    common = _for_everyone(fleet)
    return Listing(sorted([*common.concerns, *own.concerns], key=_rank), common.silenced + own.silenced)


def listing_for_wall(sources: Sequence[Freshness], nodes: Chosen) -> Listing:
    """An operator's, of the wall's providers. `nodes` is None unless it shows only some of them."""
    return _all_of_it(_Fleet.of(sources, admin=False), None, nodes)


def alerts_of_others(actor: Actor, sources: Sequence[Freshness]) -> list[Fact]:
    """Those that the person may read, although they are not in their list."""
    if actor.is_operator or not (actor.sees_everyone or actor.reach):
        return []
    facts = [fact for fact in work_alert_facts() if actor.user_id not in fact.people]
    if not actor.sees_everyone:
        led = set(alerts.Alert.objects.open().filter(about_led(actor)).values_list("pk", flat=True))
        facts = [fact for fact in facts if fact.alerts[0].pk in led]
    return _within(_Fleet.of(sources, admin=False), facts)


def version_for(actor: Actor, sources: Sequence[Freshness]) -> object:
    """It changes when their list does, and takes no query of its own."""
    fleet = _Fleet.of(sources, admin=actor.is_admin)
    if actor.is_operator:
        return _all_of_it(fleet, None, None).version
    failed = _overnight_of({actor.name, *_linked_names().get(actor.user_id, ())})
    return _for_everyone(fleet).version, hash((*_own_alerts(actor, fleet), *failed))


def matching(
    concerns: Sequence[Concern], sources: Sequence[Freshness], q: str, kind: str, provider: str
) -> list[Concern]:
    names, text = {item.provider.pk: item.provider.name for item in sources}, q.casefold()

    def matches(fact: Fact) -> bool:
        wanted = kind in ("", fact.kind) and provider in ("", names.get(fact.provider_id or 0))
        return wanted and text in f"{fact.title} {fact.detail.text}{fact.detail.rest}".casefold()

    return [concern for concern in concerns if any(map(matches, concern.facts))]


def _rank(concern: Concern) -> tuple[object, ...]:
    return concern.rank


def _ranked(concerns: Sequence[Concern]) -> Listing:
    now = timezone.now()
    heard = [concern for concern in concerns if (concern.silenced_until or now) <= now]
    return Listing(sorted(heard, key=_rank), len(concerns) - len(heard))


def _within(fleet: _Fleet, facts: Iterable[Fact], *, whole: bool = True) -> list[Fact]:
    """A fact with no provider, such as a budget's, is about the whole fleet."""
    return [fact for fact in facts if fact.provider_id in fleet.providers or (whole and fact.provider_id is None)]


def _of_machines(fleet: _Fleet, nodes: Chosen) -> list[Fact]:
    found = [*fleet.trouble, *node_facts(fleet.stale, nodes)]
    joined = {alert.pk for fact in found for alert in fact.alerts}
    others = (fact for fact in machine_alert_facts() if fact.alerts[0].pk not in joined)
    return [*found, *_within(fleet, [*incident_facts(), *others], whole=nodes is None)]


@shared(*TOPICS, seconds=_WITH_TIME)
def _all_of_it(fleet: _Fleet, start: datetime | None, nodes: Chosen) -> Listing:
    others = concerns_in([*_of_machines(fleet, nodes), *_all_failures(fleet.providers, start)])
    return _ranked([*others, *_all_work(fleet, nodes is None)])


@shared(*decisions.TOPICS)
def _all_work(fleet: _Fleet, whole: bool) -> list[Concern]:
    """Apart from the rest, since there can be thousands, and no poll changes them."""
    return concerns_in(_within(fleet, [*work_alert_facts(), *decision_facts()], whole=whole))


@shared(*failures.TOPICS)
def _all_failures(providers: frozenset[int], start: datetime | None) -> list[Fact]:
    tallies = tallies_since(start) if start else chain.from_iterable(overnight().values())
    return failure_facts((tally for tally in tallies if tally.provider in providers), owner=False)


@shared("nodes", "metrics", "facts", SUSPECTS_TOPIC, alerts.TOPIC, seconds=_WITH_TIME)
def _for_everyone(fleet: _Fleet) -> Listing:
    return _ranked(concerns_in(fact for fact in _of_machines(fleet, None) if fact.readers is Readers.EVERYONE))


def _overnight_of(owners: Iterable[str]) -> list[Tally]:
    return [tally for owner in sorted(owners) for tally in overnight().get(owner, ())]


def _own_alerts(actor: Actor, fleet: _Fleet) -> list[Fact]:
    return _within(fleet, _alerts_by_person().get(actor.user_id, ()))


@shared(alerts.TOPIC)
def _alerts_by_person() -> dict[int | None, list[Fact]]:
    found: dict[int | None, list[Fact]] = defaultdict(list)
    for fact in work_alert_facts():
        for person in fact.people:
            found[person].append(fact)
    return dict(found)


@shared()
def _linked_names() -> dict[int | None, list[str]]:
    found: dict[int | None, list[str]] = defaultdict(list)
    for user, name in Identity.objects.values_list("user", "username"):
        found[user].append(name)
    return dict(found)
