"""The map above the list of nodes: each group's totals over all the matching nodes, and tiles for those on the page."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlencode
from zlib import crc32

import msgspec

from dashboard.live import Context
from fleet.capacity import free_counts_as
from fleet.gpus import Gpu, gpus_of, open_faults, slots_of
from fleet.models import Fault, Node, Severity
from fleet.node_groups import Grouping, NodeGroup
from fleet.providers.reports import GpuState

MAX_TILES = 400  # a node has one in each of its partitions
MAX_GROUPS = 200
_UNNAMED = {"model": "Model not stated", "partition": "No partition", "rack": "Rack not known"}


class Tile(NamedTuple):
    node: Node
    gpus: list[Gpu]
    free: int  # among `gpus`, where they are drawn by state
    faulty: bool


class Section(NamedTuple):
    id: str
    title: str
    group: NodeGroup
    tiles: list[Tile]
    query: str  # for a list of only its nodes; empty for a group with no name


def node_map(
    groups: Sequence[NodeGroup],
    page: Sequence[Node],
    current_providers: Collection[int],
    *,
    by: Grouping,
    colouring: str,
    query: Mapping[str, str],
) -> Context:
    faults = open_faults([node.machine_id for node in page if node.machine_id])
    draw = slots_of if colouring == "allocation" else gpus_of
    drawn = {node.pk: draw(node, faults.get(node.machine_id or 0, [])) for node in page}

    def tile(node: Node, group: NodeGroup) -> Tile:
        gpus, faulty = drawn[node.pk], bool(node.faulty) or _severe(faults.get(node.machine_id or 0, []))
        if colouring != "allocation":
            return Tile(node, gpus, 0, faulty)
        spare = free_counts_as(current=node.provider_id in current_providers, closed=group.closed)
        gpus = [gpu for gpu in gpus if gpu.model in group.gpus.spellings]
        if spare != GpuState.FREE:
            gpus = [msgspec.structs.replace(gpu, state=spare) if gpu.state == GpuState.FREE else gpu for gpu in gpus]
        return Tile(node, gpus, sum(gpu.state == GpuState.FREE for gpu in gpus), faulty)

    sections, room = [], MAX_TILES
    for group in groups:
        members = [node for node in page if node.pk in group.node_ids]
        tiles = [tile(node, group) for node in members] if len(members) <= room else []
        room -= len(tiles)
        own = urlencode({**query, **group.filters}) if group.name else ""
        key = crc32(f"{group.scope}/{group.name}".encode())
        sections.append(Section(f"group-{key:x}", group.name or _UNNAMED[by], group, tiles, own))
    elsewhere = [section for section in sections if not section.tiles]
    return {
        "by": by,
        "drawn": [section for section in sections if section.tiles],
        "elsewhere": elsewhere[:MAX_GROUPS],
        "left_out": len(elsewhere[MAX_GROUPS:]),
        "scoped": len({group.scope for group in groups}) > 1,
        "named": any(group.name for group in groups),
    }


def slot_summary(node: Node, faults: Sequence[Fault], cards: Sequence[Gpu]) -> Context:
    """For a node's page. Its rows are cards, which get no state where that would contradict the count of slots."""
    slots = slots_of(node, faults)
    in_slots, in_cards = (Counter(gpu.state for gpu in gpus) for gpus in (slots, cards))
    agree = all(in_slots[state] == in_cards[state] for state in (GpuState.FREE, GpuState.UNKNOWN))
    return {"slots": slots, "cards_have_states": agree}


def _severe(faults: Sequence[Fault]) -> bool:
    return any(fault.severity == Severity.FAULT for fault in faults)
