"""Where a request for GPUs could run now, and how long such requests have had to wait."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import product
from statistics import median
from typing import NamedTuple

import msgspec
from django.db.models import Case, Count, F, Q, TextField, When
from django.db.models.functions import Cast
from django.utils import timezone

from fleet import catalog
from fleet.cache import shared
from fleet.capacity import ReservedSlots, group_identical_nodes, reserved_gpus
from fleet.catalog import GpuModel
from fleet.models import Node, Partition, Provider, Reservation
from fleet.permissions import Actor
from fleet.providers.reports import GpuState, JobState, ReservationReport, RestrictedSlots
from jobs.models import Allocation, Job

MAX_GPUS = 100_000
MAX_MEMORY_GB = 10_000
RECENT = timedelta(days=14)
RECENT_STARTS = 1000
ENOUGH_STARTS = 3

Queue = tuple[int, str, str]  # provider, partition and GPU model


@dataclass(frozen=True)
class Need:
    gpus: int
    memory_gb: float = 0  # of each GPU, as it is sold: a card of "24 GB" has 22.5 GiB
    one_node: bool = False


class NodeName(NamedTuple):
    pk: int
    name: str
    sort_name: str


@dataclass
class Place:
    """GPUs of one model and size that a single job could be given together."""

    provider: Provider
    partition: str
    model: str  # as the provider spells it, which is how a job must ask for it
    memory_mib: float | None
    memory_gb: float | None
    gpu: GpuModel
    free_by_node: dict[NodeName, int] = field(default_factory=dict)
    reserved: dict[str, dict[NodeName, int]] = field(default_factory=dict)  # free in each of the asker's reservations
    reservation: str = ""  # the one that the request needs in order to fit now
    members: dict[int, NodeName] = field(default_factory=dict)
    sizes: list[int] = field(default_factory=list)
    unsure: bool = False  # some of its GPUs may or may not be free
    fits_now: bool = False
    waiting_jobs: int = 0
    typical_wait: float | None = None  # seconds
    recent_starts: int = 0

    @property
    def free(self) -> int | None:
        return sum(self.free_by_node.values()) or (None if self.unsure else 0)

    @property
    def free_in_reservations(self) -> dict[str, int]:
        return {name: sum(by_node.values()) for name, by_node in self.reserved.items()}

    @property
    def nodes(self) -> list[tuple[NodeName, int]]:
        return sorted(self.free_by_node.items(), key=lambda item: (-item[1], item[0].sort_name))


def find(need: Need, current_providers: Collection[int], reserved_slots: Sequence[ReservedSlots] = ()) -> list[Place]:
    """Every place that is large enough. Those of unknown memory come last, and never fit a need for memory."""
    together = max if need.one_node else sum
    places = [
        replace(place, free_by_node=Counter(place.free_by_node), reserved=defaultdict(Counter))  # since it is shared
        for place in _places(frozenset(current_providers))
        if together(place.sizes) >= need.gpus and (place.memory_gb is None or place.memory_gb >= need.memory_gb)
    ]
    for node, model, gpus, reservation in reserved_gpus(reserved_slots):
        for place in places:
            if (
                node.provider_id in current_providers
                and node.pk in place.members
                and place.model.lower() == model.lower()
            ):
                (place.reserved[reservation] if reservation else place.free_by_node)[place.members[node.pk]] += gpus
    for place in places:
        _fit(place, need)
    _add_waits(places, need)
    return sorted(
        places,
        key=lambda place: (
            not place.fits_now,
            bool(need.memory_gb) and place.memory_mib is None,
            0 if place.fits_now else float("inf") if place.typical_wait is None else place.typical_wait,
            place.memory_mib or float("inf"),  # the smallest card that does the job
            -(place.free or 0),
        ),
    )


def _fit(place: Place, need: Need) -> None:
    """A job runs either inside one reservation or outside them all."""
    least = need.gpus if need.one_node else 1
    choices = {
        name: {node: free for node, free in by_node.items() if free >= least}
        for name, by_node in {"": place.free_by_node, **place.reserved}.items()
    }
    fitting = [name for name, by_node in choices.items() if sum(by_node.values()) >= need.gpus]
    place.free_by_node = sum(map(Counter, choices.values()), Counter[NodeName]())
    place.fits_now = bool(fitting) and not (need.memory_gb and place.memory_mib is None)
    place.reservation = fitting[0] if place.fits_now else ""
    place.reserved = {name: by_node for name, by_node in choices.items() if name and by_node}


class _Card(msgspec.Struct):
    mem_total_mib: float | None = None
    model: str | None = None


def _first_card(cards: str | None) -> tuple[float | None, str | None]:
    card = next(iter(msgspec.json.decode(cards or "[]", type=list[_Card])), _Card())
    return card.mem_total_mib, card.model


@shared("nodes")
def _places(current_providers: frozenset[int]) -> list[Place]:
    closed = set(Partition.objects.filter(accepts_jobs=False).values_list("provider_id", "name"))
    nodes = Node.objects.current().filter(gpus_total__gt=0)
    # As text: the database takes ten times as long to find the first card in it.
    rows = nodes.values_list("pk", "name", "sort_name", Cast("machine__gpus", TextField()))
    named = {pk: (NodeName(pk, name, order), _first_card(cards)) for pk, name, order, cards in rows}
    places: dict[tuple[int, str, str, int], Place] = {}
    known = catalog.current()
    for node, ids in group_identical_nodes(nodes):
        by_model, current = node.states_by_model(), node.provider_id in current_providers
        partitions = [name for name in node.partitions or [""] if (node.provider_id, name) not in closed]
        by_size = defaultdict(list)
        for name, card in filter(None, map(named.get, ids)):
            by_size[card if len(by_model) == 1 else (None, None)].append(name)
        for (model, states), (card, names), partition in product(by_model.items(), by_size.items(), partitions):
            measured, read_as = card
            memory, gb = _memory(gpu := known.model(model), measured, known.model(str(read_as or "")))
            key = (node.provider_id, partition, model.lower(), round((memory or 0) / 4096))
            place = places.setdefault(key, Place(node.provider, partition, model, memory, gb, gpu))
            place.memory_mib = min(filter(None, (place.memory_mib, memory)), default=None)
            place.memory_gb = min(filter(None, (place.memory_gb, gb)), default=None)
            place.members |= {name.pk: name for name in names}
            place.sizes += [states.total()] * len(names)
            place.unsure |= not current or GpuState.UNKNOWN in states
            if current and states[GpuState.FREE]:
                place.free_by_node |= dict.fromkeys(names, states[GpuState.FREE])
    return list(places.values())


def _memory(gpu: GpuModel, measured: float | None, read_as: GpuModel) -> tuple[float | None, float | None]:
    """In MiB, and in GB as it is sold. A reading is of the whole card, so it says nothing about a slice."""
    if measured and gpu.part in ("", "shared"):
        return measured, catalog.sold_gb(measured, gpu, read_as)
    return gpu.memory_gib and gpu.memory_gib * 1024, gpu.memory_gib


@shared("jobs")
def _waiting() -> dict[Queue, int]:
    queued = Job.objects.filter(state=JobState.QUEUED).values_list("provider", "partition", "gpu_model")
    # Not in the filter, where it would lead to the index of all jobs by size.
    counts = queued.annotate(count=Count("pk", filter=Q(gpus__gt=0)))
    return {(provider_id, partition, model): count for provider_id, partition, model, count in counts}


@shared()  # a minute's starts hardly move the median of two weeks
def _recent_waits(gpus: int, one_node: bool) -> dict[Queue, list[float]]:
    """Of requests for up to twice as many."""
    wanted = Q(started_at__gte=F("queued_at"), gpus__gte=gpus, gpus__lt=2 * gpus)
    if one_node:
        wanted &= Q(nodes__1__isnull=True)
    # As one condition, so that the database reads from the newest job back and stops once it has enough.
    alike = Job.objects.filter(Case(When(wanted, then=True), default=False), submitted_at__gt=timezone.now() - RECENT)
    rows = alike.order_by("-submitted_at").values_list("provider", "partition", "gpu_model", "queued_at", "started_at")
    waits = defaultdict(list)
    for provider_id, partition, model, queued_at, started_at in rows[:RECENT_STARTS]:
        assert started_at and queued_at
        waits[provider_id, partition, model].append((started_at - queued_at).total_seconds())
    return waits


def _add_waits(places: list[Place], need: Need) -> None:
    if not places:
        return
    waiting, waits = _waiting(), _recent_waits(need.gpus, need.one_node)
    for place in places:
        place.waiting_jobs = sum(count for key, count in waiting.items() if _competes(place, *key))
        seen = [wait for key, each in waits.items() if _competes(place, *key) for wait in each]
        place.recent_starts = len(seen)
        place.typical_wait = median(seen) if len(seen) >= ENOUGH_STARTS else None


def _competes(place: Place, provider_id: int, partition: str, model: str) -> bool:
    in_partition = not place.partition or place.partition in partition.split(",")
    return provider_id == place.provider.pk and in_partition and model.lower() in ("", place.model.lower())


class _Restrictions(NamedTuple):
    """One provider's restricted slots, and what it takes to tell who may use them."""

    provider: Provider
    slots: list[tuple[int, str, RestrictedSlots]]  # with the node's id and name
    reservations: dict[str, ReservationReport]
    accounts: dict[str, list[list[str]]]


