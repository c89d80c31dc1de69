"""From one poll to the next, a GPU exporter's page mostly differs only in its numbers.

So a page is parsed once, and its layout then says which line holds which figure of which card. A page that differs in
anything else is parsed anew. Layouts live in the worker's memory, and losing them costs only time.
"""

import re
import threading
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from itertools import compress, repeat
from typing import NamedTuple

from fleet.providers.exporter.pages import Scrape, read_page
from fleet.providers.exporter.targets import MAX_TARGETS, Target
from fleet.providers.reports import BELIEVABLE, NodeReading
from fleet.providers.utils import metric_names
from fleet.providers.utils.series import DESCRIBING_FIELDS, Description, Row, describe_cards, read_card

MAX_LAYOUTS = 4 * MAX_TARGETS
MAX_LINES = 10_000

_SERIES = re.compile(rb"[a-zA-Z_:][a-zA-Z0-9_:]*+(?:\{.*\})?")
_NUMBER_BYTES = b"0123456789.eE+-NaInf"  # within these, `float` accepts just what the parser does
_FLIP = bytes.maketrans(b"\0\1", b"\1\0")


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
    nodes: list[tuple[str, list[tuple[Description, list[_Figures]]]]]
    exporters: set[str]
    cards: int

    def read(self, body: bytes, source: str, at: datetime) -> Scrape | None:
        """None if the page does not fit."""
        lines = _cut(body)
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
        layout = _learn(body, scrape)
        with self._lock:
            self._known.pop(target, None)
            if layout:
                self._known[target] = layout
            if len(self._known) > MAX_LAYOUTS:
                del self._known[next(iter(self._known))]
        return Scrape(scrape.readings, scrape.exporters, scrape.cards)  # a whole poll's rows would fill the memory


def _cut(body: bytes) -> _Lines | None:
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
    for field, place, scale, least, most in figures:
        if least <= (value := numbers[place] * scale) <= most and (value or field not in values):
            values[field] = value
    return values


def _learn(body: bytes, scrape: Scrape) -> _Layout | None:
    """None for a page with a host's metrics or only one metric, or whose values are not each the end of a line."""
    if metric_names.NODE in scrape.exporters or scrape.cards is None or not (lines := _cut(body)):
        return None
    varies = bytearray(
        bool(_SERIES.fullmatch(head) and _numbers([tail])) for head, tail in zip(lines.heads, lines.tails, strict=True)
    )
    for rows in scrape.rows.values():
        for line, metric in (item for row in rows for item in _read_lines(row)):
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


def _read_lines(row: Row) -> list[tuple[int, metric_names.Metric]]:
    return [
        (line, metric) for name, line in row.lines.items() if (metric := metric_names.metric(name)) and metric.field
    ]


def _figures(row: Row, places: dict[int, int]) -> _Figures:
    read = [(places[line], metric) for line, metric in _read_lines(row) if line in places]
    return _shared(tuple((metric.field, place, metric.scale, *BELIEVABLE[metric.kind]) for place, metric in read))


@lru_cache(maxsize=1024)
def _shared(figures: _Figures) -> _Figures:
    """Like nodes have like pages, and can do with one copy."""
    return figures
