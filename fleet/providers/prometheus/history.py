"""Importing the hours before the provider was added, once: a window a poll, newest first."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from fleet.providers.prometheus.client import PrometheusClient, Queries
from fleet.providers.prometheus.metrics import reading_identity
from fleet.providers.prometheus.schemas import Key, Series, Table, key_of, number
from fleet.providers.reports import MetricsHistory, NodeReading, host_name
from fleet.providers.utils import metric_names
from fleet.providers.utils.series import Row, read_node

READINGS_PER_POLL = 100_000
MAX_STEPS = 720
LARGE_FLEET = 1_000  # GPUs

_DERIVED = ("gpudeck:", "node_filesystem_")


def finished(config: Mapping[str, Any], facts: Mapping[str, Any]) -> bool:
    plan = facts.get("backfill")
    return not config["backfill_hours"] or bool(plan and plan["next"] < plan["oldest"])


def fetch_window(client: PrometheusClient, config: Mapping[str, Any], facts: dict[str, Any]) -> MetricsHistory:
    queries = Queries(config["selector"])
    plan = facts.get("backfill") or _plan(client, queries, facts["first_polled"], config["backfill_hours"])
    step, skew, end = plan["step"], plan["skew"], plan["next"]
    start = max(plan["oldest"], end - (plan["steps"] - 1) * step)
    window = (start + skew, end + skew, step)
    results = {"": client.range(queries.past_values(config["max_age"]), *window)}
    if any(series.metric.get("__name__", "").startswith("node_") for series in results[""]):
        for name, query in queries.host_figures(history=True):
            results.setdefault(name, []).extend(client.range(query, *window))
    readings = list(_readings(results, config["node_label"], range(start, end + 1, step), skew))
    facts["backfill"] = {**plan, "next": start - step}
    return MetricsHistory(readings=readings, more=not finished(config, facts), notices=client.notices())


def _plan(client: PrometheusClient, queries: Queries, until: int, hours: int) -> dict[str, int]:
    """Its times are by our clock."""
    skew = round(client.clock()[1])
    since = until - hours * 3600
    peaks: dict[str, float] = defaultdict(float)  # by exporter, since a fleet may have had more GPUs than it has now
    for series in client.range(queries.sizes(), since + skew, until + skew, 3600):
        if metric := metric_names.metric(series.metric.get("__name__", "")):
            counts = [count for _, text in series.values if 0 <= (count := number(text)) < 2**31]
            peaks[metric.exporter] = max([peaks[metric.exporter], *counts])
    hosts = peaks.pop(metric_names.NODE, 0)
    size = int(max(sum(peaks.values()), hosts, 1))
    step = 300 if size > LARGE_FLEET else 60
    return {
        "step": step,
        "steps": min(max(READINGS_PER_POLL // size, 1), MAX_STEPS),
        "skew": skew,
        "next": (until - 1) // step * step,
        "oldest": -(-since // step) * step,
    }


def _readings(
    results: Mapping[str, list[Series]], node_label: str | None, moments: range, skew: int
) -> Iterator[NodeReading]:
    table = Table()
    values: dict[Key, dict[int, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for given_name, found in results.items():
        table.add(found, given_name)
        for series in found:
            name, by_moment = given_name or series.metric.get("__name__", ""), values[key_of(series)]
            for moment, text in series.values:
                # Rounded, because a caching front end may shift a range to its own grid.
                by_moment[round((moment - skew) / moments.step) * moments.step][name] = number(text)
    origins = sorted(table.by_origin(node_label).items())
    for moment in moments:
        at = datetime.fromtimestamp(moment, UTC)
        nodes: dict[str, NodeReading] = {}
        hosts: dict[Hashable, str] = {}
        for origin, keys in origins:
            rows = [Row(table.rows[key].labels, values[key][moment]) for key in keys if moment in values[key]]
            # CPU and disk figures alone are only the look-back of a target that has gone.
            alive = any(not name.startswith(_DERIVED) for row in rows for name in row.values)
            if alive and (reading := read_node(origin.node, origin.source, at, rows)):
                host = hosts.setdefault(reading_identity(reading), host_name(origin.node))
                _join(nodes.setdefault(host, reading), reading)
        yield from nodes.values()


def _join(kept: NodeReading, other: NodeReading) -> None:
    if other.gpus and not kept.gpus:
        kept.node, kept.source, kept.gpus = other.node, other.source, other.gpus
    kept.host = kept.host or other.host
