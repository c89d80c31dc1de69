"""What is one person's own in a search for GPUs: their accounts, their limits and the GPUs that are kept for them."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import msgspec
from django.db.models import Max, Q
from django.utils import timezone

from fleet.cache import shared
from fleet.capacity import ReservedSlots, fleet_groups
from fleet.models import Node, Provider, Quota, Reservation
from fleet.permissions import Actor
from fleet.polling.freshness import current_feeds
from fleet.providers.reports import QuotaReport, ReservationReport, RestrictedSlots
from fleet.providers.submission import Access, SubmissionRules
from jobs.models import Allocation, Job
from jobs.permissions import RECENT

MAX_PROJECTS = 10

Names = Mapping[int, Collection[str]]  # a person's user names, by provider id


class Way(NamedTuple):
    access: Access = Access()
    reservations: tuple[str, ...] = ()  # those that take its jobs


@dataclass(frozen=True)
class Standing:
    """It does not name the person, so people whose standing is equal can share an answer."""

    ways: dict[tuple[int, str], list[Way]]  # by provider id and partition, the usual one first
    slots: list[ReservedSlots]
    unchecked: list[int]  # the providers that have quotas, of which theirs are not known


@dataclass
class _Rules:
    """One provider's. It has names in it, and so stays in this module."""

    provider: Provider
    quotas: list[QuotaReport]
    _known: dict[tuple[str, str], list[Access]] = field(default_factory=dict)
    _projects: dict[str, list[str]] = field(default_factory=dict)

    @cached_property
    def submission(self) -> SubmissionRules:
        return self.provider.offline_adapter().submission_rules(self.quotas)

    @cached_property
    def accounts(self) -> dict[str, list[list[str]]]:
        return self.provider.offline_adapter().accounts()

    def access(self, user: str, partition: str) -> list[Access]:
        if user not in self._projects:
            self._projects[user] = _recent_projects(self.provider, user) if user else []
        if (user, partition) not in self._known:
            self._known[user, partition] = self.submission.access(user, partition, self._projects[user])
        return self._known[user, partition]

    def admits(self, reservation: ReservationReport, user: str, project: str = "") -> bool:
        """With that account, or else with any of theirs."""
        if not reservation.accounts:
            return bool(reservation.admits(user, ()))
        return any(
            reservation.admits(user, names) for names in self.accounts.get(user, ()) if project in ("", names[0])
        )


def _recent_projects(provider: Provider, user: str) -> list[str]:
    recent = Job.objects.filter(Q(ended_at=None) | Q(ended_at__gt=timezone.now() - RECENT), owner=user)
    rows = recent.values_list("provider", "project").annotate(last=Max("pk")).order_by("-last")
    return [project for provider_id, project, _ in rows if project and provider_id == provider.pk][:MAX_PROJECTS]


@shared("facts", "quotas")
def _rules() -> dict[int, _Rules]:
    current, quotas = current_feeds(), defaultdict(list)
    columns = ("key", "subject", "scope", "title", "unit", "limit", "unlimited", "used", "ref")
    for row in Quota.objects.values("provider", "feed", *columns):
        report = msgspec.convert(row, QuotaReport)
        if (row["provider"], row["feed"]) not in current:
            report.used = None
        quotas[row["provider"]].append(report)
    return {provider.pk: _Rules(provider, quotas[provider.pk]) for provider in Provider.objects.all()}


def submission_rules(provider_id: int) -> SubmissionRules:
    rules = _rules().get(provider_id)
    return rules.submission if rules else SubmissionRules()


@shared("nodes")
def heeded_reservations() -> dict[int, dict[str, ReservationReport]]:
    """By provider id and name. They name people, so only their times and nodes are for everyone."""
    found: dict[int, dict[str, ReservationReport]] = {}
    for row in Reservation.objects.filter(listed=True):
        found.setdefault(row.provider_id, {})[row.name] = row.as_report()
    return found


@shared("nodes")
def _partitions() -> list[tuple[int, str]]:
    return sorted({(node.provider_id, name) for node, _ in fleet_groups() for name in node.partitions or [""]})


def names_of(actor: Actor) -> Names:
    return {pk: names for pk, rules in _rules().items() if (names := actor.names_at(rules.provider))}


def standing_of(names: Names) -> Standing:
    slots, ways, checked = _slots_of(names), {}, set()
    with_slots = {item.reservation for item in slots}
    everyones, booked = _rules(), heeded_reservations()
    for provider_id, partition in _partitions():
        if not (rules := everyones.get(provider_id)):
            continue
        reservations = [item for name, item in booked.get(provider_id, {}).items() if name in with_slots]
        found = ways[provider_id, partition] = [
            Way(access, tuple(item.name for item in reservations if user and rules.admits(item, user, access.project)))
            for user in sorted(names.get(provider_id) or [""])
            for access in rules.access(user, partition) or [Access()]
        ]
        if any(way.access.project for way in found):
            checked.add(provider_id)
    return Standing(ways, slots, sorted({pk for pk, _ in ways if everyones[pk].quotas} - checked))


class _Restrictions(NamedTuple):
    """One provider's restricted slots, and what it takes to tell who may use them."""

    rules: _Rules
    slots: list[tuple[int, str, RestrictedSlots]]  # with the node's id and name


@shared("nodes", "facts")
def _restrictions() -> list[_Restrictions]:
    """Without `_rules`, which pages that only count free GPUs should not pay for."""
    slots: dict[int, list[tuple[int, str, RestrictedSlots]]] = defaultdict(list)
    for pk, provider_id, name, kept in Node.objects.filter(~Q(kept=[]), retired_at=None).values_list(
        "pk", "provider", "name", "kept"
    ):
        slots[provider_id] += [(pk, name, item) for item in msgspec.convert(kept, list[RestrictedSlots])]
    return [_Restrictions(_Rules(item, []), slots[item.pk]) for item in Provider.objects.filter(pk__in=slots)]


def reserved_slots(actor: Actor) -> list[ReservedSlots]:
    """The GPUs that are closed to others and free to this person: in their reservation, or on a node they took."""
    return _slots_of({rules.provider.pk: actor.names_at(rules.provider) for rules, _ in _restrictions()})


def _slots_of(all_names: Names) -> list[ReservedSlots]:
    found = []
    for rules, slots in _restrictions():
        if not (names := all_names.get(rules.provider.pk)):
            continue
        reservations = heeded_reservations().get(rules.provider.pk, {}).values()
        admitting = {item.name for item in reservations if any(rules.admits(item, name) for name in names)}
        occupied: set[str] = set()
        if any(kept.for_occupants for *_, kept in slots):
            theirs = Q(attempt__job__provider=rules.provider, attempt__job__owner__in=names)
            occupied.update(Allocation.objects.filter(theirs, ended_at=None).values_list("node", flat=True))
        found += [
            ReservedSlots(pk, kept.indices, kept.reservation)
            for pk, node, kept in slots
            if (not kept.reservation or kept.reservation in admitting)
            and (not kept.owner or kept.owner in names)
            and (not kept.for_occupants or node in occupied)
        ]
    return sorted(found)
