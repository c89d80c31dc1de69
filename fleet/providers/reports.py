"""What adapters return. `None` always means that the provider did not say."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from functools import lru_cache
from itertools import count
from typing import Any, Literal

from msgspec import Struct

# The range of each kind of reading.
BELIEVABLE = {
    "util_pct": (0, 100),
    "cpu_pct": (0, 100),
    "mem_mib": (0, 2**22),  # 4 TiB on one card
    "temp_c": (1, 150),  # a failed sensor says 0
    "power_w": (0.001, 5_000),  # so does one that the card lacks
    "count": (0, 0x7FFFFFEF),  # DCGM's markers for "no value" start just above
}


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
    """An attempt's hold on one GPU (`index` set), or on a node where the slots are not known."""

    node: str
    gpus: int | None = None
    index: int | None = None
    model: str = ""
    cards: float | None = None  # all of it in whole cards, for a share that the model's name does not give


class Stint(Struct, frozen=True):
    """A holding that the provider itself dates, such as one pod's."""

    start: datetime
    end: datetime | None  # None while it lasts
    holding: Holding


class Stage(StrEnum):
    """How far a start has come."""

    REQUESTED = "requested"
    WAITING = "waiting"  # for a GPU or a node
    ASSIGNED = "assigned"  # to a node
    PULLING = "pulling"
    STARTING = "starting"
    READY = "ready"
    FAILED = "failed"


class Event(Struct, frozen=True):
    """One of the provider's own messages about a job."""

    message: str
    at: datetime | None = None
    stage: Stage | None = None  # where it marks a step of the start
    warning: bool = False


class Panel(Struct, frozen=True):
    """A small table of facts that only one platform has. A cell that is an http(s) address becomes a link."""

    title: str
    columns: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]


class TrainingPoint(Struct, kw_only=True, frozen=True):
    """A figure that was not logged is None. One that was logged as NaN is NaN."""

    step: int
    total_steps: int | None = None
    epoch: float | None = None
    loss: float | None = None
    eval_loss: float | None = None
    learning_rate: float | None = None
    accuracy: float | None = None
    reward: float | None = None
    grad_norm: float | None = None
    elapsed_seconds: float | None = None
    remaining_seconds: float | None = None


class WaitCause(StrEnum):
    """What the provider says keeps a job from starting."""

    HELD = "held"
    DEPENDENCY = "dependency"
    BEGIN_TIME = "begin_time"
    ARRAY_LIMIT = "array_limit"  # its array runs as many tasks at once as it may
    QUOTA = "quota"
    RESERVATION = "reservation"  # the one that it asks for
    NODES = "nodes"  # those that it needs are down, drained or reserved
    PRIORITY = "priority"
    RESOURCES = "resources"
    REQUEST = "request"  # it asks for what is not allowed or not there
    OTHER = "other"  # the reason says what, as with a licence
    UNKNOWN = "unknown"  # the scheduler has not looked at it, or does not say


class Dependency(Struct, frozen=True, omit_defaults=True, gc=False):
    """Another job that one waits for."""

    label: str  # as people write its id. An array's id stands for all its tasks
    until: Literal["starts", "ends", "succeeds", "fails"] = "ends"
    failed: bool = False  # it can no longer be met


