"""The fields that are read of Lightning's replies. Any of them may be absent or null."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from msgspec import Raw, Struct

from fleet.providers.reports import believable
from fleet.providers.utils.text import parse_time

RECENT = timedelta(minutes=5)

MAX_GPUS = 64  # on one machine
# What the drivers of the T4, L4, A100 40 GB, L40S, A100 80 GB, H100, RTX PRO 6000, H200 and B200 report.
CARD_MIB = (15_360, 23_034, 40_960, 46_068, 81_920, 81_559, 97_887, 143_771, 183_359)
_GPU_MACHINE = re.compile(r"lit-([a-z][0-9]+s?|rtx-6000-pro)x?(-[0-9]+gb)?-([1-8])(-small)?")
_CPU_MACHINE = re.compile(r"cpu-[0-9]+|data-prep-[a-z-]+")
_MIB_IN = {"Ki": 1 / 1024, "Mi": 1, "Gi": 1024, "Ti": 1024**2}


def past_time(text: str | None) -> datetime | None:
    """All of Lightning's times are of things that have happened."""
    at = parse_time(text)
    return at if at and at < datetime.now(UTC) + timedelta(days=1) else None


def format_time(at: datetime) -> str:
    return at.astimezone(UTC).isoformat(timespec="seconds")


def require_id(identifier: str | None) -> str:
    if not identifier:
        raise ValueError("a record needs an id")
    return identifier


class Schema(Struct, rename="camel"):
    pass


class Page(Schema):
    """Each list route fills one of these."""

    memberships: list[Raw] | None = None
    jobs: list[Raw] | None = None
    all_jobs: list[Raw] | None = None
    clusters: list[Raw] | None = None
    nodes: list[Raw] | None = None
    incidents: list[Raw] | None = None
    next_page_token: str | None = None
    code: int | None = None  # an error must not pass for a page with nothing on it
    message: str | None = None


class Dated(Schema):
    created_at: str | None = None


class User(Schema):
    id: str | None = None
    username: str | None = None


class Membership(Schema):
    project_id: str | None = None
    name: str | None = None
    display_name: str | None = None
    balance: float | None = None


class Balance(Schema):
    balance: float | None = None
    balance_limit: float | None = None


class Variable(Schema):
    """Read only so that its value can be redacted from messages and logs."""

    name: str | None = None
    value: str | None = None


class Resources(Schema):
    gpu: int | None = None
    gpu_type: str | None = None


class Spec(Schema):
    cluster_id: str | None = None
    instance_name: str | None = None
    instance_type: str | None = None
    image: str | None = None
    spot: bool | None = None
    resources: Resources | None = None
    env: list[Variable] | None = None
    requested_run_duration_seconds: int | None = None
    keep_machine_after_stop: bool | None = None
    reserve_machines_timeout_minutes: int | None = None
    artifacts_destination: str | None = None
    num_instances: int | None = None


class Timing(Schema):
    start: str | None = None
    end: str | None = None


class Job(Dated):
    """A Job or a GenericJob."""

    id: str | None = None
    name: str | None = None
    user_id: str | None = None
    cluster_id: str | None = None
    state: str | None = None
    message: str | None = None
    server_error: str | None = None
    started_at: str | None = None
    ready_at: str | None = None
    stopped_at: str | None = None
    updated_at: str | None = None
    total_cost: float | None = None
    restart_count: int | None = None
    deployment_id: str | None = None
    multi_machine_job_id: str | None = None
    timings: dict[str, Timing | None] | None = None
    spec: Spec | None = None

    @property
    def secrets(self) -> set[str]:
        return {variable.value for variable in (self.spec and self.spec.env) or () if variable.value}


class Span(Schema):
    started_at: str | None = None
    stopped_at: str | None = None


class MultiMachineJob(Job):
    """From its own route, which keeps the times apart."""

    status: Span | None = None


class JobWithSpec(Schema):
    """Read only to submit a copy, and never kept."""

    spec: dict[str, Any] | None = None


class CreatedJob(Schema):
    id: str | None = None
    name: str | None = None


class LogEntry(Schema):
    message: str | None = None
    timestamp: str | None = None


class LogPage(Schema):
    entries: list[LogEntry] | None = None
    next_page_token: str | None = None


class LogFile(Schema):
    url: str | None = None


class Sample(Schema):
    timestamp: str | None = None


class CpuUse(Schema):
    percentage: float | None = None


class GpuUse(Schema):
    utilisation: float | None = None
    memory_used: float | None = None
    memory_total: float | None = None
    temperature: float | None = None
    power_draw: float | None = None


class JobSample(Sample):
    cpu: CpuUse | None = None
    gpu: list[GpuUse] | None = None


class JobSeries(Schema):
    metrics: list[JobSample] | None = None


