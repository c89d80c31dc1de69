"""The fields that are read of Lightning's replies. Any of them may be absent or null."""

from datetime import UTC, datetime, timedelta

from msgspec import Raw, Struct

from fleet.providers.utils.text import parse_time


def moment(text: str | None) -> datetime | None:
    """All of Lightning's times are of things that have happened."""
    at = parse_time(text)
    return at if at and at < datetime.now(UTC) + timedelta(days=1) else None


def stamp(at: datetime) -> str:
    return at.astimezone(UTC).isoformat(timespec="seconds")


def named(identifier: str | None) -> str:
    if not identifier:
        raise ValueError("a record needs an id")
    return identifier


class Wire(Struct, rename="camel"):
    pass


class Page(Wire):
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


class Dated(Wire):
    created_at: str | None = None


class User(Wire):
    id: str | None = None
    username: str | None = None


class Membership(Wire):
    project_id: str | None = None
    name: str | None = None
    display_name: str | None = None
    balance: float | None = None


class Balance(Wire):
    balance: float | None = None
    balance_limit: float | None = None


class Variable(Wire):
    """Read only so that its value can be struck from messages and logs."""

    name: str | None = None
    value: str | None = None


class Resources(Wire):
    gpu: int | None = None
    gpu_type: str | None = None


class Spec(Wire):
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


class Timing(Wire):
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


class Span(Wire):
    started_at: str | None = None
    stopped_at: str | None = None


class MultiMachineJob(Job):
    """From its own route, which keeps the times apart."""

    status: Span | None = None


class LogEntry(Wire):
    message: str | None = None
    timestamp: str | None = None


class LogPage(Wire):
    entries: list[LogEntry] | None = None
    next_page_token: str | None = None


class LogFile(Wire):
    url: str | None = None


class Sample(Wire):
    timestamp: str | None = None


class CpuUse(Wire):
    percentage: float | None = None


class GpuUse(Wire):
    utilisation: float | None = None
    memory_used: float | None = None
    memory_total: float | None = None
    temperature: float | None = None
    power_draw: float | None = None


class JobSample(Sample):
    cpu: CpuUse | None = None
    gpu: list[GpuUse] | None = None


class JobSeries(Wire):
    metrics: list[JobSample] | None = None


class SystemMetrics(Wire):
    system_metrics: dict[str, JobSeries | None] | None = None


class Unread(Wire):
    """Only its presence counts. It holds the cloud's credentials."""


class ClusterSpec(Wire):
    google_cloud_v1: Unread | None = None


class Cluster(Wire):
    id: str | None = None
    name: str | None = None
    spec: ClusterSpec | None = None


class Accelerator(Wire):
    slug: str | None = None
    slug_multi_cloud: str | None = None
    instance_id: str | None = None
    secondary_instance_id: str | None = None
    dws_supported: bool | None = None
    dws_only: bool | None = None


class Accelerators(Wire):
    accelerator: list[Accelerator] | None = None


class Node(Wire):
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


class NodeSeries(Wire):
    node_metrics: list[NodeSample] | None = None


class ClusterSample(Sample):
    num_gpus: int | None = None
    num_allocated_gpus: int | None = None


class ClusterSeries(Wire):
    cluster_metrics: list[ClusterSample] | None = None


class Incident(Wire):
    id: str | None = None
    title: str | None = None
    message: str | None = None
    status: str | None = None
    severity: str | None = None
    started_at: str | None = None
    ended_at: str | None = None
