"""Free GPUs by model, and the grid."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from django.db.models import prefetch_related_objects

from dashboard.pages.live import Context
from dashboard.pages.templatetags.display import distinct_names
from dashboard.pages.templatetags.readings import gpu_state
from dashboard.wall.panels import MOST_ROWS
from dashboard.wall.scope import Scope
from fleet.capacity import Pool
from fleet.metrics.gpus import gpus_by_node
from fleet.models import Node
from fleet.providers.reports import GpuState

MOST_LABELLED_GPUS = 32
MOST_LABELLED_NODES = 8
MOST_CELLS = 640
MOST_CELLS_OF_A_NODE = 64
MOST_SQUARES = 360
MOST_BANDS = 6
_LOOKS = {GpuState.FREE: "free", GpuState.ALLOCATED: "used", GpuState.SHARED: "used", GpuState.UNAVAILABLE: "out"}


@dataclass(frozen=True)
class Cell:
    look: str
    util: float | None = None


@dataclass(frozen=True)
class Tile:
    """The GPUs of one model in one node."""

    name: str
    cells: list[Cell]


def _names(scope: Scope) -> dict[str, str]:
    return distinct_names(pool.model for pool in scope.pools) | {"": "Unnamed"}


def free_panel(scope: Scope) -> Context:
    # Those with a free GPU come first, since the last rows may not fit.
    pools: list[Pool] = sorted(scope.pools, key=lambda pool: not pool.free)
    names = _names(scope)
    return {
        "rows": [(names[pool.model], pool) for pool in pools[:MOST_ROWS]],
        "total": len(pools),
        "digits": min(4, len(str(max((pool.free or 0 for pool in pools), default=0)))),
    }


def grid_panel(scope: Scope) -> Context:
    """A cell for each GPU while they can be told apart, then a square for each node, then for several."""
    nodes = [node for node in scope.nodes if node.gpus]
    labelled = scope.whole.total <= MOST_LABELLED_GPUS and len(nodes) <= MOST_LABELLED_NODES
    bands = _bands(scope, nodes, _use_now(scope, nodes) if labelled else {})
    tiles = [tile for band in bands.values() for tile in band]
    if scope.whole.total <= MOST_CELLS and all(len(tile.cells) <= MOST_CELLS_OF_A_NODE for tile in tiles):
        return {"bands": list(bands.items()), "labelled": labelled, "whole": scope.whole}
    each = math.ceil(len(tiles) / MOST_SQUARES)
    squares = [
        (name, [_square(band[start : start + each]) for start in range(0, len(band), each)])
        for name, band in bands.items()
    ]
    return {"bands": squares, "nodes_each": each, "whole": scope.whole}


def _bands(scope: Scope, nodes: list[Node], use: dict[tuple[int, int], float | None]) -> dict[str, list[Tile]]:
    named = scope.pools if len(scope.pools) <= MOST_BANDS else scope.pools[: MOST_BANDS - 1]
    shown = _names(scope)
    names = {pool.model.lower(): shown[pool.model] for pool in named}
    others = f"{len(scope.pools) - len(named):,} others"
    bands: dict[str, list[Tile]] = {name: [] for name in (*names.values(), others)}
    for node in nodes:
        cells = defaultdict(list)
        for gpu in node.slots:
            look = _LOOKS.get(GpuState(gpu_state(gpu["state"], node.provider_id not in scope.stale)), "unknown")
            cells[names.get(gpu["model"].lower(), others)].append(Cell(look, use.get((node.pk, gpu["index"]))))
        for name, its_cells in cells.items():
            bands[name].append(Tile(node.name, its_cells))
    return {name: tiles for name, tiles in bands.items() if tiles}


def _use_now(scope: Scope, nodes: list[Node]) -> dict[tuple[int, int], float | None]:
    prefetch_related_objects(nodes, "machine")
    read = [node for node in nodes if node.machine and node.machine.gpus_provider_id in scope.names]
    return {
        (pk, gpu.index): gpu.reading.util_pct for pk, gpus in gpus_by_node(read).items() for gpu in gpus if gpu.reading
    }


def _square(tiles: list[Tile]) -> tuple[int, list[tuple[str, int, int]]]:
    """Its height, and the look, top and height of each layer."""
    counts = Counter(cell.look for tile in tiles for cell in tile.cells)
    layers, top = [], 0
    for look in ("free", "unknown", "out", "used"):
        if counts[look]:
            layers.append((look, top, counts[look]))
            top += counts[look]
    return top, layers
