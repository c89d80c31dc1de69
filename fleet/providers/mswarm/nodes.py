"""The node itself: its GPUs, and its job slots and usage counters, which are shown as quotas."""

from functools import partial

from fleet.providers.mswarm import schemas
from fleet.providers.mswarm.jobs import SLOTS_KEY
from fleet.providers.reports import GpuReport, GpuState, NodeReport, NodeState, QuotaReport

_MEMORY_TIERS = {"lt8": "Under 8 GB", "8-15": "8 to 15 GB", "16-31": "16 to 31 GB", "32plus": "32 GB or more"}
_OUTCOMES = ("succeeded", "failed", "cancelled", "blocked", "expired")


def node_report(name: str, ops: schemas.Ops, held: int | None) -> NodeReport:
    gpu, slots = ops.capabilities.accelerators.gpu, ops.quota
    # The node also counts 0 when its nvidia-smi fails, or takes more than 2 seconds.
    full, count = slots.available_slots == 0, gpu.count or 0
    if held is None:
        states = [GpuState.UNKNOWN] * count
    else:
        rest = GpuState.UNAVAILABLE if full else GpuState.FREE if slots.available_slots else GpuState.UNKNOWN
        states = [GpuState.ALLOCATED if index < held else rest for index in range(count)]
    if slots.active_jobs is None:
        state = NodeState.UP
    else:
        state = NodeState.ALLOCATED if full else NodeState.MIXED if slots.active_jobs else NodeState.IDLE
    counted = slots.available_slots is not None and slots.max_concurrent_jobs is not None
    details = {
        "Free job slots": f"{slots.available_slots} of {slots.max_concurrent_jobs}" if counted else "",
        "GPUs": "" if count else "Not known. It has none, or its nvidia-smi failed or was slow",
        "GPU vendors": ", ".join(gpu.vendors),
        "GPU memory": _MEMORY_TIERS.get(gpu.vram_tier, ""),
        "CUDA": {True: "Yes", False: "No", None: ""}[gpu.cuda if count else None],
        "Job types": ", ".join(ops.capabilities.job_types),
        "Software": ", ".join(tool for tool, found in ops.capabilities.software.items() if found.available),
    }
    return NodeReport(
        name=name,
        state=state,
        unavailable="Every job slot of the node is taken" if full and set(states) - {GpuState.ALLOCATED} else "",
        gpus=tuple(GpuReport(index, "", gpu_state) for index, gpu_state in enumerate(states)),
        gpus_counted=bool(count),
        indexed=False,
        details={label: text for label, text in details.items() if text},
    )


def quota_reports(name: str, ops: schemas.Ops, tenants: set[str]) -> list[QuotaReport]:
    slots, usage = ops.quota, ops.usage
    of_node = partial(QuotaReport, subject=name, scope="node", members=tuple(sorted(tenants)))
    counter = partial(of_node, unlimited=True, window="since the node started")
    outcomes = {word.capitalize(): getattr(usage, f"{word}_jobs") for word in _OUTCOMES}
    return [
        of_node(
            key=SLOTS_KEY,
            title="Jobs at once",
            unit="jobs",
            limit=slots.max_concurrent_jobs,
            used=slots.active_jobs,
            details={"Waiting": str(slots.queued_jobs)} if slots.queued_jobs else {},
        ),
        counter(
            key="gpu_seconds",
            title="GPU time",
            unit="GPU-seconds",
            used=usage.gpu_seconds,
            details={"Counts": "ended jobs, each with at least one GPU"},
        ),
        counter(
            key="jobs",
            title="Jobs",
            unit="jobs",
            used=usage.total_jobs,
            details={label: str(count) for label, count in outcomes.items() if count},
        ),
        counter(key="artifact_bytes", title="Artifacts", unit="bytes", used=usage.artifact_bytes),
        counter(key="log_bytes", title="Logs", unit="bytes", used=usage.log_bytes),
    ]
