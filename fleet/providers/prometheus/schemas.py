"""The query API's replies, and a table that joins their series into rows by their labels."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec
from msgspec import Struct

from fleet.providers.utils.series import Labels, NodeNames, Row, label_text, normal_labels

Key = frozenset[tuple[str, str]]  # a series' labels, without its name


class Series(Struct, gc=False):
    metric: dict[str, str] = {}
    value: tuple[float, str] | None = None
    values: list[tuple[float, str]] = []

    def number(self) -> float:
        return number(self.value[1] if self.value else "")


class Data(Struct):
    result: list[Series] | None = None
    version: str = ""


class Envelope(Struct):
    status: str
    data: Data | None = None
    error: str = ""
    warnings: list[str] | None = None
    partial: bool = msgspec.field(default=False, name="isPartial")  # VictoriaMetrics


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return float("nan")


class Origin(NamedTuple):
    """The node that a row is about, and the target that it came from."""

    node: str
    job: str
    source: str


def key_of(series: Series) -> Key:
    return frozenset(pair for pair in series.metric.items() if pair[0] != "__name__")


def source_of(labels: Labels) -> str:
    return label_text(labels, "instance") or ""


class Table:
    def __init__(self) -> None:
        self.rows: dict[Key, Row] = {}

    def add(self, results: Iterable[Series], name: str = "") -> None:
        for series in results:
            key = key_of(series)
            # Sorted, so that of `Hostname` and `hostname` the same one wins at every poll.
            row = self.rows.get(key) or self.rows.setdefault(key, Row(normal_labels(sorted(key)), {}))
            row.values[name or series.metric.get("__name__", "")] = series.number()

    def by_origin(self, node_label: str | None) -> Mapping[Origin, list[Key]]:
        names = NodeNames(self.rows.values(), node_label or "")
        origins: dict[Origin, list[Key]] = {}
        for key, row in self.rows.items():
            if node := names.of(row.labels):
                origin = Origin(node, row.labels.get("job", ""), source_of(row.labels) or node)
                origins.setdefault(origin, []).append(key)
        return origins
