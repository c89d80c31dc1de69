"""The fields that are read of a node's replies. A job's arguments and metadata can hold secrets, and are left out."""

from datetime import UTC, datetime
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct, field

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Amount = Annotated[float, Meta(ge=0, lt=2.0**63)]
Name = Annotated[str, Meta(min_length=1)]


def parse_time(text: str | None) -> datetime | None:
    try:
        found = datetime.fromisoformat(text or "")
    except ValueError:
        return None
    return found.astimezone(UTC) if found.tzinfo and 2000 <= found.year < 2200 else None


class Row(Struct):
    job_id: Name
    request_id: str
    job_type: str
    schema_version: str
    state: Name
    created_at: str
    tenant_id: str = ""
    priority: float | None = None
    queued_at: str | None = None
    started_at: str | None = None
    finished_at: str | None = None
    retry_count: Count = 0
    max_retries: Count = 0
    progress_percent: float | None = None


class GpuRequest(Struct):
    count: Count | None = None


class Resources(Struct):
    gpu: GpuRequest | None = None


class Limits(Struct):
    timeout_sec: Amount | None = None


class Request(Struct):
    schema_version: str
    job_type: str
    resources: Resources = field(default_factory=Resources)
    limits: Limits = field(default_factory=Limits)


class Retry(Struct):
    retry_count: Count = 0
    max_retries: Count = 0


class Problem(Struct):
    code: str = ""
    reason: str = ""
    message: str = ""


class Result(Struct):
    exit_code: Annotated[int, Meta(gt=-(2**31), lt=2**31)] | None = None
    error: Problem | None = None


class Record(Struct):
    job_id: Name
    request_id: str
    state: Name
    created_at: str
    job: Request
    tenant_id: str = ""
    priority: float | None = None
    queued_at: str | None = None
    started_at: str | None = None
    finished_at: str | None = None
    retry: Retry = field(default_factory=Retry)
    backpressure: Problem | None = None
    result: Result | None = None


class ProgressData(Struct):
    """A runner may put anything under these names."""

    completed: Any = None
    total: Any = None
    progress_percent: Any = None
    percent: Any = None


class Event(Struct, gc=False):
    sequence: int
    timestamp: str
    type: str
    message: str | None = None
    data: ProgressData | None = None


class Artifact(Struct):
    uri: str
    name: str | None = None
    content_type: str | None = None
    size_bytes: Amount | None = None
    sha256: str | None = None


class Snapshot(Struct):
    job: Record
    events: list[Event] = []
    artifacts: list[Artifact] = []


class LogLine(Struct, gc=False):
    timestamp: str
    stream: str = ""
    message: str = ""
    truncated: bool = False


class LogSnapshot(Struct):
    job: Record
    logs: list[LogLine]


class FullRequest(Struct):
    job: dict[str, Any]


class RequestSnapshot(Struct):
    """Read only to submit a copy, and never kept."""

    job: FullRequest


class Gpus(Struct):
    count: Annotated[int, Meta(ge=0, le=1024)] | None = None
    vendors: list[str] = []
    cuda: bool | None = None
    vram_tier: str = ""


class Accelerators(Struct):
    gpu: Gpus = field(default_factory=Gpus)


class Software(Struct):
    available: bool = False


class Capabilities(Struct):
    job_types: list[str] = []
    accelerators: Accelerators = field(default_factory=Accelerators)
    software: dict[str, Software] = {}


class Queue(Struct):
    jobs: list[Raw]


class NodeLimits(Struct):
    generic_job_timeout_ms: Amount | None = None


class Slots(Struct):
    max_concurrent_jobs: Count | None = None
    active_jobs: Count | None = None
    queued_jobs: Count | None = None
    available_slots: Count | None = None
    limits: NodeLimits = field(default_factory=NodeLimits)


class Usage(Struct):
    total_jobs: Count | None = None
    succeeded_jobs: Count | None = None
    failed_jobs: Count | None = None
    cancelled_jobs: Count | None = None
    blocked_jobs: Count | None = None
    expired_jobs: Count | None = None
    gpu_seconds: Amount | None = None
    artifact_bytes: Amount | None = None
    log_bytes: Amount | None = None


class Ops(Struct):
    queue: Queue
    capabilities: Capabilities = field(default_factory=Capabilities)
    quota: Slots = field(default_factory=Slots)
    usage: Usage = field(default_factory=Usage)


class Health(Struct):
    node_id: str
