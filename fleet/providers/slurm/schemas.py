"""The fields that we read from Slurm's JSON, in every shape from API v0.0.37 to v0.0.45, and its GRES strings.

Fields that are not declared, job environments and command lines among them, are never even decoded.
"""

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

USES_PARENT = 2**31 - 1  # Slurm's marker for FairShare=parent
NO_VALUE = 0xFFFFFFFE  # Slurm's marker for "not set"; one more means "unlimited"

MAX_GPUS_PER_NODE = 1024
MAX_GPUS_PER_JOB = 1_000_000

_GRES_ENTRY = re.compile(r"(?:[^,(]|\([^)]*\))+")
_GRES_NOTE = re.compile(r"\(([^)]*)\)")
_GRES_COUNT = re.compile(r"([0-9]{1,18})([KMGT]?)")
_INDEX_SPAN = re.compile(r"([0-9]{1,6})(?:-([0-9]{1,6}))?")

# Slurm's names for the limits on GPUs at once, on GPU time, and on the GPU time that running jobs have booked.
AT_ONCE, MINUTES, BOOKED = "GrpTRES", "GrpTRESMins", "GrpTRESRunMins"
_NOT_SET = 2**63  # and above: Slurm's markers in a 64-bit count


class Schema(Struct, gc=False):
    pass


class Boxed(Schema):
    """How the newer API versions wrap a number."""

    set: bool = False
    infinite: bool = False
    number: int | float | None = None


Number = int | float | Boxed | None
Words = str | list[str] | None
Text = str | None


def number(value: Number) -> int | None:
    if isinstance(value, Boxed):
        value = value.number if value.set and not value.infinite else None
    return int(value) if value is not None and 0 <= value < NO_VALUE else None


def count(value: Number) -> int | None:
    """A number that also fits a 32-bit column."""
    plain = number(value)
    return plain if plain is not None and plain < 2**31 else None


def epoch_time(value: Number) -> datetime | None:
    epoch = number(value)
    return datetime.fromtimestamp(epoch, UTC) if epoch else None


def words(value: Words) -> list[str]:
    items = value.replace("+", ",").split(",") if isinstance(value, str) else value or []
    return [item.upper() for item in items if item]


class Signal(Schema):
    id: Number = None
    signal_id: Number = None


class Exit(Boxed):
    status: Words = None
    return_code: Number = None
    signal: Signal | None = None


class Job(Schema):
    job_id: int
    job_state: str | list[str]
    name: Text = None
    user_name: Text = None
    user_id: Number = None
    account: Text = None
    partition: Text = None
    qos: Text = None
    resv_name: Text = None
    state_reason: Text = None
    state_description: Text = None
    dependency: Text = None
    nodes: Text = None
    node_count: Number = None
    tasks: Number = None
    cpus: Number = None
    sockets_per_node: Number = None
    gres_detail: list[str] | None = None
    tres_alloc_str: Text = None
    tres_req_str: Text = None
    tres_per_job: Text = None
    tres_per_node: Text = None
    tres_per_task: Text = None
    tres_per_socket: Text = None
    submit_time: Number = None
    eligible_time: Number = None  # 0 while it is held or depends on a job, and ahead while it waits for a set time
    start_time: Number = None
    end_time: Number = None
    time_limit: Number = None
    time_minimum: Number = None
    deadline: Number = None
    exit_code: int | Exit | None = None
    restart_cnt: Number = None
    array_job_id: Number = None
    array_task_id: Number = None
    array_task_string: Text = None
    array_max_tasks: Number = None  # that may run at once; 0 for any number
    het_job_id: Number = None
    het_job_offset: Number = None
    suspend_time: Number = None  # when it was last suspended or resumed
    pre_sus_time: Number = None  # seconds run in all, up to `suspend_time`
    resize_time: Number = None
    batch_flag: bool | None = None
    requeue: bool | None = None
    cluster: Text = None
    batch_host: Text = None
    failed_node: Text = None
    current_working_directory: Text = None
    standard_output: Text = None
    standard_error: Text = None
    stdout_expanded: Text = None
    stderr_expanded: Text = None
    # These matter only while it waits.
    priority: Number = None  # 0 while it is held
    max_nodes: Number = None
    cpus_per_tres: Text = None
    memory_per_tres: Text = None
    shared: Words | int = None  # "none" for --exclusive. Slurm 26.05 leaves it empty
    required_nodes: Text = None
    excluded_nodes: Text = None
    features: Words = None
    licenses: Text = None
    burst_buffer: Text = None
    contiguous: bool | None = None
    required_switches: Number = None
    minimum_tmp_disk_per_node: Number = None

    @property
    def has_cut_tasks(self) -> bool:
        return "..." in (self.array_task_string or "")


