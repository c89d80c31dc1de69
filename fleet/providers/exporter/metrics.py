"""The targets' pages as readings: for each, all of it or an error.

From one poll to the next, a GPU exporter's page mostly differs only in its numbers. So a page is parsed once, and its
layout then says which line holds which figure of which card. A page that differs in anything else is parsed anew.
Layouts live in the worker's memory, and losing them costs only time.
"""

import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from itertools import compress, repeat
from typing import Any, NamedTuple

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.exporter.client import MAX_TARGETS, Target, fetch_pages, page_body
from fleet.providers.exporter.schemas import cut_short, parse
from fleet.providers.reports import BELIEVABLE, NodeReading
from fleet.providers.utils import metric_names
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.http import Reply
from fleet.providers.utils.series import (
    DESCRIBING_FIELDS,
    CardDescription,
    NodeNames,
    Row,
    describe_cards,
    read_card,
    read_node,
    without_port,
)

MAX_LAYOUTS = 4 * MAX_TARGETS
MAX_LINES = 10_000

_SERIES = re.compile(rb"[a-zA-Z_:][a-zA-Z0-9_:]*+(?:\{.*\})?")
_NUMBER_BYTES = b"0123456789.eE+-NaInf"  # within these, `float` accepts just what the parser does
_FLIP = bytes.maketrans(b"\0\1", b"\1\0")


@dataclass(frozen=True)
class Scrape:
    readings: list[NodeReading]
    exporters: set[str]
    cards: int | None  # None if the page has a single metric, so that no second one confirms the count
    rows: dict[str, list[Row]] = field(default_factory=dict, compare=False)  # by node


def scrape_all(
    targets: Sequence[Target], cards_before: Sequence[int], config: Mapping[str, Any], deadline: Deadline
) -> list[Scrape | ProviderError]:
    """The outcomes, in the order of the targets."""

    def read(position: int, reply: Reply) -> Scrape:
        return _layouts.read(page_body(reply), targets[position], datetime.now(UTC), cards_before[position])

    return fetch_pages([target.url for target in targets], config, deadline, read)


def read_page(body: bytes | bytearray, target: Target, at: datetime, cards_before: int = 0) -> Scrape:
    """A page cut between two lines after its first metric looks complete. Its later metrics are then unknown."""
    page = parse(body)
    names = NodeNames(page.rows, default=without_port(target.url))
    by_node: dict[str, list[Row]] = {}
    for row in page.rows:
        by_node.setdefault(target.node or names.of(row.labels), []).append(row)
    readings = [reading for node, rows in by_node.items() if (reading := read_node(node, target.url, at, rows))]
    if page.open_end and not _nothing_lost(page.open_end, readings):
        raise cut_short("its last line has no line break")
    if not readings:
        raise ProviderError(Cause.BAD_REPLY, _why_no_readings(body))
    listed = {name for row in page.rows for name in row.values}
    metrics = {name: known for name in listed if (known := metric_names.metric(name))}
    cards = sum(len(reading.gpus or ()) for reading in readings)
    # A page lists metric after metric, so a cut between two lines hides cards only if it is in the first metric.
    if len(metrics) == 1 and cards < cards_before:
        raise cut_short("it stops within its first metric")
    exporters = {known.exporter for known in metrics.values()}
    return Scrape(readings, exporters, cards if len(metrics) > 1 else None, by_node)


def _nothing_lost(last_name: str, readings: list[NodeReading]) -> bool:
    """Whether a page that may go on past its last line has given its main readings by then."""
    if (known := metric_names.metric(last_name)) and known.field:
        return False
    gpus = [gpu for reading in readings for gpu in reading.gpus or ()]
    if not gpus:
        return last_name.startswith("promhttp_")  # node_exporter's last metrics
    return all(gpu.mem_used_mib is not None and (gpu.util_pct is not None or gpu.mig) for gpu in gpus)


def _why_no_readings(body: bytes | bytearray) -> str:
    if b"\nnvidia_smi_" in b"\n" + body:
        return "nvidia_gpu_exporter lists no GPU. Check that nvidia-smi works on that machine."
    return (
        "The page has no GPU or host metrics of dcgm-exporter, nvidia_gpu_exporter, "
        "AMD's device-metrics-exporter or node_exporter."
    )


class _Lines(NamedTuple):
    """A page's lines, each cut at its last space."""

    heads: tuple[bytes, ...]
    spaces: tuple[bytes, ...]
    tails: tuple[bytes, ...]

    def digest(self, varies: bytes) -> int:
        """Of all but the numbers that may vary. Python's hash is a keyed one of 64 bits."""
        return hash((b"\n".join(self.heads), self.spaces, b"\n".join(compress(self.tails, varies.translate(_FLIP)))))


