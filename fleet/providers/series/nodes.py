"""Telling which node a row is about."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime

from fleet.providers.readings import NodeReading
from fleet.providers.series.gpus import read_gpus
from fleet.providers.series.hosts import read_host
from fleet.providers.series.rows import Labels, Row, first

_ADDRESS = re.compile(r"localhost|[0-9.]+|.*:.*")


class NodeNames:
    """Names rows by `label`, else their host name label, else their instance. `rows` may hold node_uname_info."""

    def __init__(self, rows: Iterable[Row], label: str = "", default: str = "") -> None:
        self._label = label.lower()
        self._default = default
        self._by_instance: dict[str, str] = {}
        self._by_host: dict[str, set[str]] = {}
        for row in rows:
            if "node_uname_info" in row.values and (name := first(row.labels, "nodename")):
                instance = _instance(row.labels)
                self._by_instance[instance] = name
                self._by_host.setdefault(without_port(instance), set()).add(name)

    def of(self, labels: Labels) -> str:
        if given := first(labels, self._label):
            return without_port(given)
        # dcgm-exporter says "localhost" when it reads from a separate host engine.
        if (hostname := first(labels, "hostname")) and hostname != "localhost":
            return without_port(hostname)
        instance = _instance(labels)
        host = without_port(instance)
        if host and not _ADDRESS.fullmatch(host):
            return host
        neighbours = self._by_host.get(host, set())
        uname = self._by_instance.get(instance) or (next(iter(neighbours)) if len(neighbours) == 1 else "")
        return uname or host or self._default


def _instance(labels: Labels) -> str:
    return first(labels, "exported_instance", "instance") or ""


def without_port(address: str) -> str:
    host = address.rpartition("://")[2].partition("/")[0]
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return host.partition(":")[0] if host.count(":") == 1 else host


def read_node(node: str, source: str, at: datetime, rows: Sequence[Row]) -> NodeReading | None:
    gpus, host = read_gpus(rows), read_host(rows)
    return NodeReading(node=node, source=source, at=at, gpus=gpus or None, host=host) if gpus or host else None
