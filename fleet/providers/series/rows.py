"""Series that share their labels, and what those labels say."""

import re
from collections.abc import Iterable, Mapping

from msgspec import Struct

from fleet.providers.text import clean

Labels = Mapping[str, str]

# On a GPU that no pod holds, Prometheus leaves the exporter's own pod in `pod`.
_EXPORTER_POD = re.compile(r"(dcgm|gpu|metrics)-exporter")


class Row(Struct, gc=False):
    labels: Labels
    values: dict[str, float]  # by metric name
    repeat: int = 0  # how many rows before it on the page had the very same labels
    lines: dict[str, int] = {}  # by metric name: where on its page the value stands, from 0


def normal_labels(pairs: Iterable[tuple[str, str]]) -> Labels:
    """Releases differ in the case of label names, and an empty label is an absent one."""
    return {name.lower(): value for name, value in pairs if value}


def first(labels: Labels, *names: str) -> str | None:
    for name in names:
        if name in labels:
            return clean(labels[name]) or None
    return None


def whole(labels: Labels, *names: str) -> int | None:
    for name in names:
        text = labels.get(name, "")
        if text.isascii() and text.isdigit() and len(text) < 5:
            return int(text)
    return None


def workloads(labels: Labels, renamed: bool) -> list[str]:
    """`renamed`: the target's workloads are in `exported_pod`, so its `pod` is never one."""
    job = first(labels, "hpc_job", "exported_hpc_job", "job_id")
    pod = first(labels, "exported_pod", "exported_pod_name", "pod_name")
    if not pod and not renamed and not _EXPORTER_POD.search(labels.get("pod", "")):
        pod = first(labels, "pod")
    if pod and (space := first(labels, "exported_pod_namespace", "pod_namespace", "exported_namespace", "namespace")):
        pod = f"{space}/{pod}"
    return [name for name in (job, pod) if name]
