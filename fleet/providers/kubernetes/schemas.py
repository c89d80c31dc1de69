"""The fields that are read of the API server's replies. Environments, commands and termination messages are not."""

import re
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from fractions import Fraction
from functools import cached_property, lru_cache
from math import ceil
from typing import Any

import msgspec

Amounts = Mapping[str, Fraction]

MAX_COUNT = 2**31 - 1
MIB = 2**20

_QUANTITY = re.compile(
    r"\+?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:[eE]([+-]?[0-9]{1,2})|([KMGTPE]i|[numkMGTPE]))?"
)
_SUFFIXES = {
    **{letter: Fraction(1000) ** power for power, letter in enumerate("num kMGTPE", start=-3)},
    **{f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", start=1)},
}

Quantities = dict[str, str | int] | None
MAX_SECONDS = 100 * 365 * 86400  # a longer deadline is none


# Quantities, and which resources are GPUs


@lru_cache(maxsize=4096)
def quantity(text: str | int) -> Fraction:
    match = _QUANTITY.fullmatch(str(text))
    if not match:
        raise ValueError("not a quantity")
    number, exponent, suffix = match.groups()
    return Fraction(number) * Fraction(10) ** int(exponent or 0) * _SUFFIXES[suffix or " "]


def amounts(texts: Mapping[str, str | int] | None) -> dict[str, Fraction]:
    return {name: quantity(text) for name, text in (texts or {}).items()}


def checked_count(amount: Fraction | int) -> int:
    if amount > MAX_COUNT:
        raise ValueError("not a believable count")
    return ceil(amount)


def split_setting(setting: str | None) -> list[str]:
    return list(dict.fromkeys((setting or "").replace(",", " ").split()))


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def mig_profile(resource: str) -> str:
    match = re.search(r"/mig-([0-9]g\.[0-9]{1,4}gb)", resource)
    return match[1] if match else ""


def unit_of(resource: str) -> str:
    if profile := mig_profile(resource):
        return f"{profile} MIG slice"
    return "GPU share" if resource.endswith(".shared") else "GPU"


class GpuResources:
    def __init__(self, setting: str) -> None:
        self._patterns = split_setting(setting)

    def __contains__(self, resource: str) -> bool:
        return any(fnmatchcase(resource, pattern) for pattern in self._patterns)

    def among(self, resources: Amounts) -> dict[str, int]:
        return {name: checked_count(amount) for name, amount in sorted(resources.items()) if amount and name in self}


# What all objects share


def parse_time(text: str | None) -> datetime | None:
    if not text:
        return None
    try:
        at = datetime.fromisoformat(text)
    except ValueError:
        return None
    return at.astimezone(UTC) if at.tzinfo and 2000 < at.year < 2200 else None


class Schema(msgspec.Struct, rename="camel", kw_only=True, dict=True):
    pass


class ListMeta(Schema):
    next: str | None = msgspec.field(name="continue", default=None)


class Page(Schema):
    items: list[msgspec.Raw] | None
    metadata: ListMeta = msgspec.field(default_factory=ListMeta)


class Owner(Schema):
    uid: str
    kind: str = ""
    name: str = ""
    api_version: str = ""
    controller: bool = False

    @property
    def is_job(self) -> bool:
        return (self.api_version, self.kind) == ("batch/v1", "Job")


class Tags(Schema):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Meta(Tags, kw_only=True):
    uid: str
    name: str
    namespace: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    owner_references: list[Owner] = []
    finalizers: list[str] = []

    @cached_property
    def created(self) -> datetime:
        if (at := parse_time(self.creation_timestamp)) is None:
            raise ValueError("no time of creation")
        return at

    @property
    def controller(self) -> Owner | None:
        return next((owner for owner in self.owner_references if owner.controller), None)

    @property
    def path(self) -> str:
        return f"{self.namespace}/{self.name}"


class Condition(Schema):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None

    @property
    def at(self) -> datetime | None:
        return parse_time(self.last_transition_time)


class Status(Schema):
    conditions: list[Condition] | None = None

    def condition(self, name: str, status: str = "True") -> Condition | None:
        return next((item for item in self.conditions or () if (item.type, item.status) == (name, status)), None)


# Pods, Jobs and events


class Resources(Schema):
    requests: Quantities = None
    limits: Quantities = None


class Container(Schema):
    name: str = ""
    image: str = ""
    restart_policy: str = ""
    resources: Resources = msgspec.field(default_factory=Resources)

    @property
    def requests(self) -> Amounts:
        return amounts(self.resources.limits) | amounts(self.resources.requests)


class Present(Schema):
    """An object of which it only matters that it is there."""


class Affinity(Schema):
    node_affinity: Present | None = None
    pod_affinity: Present | None = None
    pod_anti_affinity: Present | None = None


class Volume(Schema):
    persistent_volume_claim: Present | None = None  # it can be tied to a node or a zone


class PodSpec(Schema):
    containers: list[Container] = []
    init_containers: list[Container] = []
    overhead: Quantities = None
    resources: Resources = msgspec.field(default_factory=Resources)
    node_name: str = ""
    restart_policy: str = ""
    active_deadline_seconds: int | None = None
    priority: int | None = None
    node_selector: dict[str, str] | None = None
    affinity: Affinity | None = None
    topology_spread_constraints: list[Present] | None = None
    resource_claims: list[Present] | None = None
    volumes: list[Volume] | None = None

    @property
    def is_constrained(self) -> bool:
        """Whether a node with enough free may still not do."""
        return bool(
            self.node_selector
            or self.node_name
            or self.affinity not in (None, Affinity())
            or self.topology_spread_constraints
            or self.resource_claims
            or any(volume.persistent_volume_claim for volume in self.volumes or ())
        )

    @cached_property
    def requests(self) -> Amounts:
        """As the scheduler counts: init containers run one by one, beside the sidecars that came before them."""
        lasting: Counter[str] = Counter()
        peak: Counter[str] = Counter()
        for container in self.init_containers:
            if container.restart_policy == "Always":
                lasting.update(container.requests)
            else:
                peak |= lasting + Counter(container.requests)
        for container in self.containers:
            lasting.update(container.requests)
        total: dict[str, Any] = {**(peak | lasting), **amounts(self.resources.requests)}
        overhead = amounts(self.overhead)
        return {name: total.get(name, Fraction()) + overhead.get(name, 0) for name in total.keys() | overhead}


class Phase(Schema):
    reason: str = ""
    exit_code: int | None = None
    started_at: str | None = None
    finished_at: str | None = None


class Waiting(Schema):
    reason: str = ""
    message: str = ""


class ContainerState(Schema):
    waiting: Waiting | None = None
    running: Phase | None = None
    terminated: Phase | None = None


class ContainerStatus(Schema):
    name: str = ""
    restart_count: int = 0
    state: ContainerState = msgspec.field(default_factory=ContainerState)


class PodStatus(Status):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    start_time: str | None = None
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []


class Pod(Schema):
    metadata: Meta
    spec: PodSpec
    status: PodStatus = msgspec.field(default_factory=PodStatus)


class PhaseOnly(Schema):
    phase: str = ""


class PodPhase(Schema):
    status: PhaseOnly = msgspec.field(default_factory=PhaseOnly)


class Template(Schema):
    metadata: Tags = msgspec.field(default_factory=Tags)
    spec: PodSpec = msgspec.field(default_factory=PodSpec)


class Selector(Schema):
    match_labels: dict[str, str] = {}


class JobSpec(Schema):
    template: Template = msgspec.field(default_factory=Template)
    selector: Selector = msgspec.field(default_factory=Selector)
    parallelism: int = 1
    completions: int | None = None
    completion_mode: str = ""
    success_policy: dict[str, Any] | None = None
    suspend: bool = False
    active_deadline_seconds: int | None = None
    managed_by: str = ""


class JobStatus(Status):
    start_time: str | None = None
    succeeded: int = 0
    failed: int = 0
    completed_indexes: str = ""
    failed_indexes: str | None = None


class WrittenJobSpec(Schema):
    suspend: Present | None = msgspec.field(name="f:suspend", default=None)


class WrittenJob(Schema):
    spec: WrittenJobSpec = msgspec.field(name="f:spec", default_factory=WrittenJobSpec)


class JobManager(Schema):
    manager: str = ""
    written: WrittenJob = msgspec.field(name="fieldsV1", default_factory=WrittenJob)


class JobMeta(Meta, kw_only=True):
    managed_fields: list[JobManager] = []


class Job(Schema):
    metadata: JobMeta
    spec: JobSpec
    status: JobStatus = msgspec.field(default_factory=JobStatus)


class Involved(Schema):
    uid: str = ""


class Event(Schema):
    involved_object: Involved
    reason: str = ""
    message: str = ""
    type: str = ""
    first_timestamp: str | None = None
    last_timestamp: str | None = None
    event_time: str | None = None


class FullJob(Schema):
    metadata: Meta
    spec: dict[str, Any]


# Nodes


class ManagedFieldSet(Schema):
    spec: dict[str, Any] = msgspec.field(name="f:spec", default={})


class ManagedFieldsEntry(Schema):
    manager: str = ""
    time: str | None = None
    written: ManagedFieldSet = msgspec.field(name="fieldsV1", default_factory=ManagedFieldSet)


class NodeMeta(Meta, kw_only=True):
    managed_fields: list[ManagedFieldsEntry] = []


class Taint(Schema):
    key: str
    effect: str
    value: str = ""

    def __str__(self) -> str:
        return f"{self.key}{self.value and f'={self.value}'}:{self.effect}"


class NodeSpec(Schema):
    unschedulable: bool = False
    taints: list[Taint] = []


class NodeInfo(Schema):
    kubelet_version: str = ""


class NodeStatus(Status):
    capacity: Quantities = None
    allocatable: Quantities = None
    node_info: NodeInfo = msgspec.field(default_factory=NodeInfo)


class Node(Schema):
    metadata: NodeMeta
    spec: NodeSpec = msgspec.field(default_factory=NodeSpec)
    status: NodeStatus = msgspec.field(default_factory=NodeStatus)


# ResourceQuotas


class ResourceQuotaSpec(Schema):
    hard: Quantities = None
    scopes: list[str] = []
    scope_selector: dict[str, list[dict[str, Any]]] = {}


class ResourceQuotaStatus(Schema):
    hard: Quantities = None
    used: Quantities = None


class Namespace(Schema):
    metadata: Meta


class ResourceQuota(Schema):
    metadata: Meta
    spec: ResourceQuotaSpec = msgspec.field(default_factory=ResourceQuotaSpec)
    status: ResourceQuotaStatus = msgspec.field(default_factory=ResourceQuotaStatus)


# The server's version, access reviews and errors


class Version(msgspec.Struct, rename="camel"):
    git_version: str


class AccessReviewStatus(msgspec.Struct):
    allowed: bool


class AccessReview(msgspec.Struct):
    status: AccessReviewStatus


class FailureCause(msgspec.Struct):
    field: str = ""


class FailureDetails(msgspec.Struct):
    causes: list[FailureCause] = []


class Failure(msgspec.Struct):
    reason: str = ""
    message: str = ""
    details: FailureDetails | None = None
