"""What adapters return. `None` always means that the provider did not say."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from msgspec import Struct


class JobState(StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    SUSPENDED = "suspended"
    STOPPING = "stopping"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"
    LOST = "lost"


ENDED_STATES = frozenset({JobState.SUCCEEDED, JobState.FAILED, JobState.STOPPED, JobState.LOST})
HOLDING_STATES = frozenset({JobState.STARTING, JobState.RUNNING, JobState.SUSPENDED, JobState.STOPPING})
LIVE_STATES = HOLDING_STATES | {JobState.QUEUED}


class JobKind(StrEnum):
    BATCH = "batch"
    SERVER = "server"
    SERVICE = "service"
    TRANSFER = "transfer"
    PROCESS = "process"


class NodeState(StrEnum):
    UP = "up"  # it answers, and nothing says what it holds
    IDLE = "idle"
    MIXED = "mixed"
    ALLOCATED = "allocated"
    RESERVED = "reserved"
    MAINTENANCE = "maintenance"
    DRAINING = "draining"
    DRAINED = "drained"
    DOWN = "down"
    UNKNOWN = "unknown"


class GpuState(StrEnum):
    FREE = "free"
    ALLOCATED = "allocated"
    SHARED = "shared"
    UNAVAILABLE = "unavailable"
    UNKNOWN = "unknown"


class Holding(Struct, frozen=True):
    """A run's hold on one GPU (`index` set), or on a node where the slots are not known."""

    node: str
    gpus: int | None = None
    index: int | None = None
    model: str = ""


class JobReport(Struct, kw_only=True):
    """A job as of one of its attempts."""

    native_id: str
    label: str = ""  # the id as people write it, where that differs
    attempt: str = ""  # changes whenever an action would hit something other than what was shown
    group: str = ""  # the native id of the array that it is part of
    kind: JobKind = JobKind.BATCH
    name: str = ""
    owner: str = ""
    project: str = ""
    partition: str = ""
    state: JobState
    native_state: str = ""
    reason: str = ""
    native_reason: str = ""
    gpus: int | None = None  # for one task
    gpu_model: str = ""
    tasks: int | None = 1
    holdings: tuple[Holding, ...] = ()
    submitted_at: datetime | None = None  # of this attempt
    started_at: datetime | None = None
    ended_at: datetime | None = None
    deadline: datetime | None = None
    estimated_start: datetime | None = None
    time_limit: int | None = None  # minutes
    exit_code: int | None = None
    restarts: int | None = None
    listed: bool = True  # False for a record that only the provider's history still has
    details: dict[str, str] = {}  # shown as they are
    ref: dict[str, Any] = {}  # the adapter's own notes, handed back with each question about the job

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(holding.node for holding in self.holdings))


class GpuReport(Struct, frozen=True):
    index: int
    model: str
    state: GpuState


class NodeReport(Struct, kw_only=True):
    name: str
    state: NodeState
    native_state: str = ""
    reason: str = ""
    reason_by: str = ""
    reason_at: datetime | None = None
    unavailable: str = ""  # why its unallocated GPUs are not free
    partitions: tuple[str, ...] = ()
    cpus_total: int | None = None
    cpus_allocated: int | None = None
    mem_total_mib: int | None = None
    mem_allocated_mib: int | None = None
    gpus: tuple[GpuReport, ...] = ()
    scheduled: bool = True  # False: known only from its readings


class PartitionReport(Struct):
    name: str
    accepts_jobs: bool | None
    max_minutes: int | None


class ReservationReport(Struct):
    name: str
    starts_at: datetime
    ends_at: datetime | None
    nodes: list[str]
    maintenance: bool


class Report(Struct, kw_only=True):
    """The result of one poll. On its own: a feed that only refreshes the adapter's facts."""

    notices: list[str] = []
    more: bool = False  # poll again at once


class Listing(Report, kw_only=True):
    unreadable: set[str] = set()  # ids of records that were skipped: still there, so not to be ended
    complete: bool = True


class JobListing(Listing, kw_only=True):
    jobs: list[JobReport]
    unreached: set[str] = set()  # nodes that could not be asked: their jobs are not to be ended


class JobHistory(Report, kw_only=True):
    jobs: list[JobReport]  # ended attempts


class NodeListing(Listing, kw_only=True):
    nodes: list[NodeReport]
    partitions: list[PartitionReport] = []
    reservations: list[ReservationReport] = []
