"""What a queued workload asks for, and whose hold it is under."""

from math import ceil
from typing import Literal

from fleet.providers.kubernetes import schemas
from fleet.providers.kubernetes.client import FIELD_MANAGER
from fleet.providers.kubernetes.jobs.workloads import QUEUE_LABEL, Reason, Workload, pods_wanted
from fleet.providers.kubernetes.schemas import MAX_COUNT, MIB, GpuResources, unit_of
from fleet.providers.reports import WaitCause, Waiting

HELD_BY = "gpudeck/held-by"  # an annotation


def wanted_pod(workload: Workload) -> schemas.PodSpec:
    job, live = workload.job, workload.run.live
    return live[0].spec if live else job.spec.template.spec if job else workload.pods[-1].spec


def waiting_of(workload: Workload, why: Reason, gpus: GpuResources) -> Waiting:
    job, live, spec = workload.job, workload.run.live, wanted_pod(workload)
    pods = max(1, pods_wanted(job), len(live)) if job else 1
    asks = gpus.among(spec.requests)
    cpus, mem_mib = ceil(spec.requests.get("cpu", 0) * pods), ceil(spec.requests.get("memory", 0) * pods / MIB)
    cause = why.cause
    if cause is WaitCause.HELD and QUEUE_LABEL in workload.meta.labels:  # that is how a queue makes it wait
        cause = WaitCause.OTHER
    return Waiting(
        cause=cause,
        never=why.never,
        node_coming=why.node_coming,
        held_by="" if cause is not WaitCause.HELD else suspended_by(job) if job else "operator",
        priority=spec.priority if live else None,  # only a pod is given the number
        min_nodes=1,  # pods can share a node
        max_nodes=pods,
        gpus_per_node=sum(asks.values()) or None,
        in_parts=pods > 1 and bool(live),  # before its pods exist, a queue admits all of them or none
        cpus=cpus if 0 < cpus <= MAX_COUNT else None,
        mem_mib=mem_mib if 0 < mem_mib <= MAX_COUNT else None,
        constrained=spec.is_constrained or len(asks) > 1 or any(unit_of(name) != "GPU" for name in asks),
    )


def suspended_by(job: schemas.Job) -> Literal["owner", "operator"]:
    """Our annotation outlives a hold that someone lifted with kubectl. The server records who last set the field."""
    setters = {entry.manager for entry in job.metadata.managed_fields if entry.written.spec.suspend}
    ours = job.spec.suspend and setters == {FIELD_MANAGER}
    return "owner" if ours and job.metadata.annotations.get(HELD_BY) == "owner" else "operator"