class Claim(Struct, frozen=True, gc=False):
    """All that quotas need to know of a job. It is the same for many, so they are only counted."""

    job_state: str
    state_reason: Text
    user_name: Text
    account: Text
    partition: Text
    qos: Text
    cluster: Text
    tres_alloc_str: Text
    tres_req_str: Text
    time_limit: int | None
    node_count: int | None
    holds_gpus: bool

    @classmethod
    def of(cls, job: Job) -> "Claim":
        return cls(
            job.job_state if isinstance(job.job_state, str) else ",".join(job.job_state),
            *(job.state_reason, job.user_name, job.account, job.partition, job.qos, job.cluster),
            *(job.tres_alloc_str, job.tres_req_str, number(job.time_limit), number(job.node_count)),
            any(entry.amount for detail in job.gres_detail or () for entry in gpu_entries(detail)),
        )


class Core(Schema):
    status: Words = None


class Socket(Schema):
    cores: list[Core] | None = None


class HeldNode(Schema):
    name: str
    sockets: list[Socket] | None = None


class HeldNodes(Schema):
    allocation: list[HeldNode] | None = None


class Resources(Schema):
    nodes: str | HeldNodes | None = None  # only their names before v0.0.41


class JobResources(Schema):
    """Kept apart from `Job`, since it lists every core of the job's nodes and no poll needs it."""

    job_id: int
    job_resources: Resources | None = None


class Tres(Schema):
    type: Text = None
    name: Text = None
    count: Number = None


class TresLists(Schema):
    allocated: list[Tres] | None = None
    requested: list[Tres] | None = None


class PastState(Schema):
    current: str | list[str]


class PastTimes(Schema):
    submission: Number = None
    eligible: Number = None
    start: Number = None
    end: Number = None
    elapsed: Number = None
    suspended: Number = None
    limit: Number = None


class PastArray(Schema):
    job_id: Number = None
    task_id: Number = None
    task: Text = None


class PastHet(Schema):
    job_id: Number = None
    job_offset: Number = None


class PastJob(Schema):
    job_id: int
    state: PastState
    time: PastTimes
    name: Text = None
    user: Text = None
    account: Text = None
    partition: Text = None
    qos: Text = None
    nodes: Text = None
    tres: TresLists = field(default_factory=TresLists)
    array: PastArray = field(default_factory=PastArray)
    het: PastHet = field(default_factory=PastHet)
    exit_code: int | Exit | None = None
    restart_cnt: Number = None
    failed_node: Text = None
    kill_request_user: Text = None
    working_directory: Text = None
    stdout_expanded: Text = None
    stderr_expanded: Text = None


class Node(Schema):
    name: str
    state: str | list[str]
    state_flags: Words = None
    reason: Text = None
    reason_set_by_user: Text = None
    reason_changed_at: Number = None
    partitions: list[str] | None = None
    features: Words = None
    topology: Text = None  # from Slurm 25.05, and only where the node's own line sets it
    gres: Text = None
    gres_used: Text = None
    cpus: Number = None
    effective_cpus: Number = None
    alloc_cpus: Number = None
    real_memory: Number = None
    specialized_memory: Number = None
    alloc_memory: Number = None
    threads: Number = None
    owner: Text = None
    mcs_label: Text = None
    port: Number = None
    boot_time: Number = None
    slurmd_start_time: Number = None


class PartitionStatus(Schema):
    state: Words = None


class PartitionSizes(Schema):
    time: Number = None
    nodes: Number = None


class Admitted(Schema):
    allowed: Text = None
    deny: Text = None


class PartitionQos(Admitted):
    assigned: Text = None


class Partition(Schema):
    name: str
    state: Words = None
    partition: PartitionStatus = field(default_factory=PartitionStatus)
    max_time_limit: Number = None
    maximums: PartitionSizes = field(default_factory=PartitionSizes)
    minimums: PartitionSizes = field(default_factory=PartitionSizes)
    qos: str | PartitionQos | None = None
    accounts: Admitted = field(default_factory=Admitted)
    groups: Admitted = field(default_factory=Admitted)
    flags: Words = None
    # The same, as the commands and the versions up to v0.0.38 give them.
    allowed_accounts: Text = None
    denied_accounts: Text = None
    allowed_groups: Text = None
    allowed_qos: Text = None
    denied_qos: Text = None
    maximum_nodes_per_job: Number = None
    minimum_nodes_per_job: Number = field(default=None, name="min nodes per job")

    @property
    def max_minutes(self) -> int | None:
        return count(self.maximums.time if self.max_time_limit is None else self.max_time_limit)

    @property
    def accepts_jobs(self) -> bool | None:
        state = words(self.state or self.partition.state)
        # A draining partition still starts queued jobs, but takes no new one.
        return state == ["UP"] if state else None

    @property
    def qos_name(self) -> str:
        return (self.qos.assigned if isinstance(self.qos, PartitionQos) else self.qos) or ""


