"""The fields that are read of Hydra's and Kpanda's replies. Environments and commands are left out on purpose.

The gateway leaves out empty values, and may write null for a nested object or a time.
"""

import re

from msgspec import Raw, Struct, field

MAX_COUNT = 2**31 - 1

_CLOCK = re.compile(r"(?:(\d{1,4}) days?, )?(\d{1,6}):(\d\d):(\d\d(?:\.\d+)?)")
_UNITS = re.compile(r"(?:(\d{1,4})d)?(?:(\d{1,6})h)?(?:(\d{1,7})m)?(?:(\d{1,9}(?:\.\d+)?)s)?")


class Schema(Struct, rename="camel", frozen=True):
    pass


class Paging(Schema, frozen=True):
    total: int | None = None


class Problem(Schema, frozen=True):
    id: str = ""  # Hydra's
    code: int = 0  # Kpanda's
    message: str = ""


class Page(Problem, frozen=True):
    """An error must not pass for a page with nothing on it."""

    items: list[Raw] | None = None
    page: Paging | None = None  # Hydra's
    pagination: Paging | None = None  # Kpanda's


class Workspace(Schema, frozen=True):
    workspace_id: int = 0
    alias: str = ""


class Cluster(Schema, frozen=True):
    name: str
    status: str = ""


class Status(Schema, frozen=True):
    phase: str = ""
    reason: str = ""


class Resources(Schema, frozen=True):
    gpu_type: str = ""
    gpu_count: int = 0
    gpu_cores: int = 0
    per_gpu_memory: int = 0
    cpu: int = 0
    memory: int = 0


class MetricPoint(Schema, frozen=True):
    current_steps: int = 0
    total_steps: int = 0
    loss: float | None = None
    eval_loss: float | None = None
    reward: float | None = None
    accuracy: float | None = None
    lr: float | None = None
    epoch: float | None = None
    percentage: float | None = None
    elapsed_time: str | None = None
    remaining_time: str | None = None


class Workload(Schema, frozen=True):
    id: str = ""
    name: str = ""
    cluster: str = ""
    namespace: str = ""
    creation_timestamp: str | None = None


class FineTune(Workload, frozen=True):
    status: str = "UNKNOWN"
    completion_timestamp: str | None = None
    config_name: str = ""
    resource_config: Resources | None = None
    metrics: tuple[MetricPoint, ...] | None = None


class Serving(Workload, frozen=True):
    status: str = "STATUS_UNSPECIFIED"
    model_name: str = ""
    replicas: int = 0
    node_size: int = 0
    resource_config: Resources | None = None


class HttpOptions(Schema, frozen=True):
    headers: dict[str, str] | None = None


class SourceOptions(Schema, frozen=True):
    http: HttpOptions | None = None


class Source(Schema, frozen=True):
    """It may hold credentials, which are read only to be redacted from events and logs."""

    type: str = ""
    uri: str = ""
    options: SourceOptions | None = None


class PrePull(Workload, frozen=True):
    workspace: int = 0
    path: str = ""
    source: Source | None = None
    status: Status | None = None
    last_sync: str | None = None


class Sync(Schema, frozen=True):
    sync_process: float = 0
    status: Status | None = None


class Event(Schema, frozen=True):
    type: str = ""
    reason: str = ""
    message: str = ""
    count: int = 0
    first_timestamp: str | None = None
    last_timestamp: str | None = None


class Container(Schema, frozen=True):
    name: str = ""


class Pod(Schema, frozen=True):
    name: str
    namespace: str = ""
    cluster: str = ""
    creation_timestamp: str | None = None
    containers: tuple[Container, ...] | None = None


class LogLine(Schema, frozen=True):
    log: str = ""
    time_stamp: str = ""


class Log(Schema, frozen=True):
    total: int = 0
    data: list[LogLine] | None = None


class StorageStatus(Status, frozen=True):
    storage_server: Status | None = None


class Storage(Schema, frozen=True):
    name: str
    cluster: str = ""
    capacity: str = ""
    create_time: str | None = None
    pvc_namespace: str = ""
    storage_class_name: str = ""
    status: StorageStatus | None = None


class Quota(Schema, frozen=True):
    workspace: int
    workspace_name: str = ""
    quota: int = 0
    used_quota: int = 0
    allocated_quota: int = 0
    unlimited_quota: bool = False
    refresh_cycle: str = ""
    next_refresh_time: str | None = None


class Labels(Struct, frozen=True):
    gpu_product: str = field(default="", name="nvidia.com/gpu.product")


class NodeMetadata(Schema, frozen=True):
    name: str
    labels: Labels | None = None


class Taint(Schema, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""

    def __str__(self) -> str:
        return f"{self.key}{self.value and f'={self.value}'}:{self.effect}"


class NodeSpec(Schema, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] | None = None


class NodeStatus(Schema, frozen=True):
    status: Status | None = None
    cpu_capacity: int = 0  # millicores
    memory_capacity: int = 0  # bytes
    gpu_total: int = 0
    gpu_allocated: int = 0
    gpu_memory_total: int = 0  # bytes
    # The rest are per cent.
    cpu_allocated: float = 0
    cpu_usage: float = 0
    memory_allocated: float = 0
    memory_usage: float = 0
    gpu_core_usage: float = 0
    gpu_memory_usage: float = 0


class Node(Schema, frozen=True):
    metadata: NodeMetadata
    spec: NodeSpec | None = None
    status: NodeStatus | None = None


class NodeGpus(Schema, frozen=True):
    cluster_name: str = ""
    node_name: str = ""
    gpu_product: str = ""
    gpu_count: int = 0


class NodeGpusList(Schema, frozen=True):
    items: list[NodeGpus] | None = None


# Durations, counts and percentages, where they are plausible


def seconds(text: str | None) -> float | None:
    """The format is not published. LLaMA-Factory writes `1 day, 2:03:04`, and Go `26h3m4s`."""
    match = _CLOCK.fullmatch(text or "") or _UNITS.fullmatch(text or "")
    if not match or not text:
        return None
    return sum(float(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def count(number: int) -> int | None:
    return number if 0 <= number <= MAX_COUNT else None


def percent(number: float | None) -> float | None:
    """`percentage`, `gpuCoreUsage` and `gpuMemoryUsage` are assumed to run from 0 to 100."""
    return number if number is not None and 0 <= number <= 100 else None


def nonempty_details(details: dict[str, object]) -> dict[str, str]:
    return {label: str(value) for label, value in details.items() if value}
