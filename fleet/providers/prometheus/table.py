"""Query results joined into rows, and rows sorted by the target and node that they are about."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fleet.providers.prometheus.api import Series
from fleet.providers.utils.series import Labels, NodeNames, Row, first, normal_labels

Key = frozenset[tuple[str, str]]


class Origin(NamedTuple):
    node: str
    job: str
    source: str


def key_of(series: Series) -> Key:
    return frozenset(pair for pair in series.metric.items() if pair[0] != "__name__")


def source_of(labels: Labels) -> str:
    return first(labels, "instance") or ""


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
