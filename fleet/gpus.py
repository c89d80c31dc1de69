"""A node's GPUs as people see them: the scheduler's slots joined with the machine's cards and faults."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter

import msgspec
from django.db.models import QuerySet, TextField
from django.db.models.functions import Cast
from django.utils import timezone

from fleet.models import Fault, Machine, Node, Severity
from fleet.providers.reports import GpuReading, GpuReport, GpuState

MAX_CARDS = 256
SIGNALS = {
    "XID errors": ("xid", "xid_counts"),
    "ECC errors": ("ecc_uncorrected", "ecc_corrected"),
    "row remaps": ("remap_failed", "remap_pending", "remapped_rows", "retired_pages"),
    "throttling": ("throttle",),
}
_signals = attrgetter(*(name for names in SIGNALS.values() for name in names))
_decode_cards = msgspec.json.Decoder(list[GpuReading]).decode
_decode_slots = msgspec.json.Decoder(list[GpuReport]).decode


def by_index(cards: Sequence[GpuReading]) -> dict[int, GpuReading]:
    """By the source's own indices, or by position where it gives none that can be used."""
    indexed = {card.index: card for card in cards if card.index is not None and 0 <= card.index < MAX_CARDS}
    return dict(sorted(indexed.items())) if len(indexed) == len(cards) else dict(enumerate(cards[:MAX_CARDS]))


def has_signal(card: GpuReading) -> bool:
    signals: tuple[object, ...] = _signals(card)
    return signals.count(None) < len(signals)


def not_collected(card: GpuReading) -> list[str]:
    return [label for label, names in SIGNALS.items() if all(getattr(card, name) is None for name in names)]


def card_identities(cards: Sequence[GpuReading]) -> dict[str, int]:
    """Each card's index by what identifies it: indices shift when a card drops out, UUIDs do not."""
    uses = Counter(card.uuid for card in cards)
    indexed = by_index(cards).items()
    # Exporters differ on whether a UUID starts with "GPU-".
    return {
        card.uuid.lower().removeprefix("gpu-")[:255] if card.uuid and uses[card.uuid] == 1 else f"#{index}": index
        for index, card in indexed
    }


class Gpu(msgspec.Struct, frozen=True):
    index: int
    model: str
    state: str
    card: GpuReading | None  # its last reading
    current: bool
    faults: list[Fault]  # the open ones

    @property
    def reading(self) -> GpuReading | None:
        return self.card if self.current else None

    @property
    def health(self) -> str:
        if self.faults:
            return "fault" if any(fault.severity == Severity.FAULT for fault in self.faults) else "warning"
        return "ok" if self.reading and has_signal(self.reading) else "unknown"


def open_faults(machine_ids: "Iterable[int] | QuerySet[Machine]") -> dict[int, list[Fault]]:
    found = defaultdict(list)
    for fault in Fault.objects.filter(machine__in=machine_ids, ended_at=None).order_by("pk"):
        found[fault.machine_id].append(fault)
    return found


def is_own_node(node: Node, machine: Machine) -> bool:
    """Whether the node's slots were made from these very readings, with no scheduler in between."""
    return not node.scheduled and node.provider_id == machine.gpus_provider_id


def slots_are_cards(node: Node, machine: Machine, faults: Sequence[Fault]) -> bool:
    """Whether slot N can be taken for card N. Not with MIG, where slots are slices, nor after indices have shifted."""
    if is_own_node(node, machine):
        return True
    indexed = by_index(machine.cards)
    shifted = any(fault.kind == "missing" and fault.gpu_index in indexed for fault in faults)
    return not shifted and not any(card.mig for card in machine.cards) and max(indexed, default=-1) < len(node.gpus)


def faults_by_index(machine: Machine, faults: Sequence[Fault]) -> dict[int, list[Fault]]:
    present = card_identities(machine.cards) if faults else {}
    found = defaultdict(list)
    for fault in faults:
        found[present.get(fault.card, fault.gpu_index)].append(fault)
    return found


def faulty_slots(node: Node, machine: Machine, faults: Sequence[Fault]) -> list[int]:
    severe = [fault for fault in faults if fault.severity == Severity.FAULT]
    if is_own_node(node, machine):  # a vanished card has no slot there
        present = card_identities(machine.cards)
        severe = [fault for fault in severe if fault.card in present]
    if severe and not slots_are_cards(node, machine, faults):
        return [slot["index"] for slot in node.gpus]  # the faulty card could be any of them
    return sorted(faults_by_index(machine, severe))


def slots_of(node: Node, faults: Sequence[Fault]) -> list[Gpu]:
    """The slots that every count of free GPUs is made from, to draw beside such a count. They have no readings."""
    machine = node.machine if faults else None
    by_slot = faults_by_index(machine, faults) if machine and slots_are_cards(node, machine, faults) else {}
    return [Gpu(it["index"], it["model"], it["state"], None, False, by_slot.get(it["index"], [])) for it in node.slots]


def gpus_of(node: Node, faults: Sequence[Fault]) -> list[Gpu]:
    slots = {slot["index"]: slot for slot in node.slots}
    machine = node.machine
    if machine is None or not (machine.cards or faults):
        return [Gpu(index, slot["model"], slot["state"], None, False, []) for index, slot in slots.items()]
    cards, by_card = by_index(machine.cards), faults_by_index(machine, faults)
    if not (node.knows_taken_gpus and slots_are_cards(node, machine, faults)):
        # Cards are shown then, and one's state is known only where all the slots agree.
        states = {slot["state"] for slot in slots.values()}
        state = states.pop() if len(states) == 1 else GpuState.UNKNOWN
        slots = {index: {"model": "", "state": state} for index in cards}
        slots |= {index: {"model": "", "state": GpuState.ALLOCATED} for index in cards if cards[index].workloads}
    gpus, current = [], machine.gpus_current
    for index in sorted({*slots, *cards, *by_card}):
        slot, card = slots.get(index, {"model": "", "state": GpuState.UNAVAILABLE}), cards.get(index)
        model = (card and card.model) or slot["model"]
        gpus.append(Gpu(index, model, slot["state"], card, current, by_card.get(index, [])))
    return gpus


def gpus_by_node(nodes: Sequence[Node]) -> dict[int, list[Gpu]]:
    """The nodes must come with their machines."""
    faults = open_faults([node.machine_id for node in nodes if node.machine_id])
    return {node.pk: gpus_of(node, faults.get(node.machine_id or 0, [])) for node in nodes}


def may_have_unknown_health(nodes: QuerySet[Node]) -> list[int]:
    """The ids of the nodes that may have a GPU of unknown health. This is far cheaper than `gpus_of` for each."""
    texts = (Cast(name, TextField()) for name in ("gpus", "machine__gpus"))
    found, now = [], timezone.now()
    for pk, until, slots, read in nodes.values_list("pk", "machine__gpus_until", *texts):
        cards = by_index(_decode_cards(read)) if until and until > now else {}
        unread = any(slot.index not in cards for slot in _decode_slots(slots))
        if unread or not cards or not all(map(has_signal, cards.values())):
            found.append(pk)
    return found