# Of one row: each field, its place among the page's numbers, its scale, and the least and the most to believe.
_Figures = tuple[tuple[str, int, float, float, float], ...]


class _Layout(NamedTuple):
    digest: int
    varies: bytes  # 1 for each line whose number may change
    nodes: list[tuple[str, list[tuple[CardDescription, list[_Figures]]]]]
    exporters: set[str]
    cards: int

    def read(self, body: bytes, source: str, at: datetime) -> Scrape | None:
        """None if the page does not fit."""
        lines = _split_lines(body)
        if not lines or lines.digest(self.varies) != self.digest:
            return None
        numbers = _numbers(list(compress(lines.tails, self.varies)))
        if numbers is None:
            return None
        readings = []
        for node, cards in self.nodes:
            gpus = [read_card(card, [_values(figures, numbers) for figures in parts]) for card, parts in cards]
            readings.append(NodeReading(node=node, source=source, at=at, gpus=tuple(gpus)))
        return Scrape(readings, self.exporters, self.cards)


class Layouts:
    def __init__(self) -> None:
        self._known: dict[Target, _Layout] = {}
        self._lock = threading.Lock()

    def read(self, body: bytes, target: Target, at: datetime, cards_before: int = 0) -> Scrape:
        """The same as `read_page`."""
        layout = self._known.get(target)
        if layout and (scrape := layout.read(body, target.url, at)):
            return scrape
        scrape = read_page(body, target, at, cards_before)
        layout = _layout_of(body, scrape)
        with self._lock:
            self._known.pop(target, None)
            if layout:
                self._known[target] = layout
            if len(self._known) > MAX_LAYOUTS:
                del self._known[next(iter(self._known))]
        return Scrape(scrape.readings, scrape.exporters, scrape.cards)  # a whole poll's rows would fill the memory


_layouts = Layouts()


def _split_lines(body: bytes) -> _Lines | None:
    lines = body.split(b"\n", MAX_LINES)
    if len(lines) > MAX_LINES or lines[-1]:  # with no line break at its end, the values decide whether it is whole
        return None
    return _Lines(*zip(*map(bytes.rpartition, lines, repeat(b" ")), strict=True))


def _numbers(texts: Sequence[bytes]) -> list[float] | None:
    try:
        return None if b"".join(texts).translate(None, _NUMBER_BYTES) else list(map(float, texts))
    except ValueError:
        return None


def _values(figures: _Figures, numbers: list[float]) -> dict[str, float]:
    values = {}
    for name, place, scale, least, most in figures:
        if least <= (value := numbers[place] * scale) <= most and (value or name not in values):
            values[name] = value
    return values


def _layout_of(body: bytes, scrape: Scrape) -> _Layout | None:
    """None for a page with a host's metrics or only one metric, or whose values are not each the end of a line."""
    if metric_names.NODE in scrape.exporters or scrape.cards is None or not (lines := _split_lines(body)):
        return None
    varies = bytearray(
        bool(_SERIES.fullmatch(head) and _numbers([tail])) for head, tail in zip(lines.heads, lines.tails, strict=True)
    )
    for rows in scrape.rows.values():
        for line, metric in (item for row in rows for item in _used_lines(row)):
            if metric.field in DESCRIBING_FIELDS:
                varies[line] = 0
            elif not varies[line]:
                return None
    places = {line: place for place, line in enumerate(compress(range(len(varies)), varies))}
    nodes = []
    for node, rows in scrape.rows.items():
        if cards := [(card, [_figures(part.row, places) for part in parts]) for card, parts in describe_cards(rows)]:
            nodes.append((node, cards))
    return _Layout(lines.digest(bytes(varies)), bytes(varies), nodes, scrape.exporters, scrape.cards)


def _used_lines(row: Row) -> list[tuple[int, metric_names.Metric]]:
    return [
        (line, metric) for name, line in row.lines.items() if (metric := metric_names.metric(name)) and metric.field
    ]


def _figures(row: Row, places: dict[int, int]) -> _Figures:
    read = [(places[line], metric) for line, metric in _used_lines(row) if line in places]
    return _interned(tuple((metric.field, place, metric.scale, *BELIEVABLE[metric.kind]) for place, metric in read))


@lru_cache(maxsize=1024)
def _interned(figures: _Figures) -> _Figures:
    """Nodes of one type have the same figures, and share one copy of them."""
    return figures
