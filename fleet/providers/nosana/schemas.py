"""The fields that are read of Nosana's replies."""

from datetime import UTC, datetime
from typing import Annotated

from msgspec import Meta, Raw, Struct

Id = Annotated[str, Meta(min_length=1, max_length=200)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
ExitCode = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
AwareTime = Annotated[datetime, Meta(tz=True)]

NO_NODE = "1" * 32
NULL = Raw(b"null")
JOB_STATES = ("QUEUED", "RUNNING", "COMPLETED", "STOPPED")  # by number
ENDED = ("COMPLETED", "STOPPED")
_EARLIEST, _LATEST = 1.5e9, 4.1e9


def from_epoch(seconds: float | None) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if seconds and _EARLIEST < seconds < _LATEST else None


def state_name(state: int | str) -> str:
    return JOB_STATES[state] if isinstance(state, int) and 0 <= state < len(JOB_STATES) else str(state)


class Pagination(Struct):
    cursor_next: str | None


class DeploymentPage(Struct):
    deployments: list[Raw]
    pagination: Pagination


class JobPage(Struct):
    jobs: list[Raw]
    pagination: Pagination


class EventPage(Struct):
    events: list[Raw]


class Endpoint(Struct, rename="camel"):
    op_id: str = ""
    port: int | str = ""
    url: str = ""


class Deployment(Struct):
    id: Id
    status: str
    created_at: AwareTime
    updated_at: AwareTime
    name: str = ""
    owner: str = ""
    market: str = ""
    strategy: str = ""
    replicas: Count | None = None
    timeout: Annotated[float, Meta(ge=0, lt=2**31)] | None = None  # minutes
    active_revision: int | None = None
    active_jobs: Count | None = None
    confidential: bool = False
    endpoints: list[Endpoint] = []
    schedule: str | None = None
    rotation_time: Annotated[float, Meta(ge=0, lt=2**31)] | None = None  # minutes


class JobRow(Struct):
    job: Id
    state: str
    created_at: AwareTime
    updated_at: AwareTime | None = None
    market: str = ""
    node: str | None = None
    revision: int | None = None
    time_start: float | None = None


class DeploymentEvent(Struct):
    type: str = ""
    message: str = ""
    created_at: AwareTime | None = None


class Job(Struct, rename="camel"):
    """From /jobs/{address}, or from its deployment, which gives no time limit, rate or IPFS hash."""

    state: int | str
    market: str = ""
    node: str | None = None
    ipfs_job: str | None = None
    listed_at: float | None = None
    time_start: float | None = None
    time_end: float | None = None
    timeout: Count | None = None  # seconds
    usd_reward_per_hour: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    job_definition: Raw = NULL  # holds secrets, and is only ever searched for values to mask
    job_result: Raw = NULL  # written by a third party's node, so it is decoded separately


class StopReason(Struct, rename="camel"):
    host_shut_down: bool | None = None
    job_stopped: bool | None = None
    job_expired: bool | None = None


class ContainerState(Struct, rename={"oom_killed": "OOMKilled", "exit_code": "ExitCode"}):
    oom_killed: bool | None = None
    exit_code: ExitCode | None = None


class Diagnostics(Struct):
    reason: StopReason | None = None
    state: ContainerState | None = None


class OperationError(Struct):
    event: str = ""
    message: str = ""


class Operation(Struct, rename="camel"):
    operation_id: str | None = None
    status: str | None = None
    exit_code: ExitCode | None = None
    error: OperationError | None = None
    diagnostics: Diagnostics | None = None
    logs: Raw = NULL


class Result(Struct, rename="camel"):
    status: str | None = None
    op_states: list[Operation] = []


class LogLine(Struct):
    type: str = ""
    log: str | None = None


class Market(Struct):
    address: str
    slug: str = ""
    name: str = ""
    gpu_types: list[str] | None = None


class Balance(Struct, rename="camel"):
    assigned_credits: float
    reserved_credits: float
    settled_credits: float


class Cpu(Struct):
    cpu_percent: float | None = None


class Ram(Struct):
    memory_usage: float | None = None  # MiB
    memory_limit: float | None = None  # GiB


class Stat(Struct, rename={"op_id": "opId"}):
    timestamp: float  # epoch ms
    op_id: str = ""
    cpu: Cpu | None = None
    memory: Ram | None = None


class Charge(Struct, rename={"cost_usd": "costUSD"}):
    cost_usd: float | None = None


class Receipt(Struct):
    """The answer to an action on a job. With no `tx`, nothing was done."""

    tx: str | None
    job: str | None = None
    credits: Charge | None = None


class Problem(Struct):
    code: str | int | None = None
