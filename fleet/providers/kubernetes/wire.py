"""The fields that we read. Environments, commands and termination messages are not among them."""

from collections import Counter
from datetime import UTC, datetime
from fractions import Fraction
from functools import cached_property
from typing import Any

import msgspec
from msgspec import field

from fleet.providers.kubernetes.quantities import Amounts, amounts

Quantities = dict[str, str | int] | None
MAX_SECONDS = 100 * 365 * 86400  # a longer deadline is none


def moment(text: str | None) -> datetime | None:
    if not text:
        return None
    try:
        at = datetime.fromisoformat(text)
    except ValueError:
        return None
    return at.astimezone(UTC) if at.tzinfo and 2000 < at.year < 2200 else None


class Wire(msgspec.Struct, rename="camel", kw_only=True, dict=True):
    pass


class ListMeta(Wire):
    next: str | None = field(name="continue", default=None)


class Page(Wire):
    items: list[msgspec.Raw] | None
    metadata: ListMeta = field(default_factory=ListMeta)


class Owner(Wire):
    uid: str
    kind: str = ""
    name: str = ""
    api_version: str = ""
    controller: bool = False

    @property
    def is_job(self) -> bool:
        return (self.api_version, self.kind) == ("batch/v1", "Job")


class Tags(Wire):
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
        if (at := moment(self.creation_timestamp)) is None:
            raise ValueError("no time of creation")
        return at

    @property
    def controller(self) -> Owner | None:
        return next((owner for owner in self.owner_references if owner.controller), None)

    @property
    def path(self) -> str:
        return f"{self.namespace}/{self.name}"


class Condition(Wire):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None

    @property
    def at(self) -> datetime | None:
        return moment(self.last_transition_time)


class Status(Wire):
    conditions: list[Condition] | None = None

    def condition(self, name: str, status: str = "True") -> Condition | None:
        return next((item for item in self.conditions or () if (item.type, item.status) == (name, status)), None)


class Resources(Wire):
    requests: Quantities = None
    limits: Quantities = None


class Container(Wire):
    name: str = ""
    image: str = ""
    restart_policy: str = ""
    resources: Resources = field(default_factory=Resources)

    @property
    def requests(self) -> Amounts:
        return amounts(self.resources.limits) | amounts(self.resources.requests)


class PodSpec(Wire):
    containers: list[Container] = []
    init_containers: list[Container] = []
    overhead: Quantities = None
    resources: Resources = field(default_factory=Resources)
    node_name: str = ""
    restart_policy: str = ""
    active_deadline_seconds: int | None = None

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


class Phase(Wire):
    reason: str = ""
    exit_code: int | None = None
    started_at: str | None = None
    finished_at: str | None = None


class Waiting(Wire):
    reason: str = ""
    message: str = ""


class ContainerState(Wire):
    waiting: Waiting | None = None
    running: Phase | None = None
    terminated: Phase | None = None


class ContainerStatus(Wire):
    name: str = ""
    restart_count: int = 0
    state: ContainerState = field(default_factory=ContainerState)


class PodStatus(Status):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    start_time: str | None = None
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []


class Pod(Wire):
    metadata: Meta
    spec: PodSpec
    status: PodStatus = field(default_factory=PodStatus)


class Template(Wire):
    metadata: Tags = field(default_factory=Tags)
    spec: PodSpec = field(default_factory=PodSpec)


class Selector(Wire):
    match_labels: dict[str, str] = {}


class JobSpec(Wire):
    template: Template = field(default_factory=Template)
    selector: Selector = field(default_factory=Selector)
    parallelism: int = 1
    completions: int | None = None
    suspend: bool = False
    active_deadline_seconds: int | None = None
    managed_by: str = ""


class JobStatus(Status):
    start_time: str | None = None
    succeeded: int = 0
    failed: int = 0


class Job(Wire):
    metadata: Meta
    spec: JobSpec
    status: JobStatus = field(default_factory=JobStatus)


class Involved(Wire):
    uid: str = ""


class Event(Wire):
    involved_object: Involved
    reason: str = ""
    message: str = ""
    type: str = ""
    first_timestamp: str | None = None
    last_timestamp: str | None = None
    event_time: str | None = None