class SystemMetrics(Schema):
    system_metrics: dict[str, JobSeries | None] | None = None


class Opaque(Schema):
    """Only its presence counts. It holds the cloud's credentials."""


class ClusterSpec(Schema):
    google_cloud_v1: Opaque | None = None


class Cluster(Schema):
    id: str | None = None
    name: str | None = None
    spec: ClusterSpec | None = None


class Accelerator(Schema):
    slug: str | None = None
    slug_multi_cloud: str | None = None
    instance_id: str | None = None
    secondary_instance_id: str | None = None
    dws_supported: bool | None = None
    dws_only: bool | None = None


class Accelerators(Schema):
    accelerator: list[Accelerator] | None = None


class Node(Schema):
    name: str | None = None
    instance_type: str | None = None
    region: str | None = None
    zone: str | None = None
    gpu_capacity: str | None = None
    cpu_capacity: str | None = None
    memory_capacity: str | None = None
    deleted_at: str | None = None


class NodeSample(Sample):
    unschedulable: bool | None = None
    kubelet_failure: bool | None = None
    num_unschedulable_gpus: int | None = None
    per_gpu_util: dict[str, float | None] | None = None
    per_gpu_mem_used: dict[str, float | None] | None = None
    per_gpu_mem_free: dict[str, float | None] | None = None
    per_gpu_temperature_c: dict[str, float | None] | None = None
    per_gpu_power_usage_watts: dict[str, float | None] | None = None
    per_gpu_errors: dict[str, float | None] | None = None
    xid_errors: dict[str, float | None] | None = None


class NodeSeries(Schema):
    node_metrics: list[NodeSample] | None = None


class ClusterSample(Sample):
    num_gpus: int | None = None
    num_allocated_gpus: int | None = None


class ClusterSeries(Schema):
    cluster_metrics: list[ClusterSample] | None = None


class Incident(Schema):
    id: str | None = None
    title: str | None = None
    message: str | None = None
    status: str | None = None
    severity: str | None = None
    started_at: str | None = None
    ended_at: str | None = None


# Metrics are time series, of which only the recent end counts

S = TypeVar("S", bound=Sample)


def recent_span() -> dict[str, str]:
    now = datetime.now(UTC)
    return {"start": format_time(now - RECENT), "end": format_time(now + timedelta(seconds=1))}


def recent_samples(samples: Iterable[S] | None) -> list[tuple[datetime, S]]:
    """Oldest first. A sample from a clock that runs ahead is dated now."""
    now = datetime.now(UTC)
    dated = [(at, sample) for sample in samples or () if (at := past_time(sample.timestamp))]
    dated.sort(key=lambda pair: pair[0])
    return [(min(at, now), sample) for at, sample in dated if abs(now - at) <= RECENT]


# Figures whose units Lightning does not publish. Each is taken only where its value settles the unit


def machine_gpus(name: str | None) -> tuple[int | None, str]:
    """The count and model in one of Lightning's own machine names, such as lit-l4-2."""
    if match := _GPU_MACHINE.fullmatch(name or ""):
        return int(match[3]), (match[1] + (match[2] or "")).replace("-", " ").upper()
    return 0 if _CPU_MACHINE.fullmatch(name or "") else None, ""


def spec_gpus(spec: Spec) -> tuple[int | None, str]:
    count, model = machine_gpus(spec.instance_name)
    if count is None:
        count, model = machine_gpus(spec.instance_type)
    given = spec.resources or Resources()
    # A `gpu` of 0 is also what an unset field looks like.
    return given.gpu if given.gpu and 0 < given.gpu <= MAX_GPUS else count, given.gpu_type or model


def card_memory(used: float | None, total: float | None) -> tuple[float | None, float | None]:
    """In MiB, if the total is a known card's size in MiB, KiB or bytes. The driver's reserve may be missing from it."""
    for per_mib in (1, 2**10, 2**20):
        if total and any(0.96 <= total / per_mib / size <= 1.005 for size in CARD_MIB):
            return used / per_mib if used is not None and 0 <= used <= total else None, total / per_mib
    return None, None


def watts(power: float | None) -> float | None:
    """As milliwatts, these would be less than any card draws."""
    return power if power is not None and 5 <= power <= 2000 else None


def percent(value: float | None, scale_known: bool) -> float | None:
    """Until some value has been above 1, the scale could be 0 to 1."""
    return believable("util_pct", value) if scale_known or value == 0 else None


def whole_number(text: str | None, most: int) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,9}", text) and int(text) <= most else None


def quantity_mib(text: str | None) -> int | None:
    match = re.fullmatch(r"([0-9]{1,12})([KMGT]i)", text or "")
    mib = int(int(match[1]) * _MIB_IN[match[2]]) if match else 0
    return mib if 0 < mib < 2**31 else None
