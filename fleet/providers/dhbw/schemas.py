"""The fields that are read of the platform's replies. Any list or map can be null."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Raw, Struct, field

Name = Annotated[str, Meta(min_length=1, max_length=255)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
Amount = Annotated[float, Meta(ge=0, le=1e12)]
Size = Annotated[float, Meta(ge=0, le=1e6)]
GpuCount = Annotated[float, Meta(ge=0, le=1024)]


class Page(Struct):
    items: list[Raw] | None
    total: int


class Problem(Struct):
    code: str = ""


class Me(Struct):
    """Its fields are not part of the published contract, so none is required."""

    email: Annotated[str, Meta(max_length=255)] = ""
    role: str = ""

    @property
    def is_admin(self) -> bool:
        return self.role == "admin"


class Server(Struct):
    name: Annotated[str, Meta(max_length=255)]
    ready: bool
    pending: str | None = None
    url: str = ""
    project: str = ""
    profile: str = ""
    image: str = ""
    started: datetime | None = None
    last_activity: datetime | None = None

    @property
    def id(self) -> str:
        """The default server has no name, and is written this way in paths."""
        return self.name or "-"


class Step(Struct):
    message: str = ""
    progress: float | None = None


class Progress(Struct):
    starting: bool
    ready: bool
    failed: bool
    message: str = ""
    events: list[Step] | None = None


class OfferedClass(Struct):
    id: Name
    name: str = ""
    available: bool = True
    hardware: str = ""


class OfferedProject(Struct):
    slug: Name
    name: str = ""
    profiles: list[str] | None = None
    gpu_classes: list[OfferedClass] | None = None


class Profile(Struct):
    slug: Name
    name: str = ""
    gpu: bool = False


class StartOptions(Struct):
    projects: list[OfferedProject] | None
    profiles: list[Profile] | None


class Job(Struct):
    id: Name
    state: str
    person: str
    project: str
    name: str = ""
    gpu_class: str = ""
    gpus: Annotated[int, Meta(ge=0, le=1024)] | None = None
    max_hours: Size | None = None
    guaranteed: bool | None = None
    image: str = ""
    notebook: str = ""
    working_dir: str = ""
    llm_project: str = ""
    exit_code: Annotated[int, Meta(ge=-(2**31), lt=2**31)] | None = None
    reason: str = ""
    submitted: datetime | None = None
    admitted: datetime | None = None  # the first time; an eviction does not clear it
    started: datetime | None = None
    ended: datetime | None = None
    evictions: Annotated[int, Meta(ge=0, le=10**6)] = 0
    gpu_hours: Size | None = None
    position: Count | None = None
    result: str = ""


class JobWithCommand(Job):
    """Read only for a rerun, and never stored: people put keys into commands."""

    command: str = ""


class Log(Struct):
    log: str


class Assignment(Struct, omit_defaults=True):
    pool: Name
    tier: str
    available_until: datetime | None = None
    gap_model: str = ""
    weight: Count = 0  # sent only where the platform reported one; that Put back restores it is not verified


class Node(Struct):
    name: Name
    ready: bool
    gpus: GpuCount
    product: str = ""
    arch: str = ""
    memory_gb: Size = 0
    cpu: Size = 0
    memory_gi: Size = 0
    suggested_tier: str = ""
    gpu_class: str = field(default="", name="class")
    assignment: Assignment | None = None


class Pool(Struct):
    id: Name
    name: str = ""
    lend: bool | None = None


class Tier(Struct):
    id: Name


class GpuClass(Struct):
    id: Name
    name: str = ""
    nodes: Count | None = None
    gpus: Size | None = None
    hardware: str = ""


class Fleet(Struct):
    nodes: list[Raw] | None
    pools: list[Pool] | None = None
    tiers: list[Tier] | None = None
    classes: list[GpuClass] | None = None


class Machine(Struct):
    serial: Annotated[str, Meta(min_length=1, max_length=100)]
    blocked: bool
    name: str = ""
    hardware: str = ""
    ram_gb: Size = 0
    location: str = ""
    busy: bool = False
    enabled: bool = True
    last_seen: datetime | None = None
    state: str = ""


class Machines(Struct):
    """The reply also holds the enrolment token, which must never be declared here."""

    peers: list[Raw] | None


class Limits(Struct):
    servers_per_person: Amount | None = None
    cpu_per_person: Amount | None = None
    ram_gb_per_person: Amount | None = None
    gpus_per_person: Amount | None = None
    jobs_per_person: Amount | None = None
    job_max_hours: Amount | None = None


class Budget(Struct):
    unit: str
    window: str
    amount: Amount
    gpu_class: str = ""
    per_person: bool = False
    used: Amount | None = None
    reserved: Amount | None = None
    exhausted: bool = False


class Project(Struct):
    slug: Name
    name: str = ""
    role: str = ""
    ends_at: datetime | None = None
    gpus_by_class: dict[str, Amount] | None = None
    limits: Limits | None = None
    budget_status: list[Budget] | None = None


class Hour(Struct):
    gpu_class: str
    capacity: Amount
    workspace_hours: Amount
    inference_hours: Amount
    wait_hours: Amount
    max_waiting: Amount


class Share(Struct):
    gpu_hours: Amount
    project: str = ""


class GpuHours(Struct):
    people: list[Share] | None
    hours: list[Hour] | None = None


class Usage(Struct):
    entries: list[Share] | None


class Directory(Struct):
    dir: Name
    used_gib: Amount
    quota_gib: Amount
    project: str = ""
    name: str = ""


class Storage(Struct):
    dirs: list[Raw] | None
    dirs_at: datetime | None = None