class Waiting(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What a queued job asks for, and what holds it. Stored as JSON, so new fields need defaults."""

    cause: WaitCause = WaitCause.UNKNOWN
    never: bool = False  # it cannot start unless it, or the cluster's rules, are changed
    held_by: Literal["", "owner", "operator"] = ""  # whose hold it is; a provider's own counts as an operator's
    priority: float | None = None  # the highest goes first
    dependencies: tuple[Dependency, ...] = ()  # those that are not met yet
    any_dependency: bool = False  # one of them is enough
    not_before: datetime | None = None
    end_by: datetime | None = None  # the scheduler drops it once its shortest run can no longer end by then
    reservation: str = ""  # the one that it asks for
    min_nodes: int | None = None
    max_nodes: int | None = None
    gpus_per_node: int | None = None
    node_coming: bool = False  # an autoscaler is adding one for it, which may be unlike any that is listed
    in_parts: bool = False  # it starts as soon as one part, of `gpus_per_node`, has room
    min_minutes: int | None = None  # the scheduler may cut its time limit to this, to start it sooner
    cpus: int | None = None  # in all
    mem_mib: int | None = None  # in all
    whole_nodes: bool = False
    required_nodes: tuple[str, ...] = ()
    excluded_nodes: tuple[str, ...] = ()
    constrained: bool = False  # it also asks for something that is not stated here, such as features or a licence


class EndCause(StrEnum):
    """What the provider itself says ended a job."""

    TIME_LIMIT = "time_limit"
    OUT_OF_MEMORY = "out_of_memory"  # of the host
    PREEMPTED = "preempted"
    NODE_FAILURE = "node_failure"
    DISK = "disk"  # it used more local storage than it may, or than its node had
    IMAGE = "image"  # it could not be pulled
    OUTPUT = "output"  # its input and output could not be set up, so it never ran


class Ending(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What the provider knows of a failure. Stored as JSON, so new fields need defaults."""

    cause: EndCause | None = None
    signal: int | None = None  # that killed it
    node: str = ""  # the one that it blames
    mem_mib: int | None = None  # the host memory that the job could use on each node


class IndexRun(Struct, frozen=True, array_like=True, gc=False):
    """The latest run of one index of an indexed job."""

    index: int
    state: JobState
    node: str = ""
    started_at: datetime | None = None
    ended_at: datetime | None = None
    exit_code: int | None = None
    cause: EndCause | None = None


class Indexed(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The tasks of a job that runs each index from 0 up. Stored as JSON, so new fields need defaults."""

    count: int
    succeeded: str = ""  # as in `1,3-5`
    failed: str = ""  # those that will not be tried again while the job lasts
    skipped: str = ""  # those that an earlier job did, which are no tasks of this one
    runs: tuple[IndexRun, ...] = ()  # those that the provider still shows
    needs_all: bool = True  # the job succeeds only if every index does
    final: bool = False  # it was read after the job had ended


class JobReport(Struct, kw_only=True):
    """A job as of one of its attempts."""

    native_id: str
    label: str = ""  # the id as people write it, where that differs
    attempt: str = ""  # changes whenever an action would hit something other than what was shown
    group: str = ""  # the native id of its array. Its label is then `GROUP_7`, or `GROUP_[8-20]` for waiting tasks
    kind: JobKind = JobKind.BATCH
    name: str = ""
    owner: str = ""
    project: str = ""
    partition: str = ""
    qos: str = ""
    state: JobState
    native_state: str = ""
    reason: str = ""
    native_reason: str = ""
    gpus: int | None = None  # for one task
    cards: float | None = None  # as a holding's, where the holdings do not count its GPUs
    gpu_model: str = ""
    tasks: int | None = 1
    indexed: Indexed | None = None  # None keeps what is known
    holdings: tuple[Holding, ...] = ()
    submitted_at: datetime | None = None  # of this attempt
    blocked: bool = False  # it is held, or waits for another job or a set time; if it has ended, it never got further
    eligible_at: datetime | None = None  # since when only the queue has kept it from starting
    started_at: datetime | None = None
    ended_at: datetime | None = None
    end_is_guessed: bool = False  # `ended_at` is only the latest that it can have been
    unbroken: bool = False  # it has no `started_at`, but has not stopped since `submitted_at`
    changed_at: datetime | None = None  # when it was last suspended, resumed or resized
    suspended_seconds: int | None = None  # from `started_at` up to `changed_at`, or up to its end
    stints: tuple[Stint, ...] | None = None  # if given, only these count for the time that no poll saw
    accounted: bool = False  # the provider's own record that it held just this from `started_at` to `ended_at`
    goes_on: bool = False  # a history record of part of a run, which continued at another size
    deadline: datetime | None = None
    estimated_start: datetime | None = None
    time_limit: int | None = None  # minutes
    exit_code: int | None = None
    ending: Ending | None = None  # if it failed
    restarts: int | None = None
    progress: float | None = None  # 0 to 100, and only ever the provider's own figure
    events: tuple[Event, ...] | None = None  # all of this attempt's, oldest first; None keeps these and `progress`
    training: tuple[TrainingPoint, ...] = ()
    url: str = ""  # where to open it
    ready_at: datetime | None = None  # when its start was over; if not given, when we saw that
    last_activity: datetime | None = None
    cost: float | None = None  # of this attempt so far
    currency: str = ""
    parent: str = ""  # the native id of the job that keeps it running, which itself holds no GPU
    waiting: Waiting | None = None  # while it is queued
    waits_on: str = ""  # the key of the quota that holds it back
    aliases: tuple[str, ...] = ()  # what others call it, as in namespace/pod; a process has those of what it runs in
    runs_as: tuple[str, ...] = ()  # ids or aliases of another provider's job that is this same workload
    panels: tuple[Panel, ...] = ()
    listed: bool = True  # False for a record that only the provider's history still has
    details: dict[str, str] = {}  # shown as they are
    ref: dict[str, Any] = {}  # the adapter's own data, handed back with each call about the job

    @property
    def vouched(self) -> bool:
        """Whether it shows that the run has not stopped since the last poll, however long ago that was."""
        return self.started_at is not None or self.unbroken

    @property
    def nodes(self) -> list[str]:
        return list({holding.node: None for holding in self.holdings})


class GpuReport(Struct, frozen=True):
    index: int
    model: str
    state: GpuState


class RestrictedSlots(Struct, frozen=True):
    """Slots that are unavailable, except to a person who meets every condition given."""

    indices: tuple[int, ...]
    reservation: str = ""  # it admits them
    owner: str = ""  # this is their user name
    for_occupants: bool = False  # they have a job on the node


class NodeReport(Struct, kw_only=True):
    name: str
    state: NodeState
    native_state: str = ""
    reason: str = ""
    reason_by: str = ""
    reason_at: datetime | None = None
    unavailable: str = ""  # why its unallocated GPUs are not free
    partitions: tuple[str, ...] = ()
    rack: str = ""  # only where the provider says so, never from the node's name
    cpus_total: int | None = None
    cpus_allocated: int | None = None
    mem_total_mib: int | None = None
    mem_allocated_mib: int | None = None
    gpus: tuple[GpuReport, ...] = ()
    kept: tuple[RestrictedSlots, ...] = ()
    switched_off: bool = False  # on purpose, or booting: its exporters are not expected to answer
    planned: bool = False  # it is drained for a reboot or a power-down that was asked for, which is no outage
    gpus_counted: bool = True  # False: it may have GPUs beyond `gpus`, so its totals are not known
    scheduled: bool = True  # False: known only from its readings
    indexed: bool = True  # False: the provider counts its GPUs, and does not say which of them are taken
    details: dict[str, str] = {}  # shown as they are
    ref: dict[str, Any] = {}  # the adapter's own data


class PartitionReport(Struct):
    name: str
    accepts_jobs: bool | None
    max_minutes: int | None


# By the day on which an occurrence ends, from Monday: the days until the next.
_DAYS_TO_NEXT = {
    "daily": [1] * 7,
    "weekly": [7] * 7,
    "weekday": [1, 1, 1, 1, 3, 2, 1],
    "weekend": [5, 4, 3, 2, 1, 1, 6],
}


class ReservationReport(Struct):
    name: str
    starts_at: datetime
    ends_at: datetime | None
    nodes: list[str]
    maintenance: bool
    # Who may use it. A name that follows a minus sign is shut out.
    users: list[str] = []
    accounts: list[str] = []
    groups: list[str] = []
    whole_nodes: bool = True  # False: it holds only `cores` and `gpus`, and others may have the rest
    cores: dict[str, int] = {}  # by node, where the provider says
    gpus: dict[str, int] = {}  # by model, on all its nodes together; "" is any model
    floating: bool = False  # its start stays the same time ahead, so it never begins
    repeats: str = ""  # hourly, daily, weekday, weekend or weekly
    flexible: bool = False  # its jobs may run on past its end
    overlaps: bool = False  # its jobs may use the nodes of other reservations, except those for maintenance
    magnetic: bool = False  # it also takes jobs that do not ask for it

    def occurrences(self, after: datetime) -> Iterator[tuple[datetime, datetime | None]]:
        """The starts and ends of those that are not over by then. One that repeats has no last.

        A scheduler lists only the next, and repeats it by its own clock, which is taken to be in our time zone.
        """
        if self.ends_at is None or self.ends_at > after:
            yield self.starts_at, self.ends_at
        if self.ends_at and self.repeats == "hourly":
            hour = timedelta(hours=1)
            for passed in count(max(1, (after - self.ends_at) // hour + 1)):
                yield self.starts_at + passed * hour, self.ends_at + passed * hour
        if self.ends_at and self.repeats in _DAYS_TO_NEXT:
            start, end = (at.astimezone().replace(tzinfo=None) for at in (self.starts_at, self.ends_at))
            while True:
                step = timedelta(days=_DAYS_TO_NEXT[self.repeats][end.weekday()])
                start, end = start + step, end + step
                if end.astimezone(UTC) > after:
                    yield start.astimezone(UTC), end.astimezone(UTC)

    def admits(self, user: str, accounts: Sequence[str]) -> bool | None:
        """Whether it takes this user's jobs. `accounts` is their account, then those above it. None: not known."""
        if self.floating or f"-{user}" in self.users or any(f"-{name}" in self.accounts for name in accounts):
            return False
        named_users, named_accounts = (
            {name for name in names if not name.startswith("-")} for names in (self.users, self.accounts)
        )
        if named_users and user not in named_users:
            return False
        # An account includes its sub-accounts, unless the reservation also names people.
        reach = accounts[:1] if named_users or self.groups else accounts
        if named_accounts and named_accounts.isdisjoint(reach):
            return False
        return True if (self.users or self.accounts) and not self.groups else None


class Report(Struct, kw_only=True):
    """The result of one poll. On its own: a feed that only refreshes the adapter's facts."""

    notices: list[str] = []
    more: bool = False  # poll again at once


class Listing(Report, kw_only=True):
    unreadable: set[str] = set()  # ids of records that were skipped: still there, so not to be ended
    complete: bool = True


class JobListing(Listing, kw_only=True):
    jobs: list[JobReport]
    unchanged: set[str] = set()  # ids of listed jobs that a `ChangeDetector` left out of `jobs`
    unreached: set[str] = set()  # nodes that could not be asked: their jobs are not to be ended
    kinds: tuple[JobKind, ...] = tuple(JobKind)  # those that it lists, where other feeds list the rest
    # Ids of waiting jobs, the first in line first. It replaces `Waiting.priority` where priorities keep moving.
    order: list[str] | None = None


class JobUpdates(Report, kw_only=True):
    """Updates of some jobs. It says nothing about the others."""

    jobs: list[JobReport]


class Priorities(Report, kw_only=True):
    """What the priorities of all waiting jobs are made of."""

    # By native id, the points of each of: age, fair_share, size, partition, qos, association, resources, site, nice.
    parts: dict[str, dict[str, float]]
    weights: dict[str, float] = {}  # the most points that each can give


class JobHistory(Report, kw_only=True):
    jobs: list[JobReport]  # ended attempts


class NodeListing(Listing, kw_only=True):
    """All the nodes of one feed. The nodes of the provider's other feeds are not affected."""

    nodes: list[NodeReport]
    partitions: list[PartitionReport] = []
    reservations: list[ReservationReport] = []


class QuotaReport(Struct, kw_only=True):
    """One limit. Unlimited sets `unlimited`, zero is a `limit` of 0, and unknown is neither."""

    key: str  # unique within the provider
    subject: str  # whose it is
    scope: str  # what the subject is: account, user, namespace, project, ...
    title: str  # what is limited, as in "GPUs at once"
    unit: str = ""  # the provider's own, in the plural; empty where it is not published
    limit: float | None = None
    unlimited: bool = False
    used: float | None = None
    reserved: float | None = None
    remaining: float | None = None  # where the provider gives only a balance
    accumulates: bool = False  # use adds up over time, so it can run out
    falls: bool = False  # use also goes down, by amounts or at times that are not known, so there is no forecast
    window: str = ""  # as in "each month"
    resets_at: datetime | None = None
    fair_share: float | None = None  # 0 to 1
    members: tuple[str, ...] = ()  # the user names that it applies to, where known
    project: str = ""  # otherwise, it applies to those with jobs in this project
    details: dict[str, str] = {}
    ref: dict[str, Any] = {}


class QuotaListing(Listing, kw_only=True):
    """All the quotas of one feed. The quotas of the provider's other feeds are not affected."""

    quotas: list[QuotaReport]


class Share(Struct, kw_only=True, omit_defaults=True):
    """Where a project, or one member in it, stands in the scheduler's fair-share."""

    user: str = ""  # empty for the project itself
    shares: int | None = None  # as its admin set them
    due: float | None = None  # the part of the whole cluster that those give it, from 0 to 1
    used: float | None = None  # its part of the cluster's recent use, from 0 to 1
    factor: float | None = None  # from 0 to 1, where higher starts sooner


class ProjectReport(Struct, kw_only=True):
    name: str  # as in `JobReport.project`
    kind: str  # the provider's word: account, namespace, group, workspace, ...
    description: str = ""
    parent: str = ""
    members: tuple[str, ...] = ()  # names as in `JobReport.owner`
    coordinators: tuple[str, ...] = ()  # those whom the provider lets act on its jobs, and on the jobs below it
    shares: tuple[Share, ...] = ()


class ProjectListing(Listing, kw_only=True):
    """All the provider's projects."""

    projects: list[ProjectReport]


@dataclass(frozen=True)
class Finding:
    """One line of the answer to Test connection."""

    level: Literal["ok", "warning", "error"]
    text: str


class Incident(Struct, frozen=True):
    """An open incident that the platform itself announces."""

    title: str
    message: str = ""
    critical: bool = False
    started_at: datetime | None = None


class LogTail(Struct, kw_only=True):
    text: str
    cut: bool = False  # earlier output was left out
    part: str = ""  # which of `parts` this is
    parts: tuple[str, ...] = ()  # where the job has several logs, such as one for each pod


# Readings. Here `None` also stands for a value that is not believable, and is never a zero.


class MigSlice(Struct, kw_only=True, gc=False):
    id: int
    profile: str | None = None
    util_pct: float | None = None
    mem_used_mib: float | None = None
    mem_total_mib: float | None = None
    workloads: tuple[str, ...] = ()


class GpuReading(Struct, kw_only=True, gc=False):
    """One physical card."""

    index: int | None = None
    uuid: str | None = None
    model: str | None = None
    util_pct: float | None = None
    mem_used_mib: float | None = None
    mem_total_mib: float | None = None
    temp_c: float | None = None
    power_w: float | None = None
    mig: tuple[MigSlice, ...] = ()
    workloads: tuple[str, ...] = ()  # by the exporter's labels, its slices' too: a job id, or namespace/pod
    in_use: bool | None = None  # whether a process computes on it, where the source lists processes

    throttle: int | None = None  # NVML's clock event reasons, as bits
    xid: int | None = None  # the code of the last error, which stays after recovery; 0 for none
    xid_counts: dict[int, int] | None = None  # by code, within the exporter's own window
    ecc_corrected: int | None = None  # volatile
    ecc_uncorrected: int | None = None  # volatile
    remapped_rows: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    retired_pages: int | None = None
    retirement_pending: bool | None = None


class HostReading(Struct, kw_only=True, gc=False):
    cpu_count: int | None = None
    cpu_pct: float | None = None  # where the source works it out; otherwise from two readings of the counter
    cpu_idle_seconds: float | None = None  # since boot, summed over all CPUs
    load1: float | None = None
    mem_total_mib: float | None = None
    mem_available_mib: float | None = None
    disk_mount: str | None = None  # the fullest real file system
    disk_total_mib: float | None = None
    disk_available_mib: float | None = None
    gpus_util_pct: float | None = None  # over all its GPUs, from a source that does not read them one by one
    gpus_mem_pct: float | None = None


class NodeReading(Struct, kw_only=True, gc=False):
    """What one target reports of one node. A node may get one reading for its GPUs and another for its host."""

    node: str  # with no port
    source: str  # the target, as a failure of it would name it
    at: datetime  # when it was measured
    gpus: tuple[GpuReading, ...] | None = None  # None: this target is not about GPUs
    host: HostReading | None = None


class TargetFailure(Struct):
    source: str
    message: str


class Metrics(Report, kw_only=True):
    """The present readings of every target that answered. An adapter raises instead if none did."""

    readings: list[NodeReading]
    failures: list[TargetFailure] = []
    own_nodes: bool = True  # False where another feed of the provider lists its nodes


class JobReading(Struct, kw_only=True, gc=False):
    native_id: str
    at: datetime
    gpus: tuple[GpuReading, ...] = ()
    host: HostReading | None = None  # the job's own share: `cpu_pct` and memory


class JobMetrics(Report, kw_only=True):
    """From a platform that measures jobs and hides their machines. Readings may repeat those of earlier polls."""

    readings: list[JobReading]


class MetricsHistory(Report, kw_only=True):
    """Past readings, of which only use, memory, temperature, power and the host's figures are kept."""

    readings: list[NodeReading]


def believable(kind: str, value: float | None) -> float | None:
    """None for NaN, a "no value" marker or an impossible reading."""
    low, high = BELIEVABLE[kind]
    return value if value is not None and low <= value <= high else None


@lru_cache(maxsize=2**14)
def host_name(name: str) -> str:
    """A node's name without case or port."""
    host = name.strip().lower()
    if host.startswith("[") or host.count(":") > 1:
        return host.partition("]")[0].removeprefix("[")
    return host.partition(":")[0].removesuffix(".")


@lru_cache(maxsize=2**14)
def machine_name(name: str) -> str:
    """A node's name without case, port or domain. Several machines can have the same."""
    host = host_name(name)
    return host if ":" in host or re.fullmatch(r"[0-9.]+", host) else host.partition(".")[0]


def same_host(one: str, other: str) -> bool:
    """Whether two host names are equal, or one is the other with more of its domain."""
    return f"{one}.".startswith(f"{other}.") or other.startswith(f"{one}.")