class ReservedCores(Schema):
    node: str
    core: str  # as in 0-3,8


class Reservation(Schema):
    name: str
    start_time: Number = None
    end_time: Number = None
    node_list: Text = None
    flags: Words = None
    users: Text = None
    accounts: Text = None
    groups: Text = None
    tres: Text = None
    core_count: Number = None
    core_specializations: list[ReservedCores] | None = None
    core_spec_cnt: Number = None  # all that the oldest versions say of the above


def number_at(tree: Any, *path: str) -> float | None:
    """A number deep inside loosely read JSON."""
    for key in path:
        tree = tree.get(key) if isinstance(tree, dict) else None
    if isinstance(tree, dict):
        tree = tree.get("number") if tree.get("set") and not tree.get("infinite") else None
    return tree if isinstance(tree, int | float) else None


class Qos(Schema):
    name: str
    flags: Words = None
    limits: Any = None

    @property
    def max_minutes(self) -> int | None:
        return count(number_at(self.limits, "max", "wall_clock", "per", "job"))

    @property
    def group_minutes(self) -> int | None:
        return count(number_at(self.limits, "max", "wall_clock", "per", "qos"))


class AssociationDefaults(Schema):
    qos: str | int | None = None


class Association(Schema):
    account: str
    cluster: Text = None
    user: Text = None
    partition: Text = None
    parent_account: Text = None
    max: Any = None
    qos: list[str] | None = None
    default: AssociationDefaults = field(default_factory=AssociationDefaults)
    is_default: bool | int | None = None

    @property
    def max_minutes(self) -> int | None:
        return count(number_at(self.max, "jobs", "per", "wall_clock"))

    @property
    def group_minutes(self) -> int | None:
        return count(number_at(self.max, "per", "account", "wall_clock"))


class Amount(Schema):
    name: Text = None
    value: Any = None


class ShareTres(Schema):
    usage: list[Amount] | None = None
    run_seconds: list[Amount] | None = None


class Share(Schema):
    name: str
    parent: Text = None
    partition: Text = None
    type: Words = None
    shares: Number = None
    shares_normalized: Any = None
    usage_normalized: Any = None
    fairshare: Any = None
    tres: ShareTres = field(default_factory=ShareTres)

    @property
    def holder(self) -> "Holder":
        is_user = "USER" in words(self.type)
        return Holder(self.parent or "", self.name, self.partition or "") if is_user else Holder(self.name)


class Shares(Schema):
    shares: list[Share] | None = None


class Coordinator(Schema):
    name: str


class Account(Schema):
    name: str
    description: Text = None
    coordinators: list[Coordinator] | None = None

    @property
    def own_description(self) -> str:
        """Without one, Slurm repeats the name."""
        return "" if self.description == self.name else self.description or ""


class User(Schema):
    name: str
    administrator_level: Words = None
    coordinators: list[Any] | None = None  # the accounts that it coordinates

    @property
    def admin_level(self) -> str:
        return next(iter(words(self.administrator_level)), "NONE")


# GRES and TRES strings. Only the resource named exactly `gpu` is GPUs: shards, MPS and `gpumem` are not.


class Gres(NamedTuple):
    name: str
    model: str
    amount: int
    note: str  # the bracketed suffix: IDX:0-1, S:0 or 2/8,0/8

    def indices(self) -> list[int]:
        found: list[int] = []
        if self.note.startswith("IDX:"):
            for span in filter(None, map(_INDEX_SPAN.fullmatch, self.note[4:].split(","))):
                last = int(span[2] or span[1])
                if last >= MAX_GPUS_PER_NODE:
                    raise ValueError(f"GPU index {last} is impossible")
                found.extend(range(int(span[1]), last + 1))
        return found


class Gpus(NamedTuple):
    total: int
    model: str


@lru_cache(maxsize=4096)
def gres_entries(text: str | None) -> tuple[Gres, ...]:
    """Reads `gpu:a100:4(S:0-1)`, `gres:gpu:2`, `gres/gpu:a100=2` and a bare `gres/gpu` alike."""
    found = []
    for entry in _GRES_ENTRY.findall(text or ""):
        notes = _GRES_NOTE.findall(entry.replace("(null)", ""))
        bare = _GRES_NOTE.sub("", entry).strip().removeprefix("gres/").removeprefix("gres:")
        name, *rest = (part for part in re.split("[:=]", bare))
        amount = _GRES_COUNT.fullmatch(rest[-1]) if rest else None
        model = ":".join(part for part in (rest[:-1] if amount else rest) if part and part != "no_consume")
        size = int(amount[1]) * 1024 ** " KMGT".index(amount[2] or " ") if amount else 1
        found.append(Gres(name, model, size, notes[-1] if notes else ""))
    return tuple(found)


