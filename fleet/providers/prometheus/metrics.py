"""The metrics feed, and the import of earlier readings."""

import re
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.prometheus.client import PrometheusClient, Queries
from fleet.providers.prometheus.schemas import Key, Series, Table, key_of, number, source_of
from fleet.providers.reports import Metrics, MetricsHistory, NodeReading, TargetFailure, host_name, machine_name
from fleet.providers.utils import metric_names
from fleet.providers.utils.series import Labels, Row, label_text, read_node
from fleet.providers.utils.text import duration

SAME_SCRAPE = 5.0  # seconds between the samples of one scrape, at most
DOWN = "Prometheus cannot scrape this target."

_EXPORTER_JOB = re.compile(r"dcgm|(gpu|node|device.metrics).exporter", re.IGNORECASE)

# For the import of history.
READINGS_PER_POLL = 100_000
MAX_STEPS = 720
LARGE_FLEET = 1_000  # GPUs

_DERIVED = ("gpudeck:", "node_filesystem_")


# The present readings. An instant query looks five minutes back, so each series' own time is asked for too.


def fetch_metrics(client: PrometheusClient, config: Mapping[str, Any], facts: dict[str, Any]) -> Metrics:
    queries = Queries(config["selector"])
    now, skew = client.clock()
    table = Table()
    table.add(client.instant(queries.values(), now))
    metrics = {name for row in table.rows.values() for name in row.values}
    results = client.instant(queries.sample_times(metrics), now) if metrics else []
    times = {key_of(series): moment for series in results if 0 < (moment := series.number()) < 2**33}
    if any(name.startswith("node_") for name in metrics):
        for name, query in queries.host_figures():
            table.add(client.instant(query, now), name)
    origins = table.by_origin(config["node_label"])

    # A job whose targets are all down has no series to show what it is, so those once seen are remembered.
    jobs = {*facts.get("jobs", ()), *(origin.job for origin in origins)}
    down = {(series.metric.get("job", ""), source_of(series.metric)) for series in client.instant(queries.down(), now)}
    problems = {source: DOWN for job, source in sorted(down) if job in jobs or _EXPORTER_JOB.search(job)}

    readings = []
    for origin, keys in origins.items():
        newest = max((times[key] for key in keys if key in times), default=None)
        if newest is None or (origin.job, origin.source) in down:
            continue
        if now - newest > config["max_age"]:
            problems[origin.source] = f"Its last sample in Prometheus is more than {duration(config['max_age'])} old."
            continue
        rows = _current(table, {key: times.get(key, newest) for key in keys}, now - config["max_age"])
        at = datetime.fromtimestamp(min(newest - skew, time.time()), UTC)
        if reading := read_node(origin.node, origin.source, at, rows):
            readings.append(reading)

    answered = {reading.source for reading in readings}
    failures = [TargetFailure(source, text) for source, text in problems.items() if source not in answered]
    if not readings:
        raise _no_data(failures, bool(config["selector"]))
    facts["jobs"] = sorted(jobs)
    return Metrics(readings=_deduplicated(readings), failures=failures, notices=client.notices())


def _current(table: Table, times: Mapping[Key, float], oldest: float) -> list[Row]:
    """Drops the rows that a later scrape replaced, as when a GPU's pod changes.

    One that nothing replaced stays until `oldest`: remote write delivers a scrape in pieces, and a card that is
    only late must not look as if it had vanished.
    """
    latest = max(times.values()) - SAME_SCRAPE
    renewed = {_card_identity(table.rows[key].labels) for key, moment in times.items() if moment >= latest}
    return [
        table.rows[key]
        for key, moment in times.items()
        if moment >= latest or (moment >= oldest and _card_identity(table.rows[key].labels) not in renewed)
    ]


def _card_identity(labels: Labels) -> tuple[str | None, str | None]:
    return label_text(labels, "gpu", "gpu_id", "uuid", "gpu_uuid"), labels.get("gpu_i_id")


def _deduplicated(readings: Iterable[NodeReading]) -> list[NodeReading]:
    """Two jobs may scrape one exporter, and a restarted one lingers under its old address."""
    newest = {}
    for reading in sorted(readings, key=lambda reading: (reading.at, reading.source)):
        newest[_reading_identity(reading)] = reading
    return sorted(newest.values(), key=lambda reading: (reading.node, reading.source))


def _reading_identity(reading: NodeReading) -> Hashable:
    """Names that differ in their domain are one machine's only if the cards' UUIDs show it."""
    cards = frozenset((gpu.index, gpu.uuid) for gpu in reading.gpus or ())
    name = machine_name if any(uuid for _, uuid in cards) else host_name
    return name(reading.node), cards, reading.host is None


def _no_data(failures: list[TargetFailure], selected: bool) -> ProviderError:
    if failures:
        cause = f"{failures[0].source}: {failures[0].message}"
        return ProviderError(Cause.UNREACHABLE, f"Prometheus has no data that is current. {cause}")
    advice = "Check the selector." if selected else "Check that it scrapes one, and the tenant header if it needs one."
    return ProviderError(Cause.NOT_FOUND, f"Prometheus has no data from a GPU exporter or node_exporter. {advice}")


# Importing the hours before the provider was added, once: a window a poll, newest first.


def history_imported(config: Mapping[str, Any], facts: Mapping[str, Any]) -> bool:
    plan = facts.get("backfill")
    return not config["backfill_hours"] or bool(plan and plan["next"] < plan["oldest"])


def fetch_history(client: PrometheusClient, config: Mapping[str, Any], facts: dict[str, Any]) -> MetricsHistory:
    queries = Queries(config["selector"])
    plan = facts.get("backfill") or _history_plan(client, queries, facts["first_polled"], config["backfill_hours"])
    step, skew, end = plan["step"], plan["skew"], plan["next"]
    start = max(plan["oldest"], end - (plan["steps"] - 1) * step)
    window = (start + skew, end + skew, step)
    results = {"": client.range(queries.past_values(config["max_age"]), *window)}
    if any(series.metric.get("__name__", "").startswith("node_") for series in results[""]):
        for name, query in queries.host_figures(history=True):
            results.setdefault(name, []).extend(client.range(query, *window))
    readings = list(_past_readings(results, config["node_label"], range(start, end + 1, step), skew))
    facts["backfill"] = {**plan, "next": start - step}
    return MetricsHistory(readings=readings, more=not history_imported(config, facts), notices=client.notices())


def _history_plan(client: PrometheusClient, queries: Queries, until: int, hours: int) -> dict[str, int]:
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


def _past_readings(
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
                host = hosts.setdefault(_reading_identity(reading), host_name(origin.node))
                _join(nodes.setdefault(host, reading), reading)
        yield from nodes.values()


def _join(kept: NodeReading, other: NodeReading) -> None:
    if other.gpus and not kept.gpus:
        kept.node, kept.source, kept.gpus = other.node, other.source, other.gpus
    kept.host = kept.host or other.host
