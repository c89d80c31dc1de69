"""One target's page as readings: all of it, or an error."""

from dataclasses import dataclass, field
from datetime import datetime

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.exporter.exposition import cut_short, parse
from fleet.providers.exporter.targets import Target
from fleet.providers.reports import NodeReading
from fleet.providers.utils.metric_names import metric
from fleet.providers.utils.series import NodeNames, Row, read_node, without_port


@dataclass(frozen=True)
class Scrape:
    readings: list[NodeReading]
    exporters: set[str]
    cards: int | None  # None if the page has a single metric, so that no second one vouches for the count
    rows: dict[str, list[Row]] = field(default_factory=dict, compare=False)  # by node


def read_page(body: bytes | bytearray, target: Target, at: datetime, cards_before: int = 0) -> Scrape:
    page = parse(body)
    names = NodeNames(page.rows, default=without_port(target.url))
    by_node: dict[str, list[Row]] = {}
    for row in page.rows:
        by_node.setdefault(target.node or names.of(row.labels), []).append(row)
    readings = [reading for node, rows in by_node.items() if (reading := read_node(node, target.url, at, rows))]
    if page.open_end and not _nothing_lost(page.open_end, readings):
        raise cut_short("its last line has no line break")
    if not readings:
        raise ProviderError(Cause.BAD_REPLY, _why_nothing(body))
    metrics = {name: known for name in {name for row in page.rows for name in row.values} if (known := metric(name))}
    cards = sum(len(reading.gpus or ()) for reading in readings)
    # A page lists metric after metric, so a cut between two lines hides cards only if it is in the first metric.
    if len(metrics) == 1 and cards < cards_before:
        raise cut_short("it stops within its first metric")
    exporters = {known.exporter for known in metrics.values()}
    return Scrape(readings, exporters, cards if len(metrics) > 1 else None, by_node)


def _nothing_lost(last_name: str, readings: list[NodeReading]) -> bool:
    """Whether a page that may go on past its last line has given its main readings by then."""
    if (known := metric(last_name)) and known.field:
        return False
    gpus = [gpu for reading in readings for gpu in reading.gpus or ()]
    if not gpus:
        return last_name.startswith("promhttp_")  # node_exporter's last metrics
    return all(gpu.mem_used_mib is not None and (gpu.util_pct is not None or gpu.mig) for gpu in gpus)


def _why_nothing(body: bytes | bytearray) -> str:
    if b"\nnvidia_smi_" in b"\n" + body:
        return "nvidia_gpu_exporter lists no GPU. Check that nvidia-smi works on that machine."
    return (
        "The page has no GPU or host metrics of dcgm-exporter, nvidia_gpu_exporter, "
        "AMD's device-metrics-exporter or node_exporter."
    )