def gpu_entries(text: str | None) -> list[Gres]:
    return [resource for resource in gres_entries(text) if resource.name == "gpu"]


def sum_gpus(entries: Iterable[Gres], times: int = 1) -> Gpus:
    held = [entry for entry in entries if entry.amount]
    total = sum(entry.amount for entry in held) * times
    if total > MAX_GPUS_PER_JOB:
        raise ValueError(f"{total:,} GPUs is impossible")
    return Gpus(total, ", ".join(sorted({entry.model for entry in held if entry.model})))


def tres_total(entries: list[Gres]) -> Gpus:
    """In a TRES list the untyped entry, where there is one, already includes the typed ones."""
    untyped = sum_gpus(entry for entry in entries if not entry.model)
    typed = sum_gpus(entry for entry in entries if entry.model)
    return Gpus(max(untyped.total, typed.total), typed.model)


# The limits that Slurm can set on GPUs.


class Measure(NamedTuple):
    """A kind of limit, with its name in each of Slurm's sources."""

    name: str  # Slurm's own, which is also sacctmgr's column
    title: str  # {} takes the GPU's type
    unit: str
    per: Literal["", "user", "account", "job", "node"]  # empty: all the holder's jobs together
    in_association: str  # the path in slurmrestd's record
    in_qos: str
    reason: str  # that of a job which waits on it, after "Assoc" or "QOS"


MEASURES = (
    Measure(AT_ONCE, "{}GPUs at once", "GPUs", "", "total", "total", "GrpGRES"),
    Measure(MINUTES, "{}GPU time", "GPU-minutes", "", "group.minutes", "minutes.total", "GrpGRESMinutes"),
    Measure(
        BOOKED,
        "{}GPU time booked by running jobs",
        "GPU-minutes",
        "",
        "group.active",
        "minutes.per.qos",
        "GrpGRESRunMinutes",
    ),
    Measure("MaxTRESPU", "{}GPUs at once", "GPUs", "user", "", "per.user", "MaxGRESPerUser"),
    Measure("MaxTRESPA", "{}GPUs at once", "GPUs", "account", "", "per.account", "MaxGRESPerAccount"),
    Measure("MaxTRES", "{}GPUs for one job", "GPUs", "job", "per.job", "per.job", "MaxGRESPerJob"),
    Measure("MaxTRESPerNode", "{}GPUs on one node", "GPUs", "node", "per.node", "per.node", "MaxGRESPerNode"),
    Measure(
        "MaxTRESMins",
        "{}GPU time for one job",
        "GPU-minutes",
        "job",
        "minutes.per.job",
        "minutes.per.job",
        "MaxGRESMinutesPerJob",
    ),
)
OF_ASSOCIATIONS = tuple(measure for measure in MEASURES if measure.in_association)


class Holder(NamedTuple):
    """An association (no `qos`), a QOS, or one user's or account's part of a QOS."""

    account: str = ""
    user: str = ""
    partition: str = ""
    qos: str = ""


def gpu_limits(maximums: Any, path: str) -> dict[str, int] | None:
    """By GPU type, with "" for all types together. None where this API version leaves the limit out."""
    for key in ("tres", *path.split(".")):
        maximums = maximums.get(key) if isinstance(maximums, dict) else None
    if not isinstance(maximums, list):
        return None
    limits = {}
    for tres in maximums:
        if isinstance(tres, dict) and tres.get("type") == "gres":
            (name, _, model), amount = str(tres.get("name")).partition(":"), tres.get("count")
            if name == "gpu" and isinstance(amount, int) and 0 <= amount < _NOT_SET:
                limits[model] = amount
    return limits


def tres_limits_as_json(paths: list[str], texts: list[str]) -> dict[str, Any]:
    """sacctmgr's TRES strings in the shape that slurmrestd gives them."""
    tree: dict[str, Any] = {}
    for path, text in zip(paths, texts, strict=True):
        *steps, last = path.split(".")
        branch = tree
        for step in steps:
            branch = branch.setdefault(step, {})
        branch[last] = [
            {"type": "gres", "name": f"gpu:{entry.model}", "count": entry.amount} for entry in gpu_entries(text)
        ]
    return {"tres": tree}