@shared("nodes", "facts")
def _restrictions() -> list[_Restrictions]:
    """The same for everyone. It has names in it, and so stays in this module."""
    slots: dict[int, list[tuple[int, str, RestrictedSlots]]] = defaultdict(list)
    for pk, provider_id, name, kept in Node.objects.filter(~Q(kept=[]), retired_at=None).values_list(
        "pk", "provider", "name", "kept"
    ):
        slots[provider_id] += [(pk, name, item) for item in msgspec.convert(kept, list[RestrictedSlots])]
    found = []
    for provider in Provider.objects.filter(pk__in=slots):
        reservations = {row.name: row.as_report() for row in Reservation.objects.filter(provider=provider)}
        by_account = any(report.accounts for report in reservations.values())
        accounts = provider.offline_adapter().accounts() if by_account else {}
        found.append(_Restrictions(provider, slots[provider.pk], reservations, accounts))
    return found


def reserved_slots(actor: Actor) -> list[ReservedSlots]:
    """The GPUs that are closed to others and free to this person: in their reservation, or on a node they took."""
    found = []
    for restrictions in _restrictions():
        if not (names := actor.names_at(restrictions.provider)):
            continue
        admitting = {name for name, report in restrictions.reservations.items() if _admits(report, names, restrictions)}
        occupied: set[str] = set()
        if any(kept.for_occupants for *_, kept in restrictions.slots):
            theirs = Q(attempt__job__provider=restrictions.provider, attempt__job__owner__in=names)
            occupied.update(Allocation.objects.filter(theirs, ended_at=None).values_list("node", flat=True))
        found += [
            ReservedSlots(pk, kept.indices, kept.reservation)
            for pk, node, kept in restrictions.slots
            if (not kept.reservation or kept.reservation in admitting)
            and (not kept.owner or kept.owner in names)
            and (not kept.for_occupants or node in occupied)
        ]
    return sorted(found)


def _admits(reservation: ReservationReport, names: set[str], restrictions: _Restrictions) -> bool:
    if not reservation.accounts:
        return any(reservation.admits(name, ()) for name in names)
    return any(reservation.admits(name, account) for name in names for account in restrictions.accounts.get(name, ()))
