"""What the scheduler and the kubelet say while a pod starts."""

from typing import NamedTuple

from dashboard.demo.simulation.hardware import Platform
from dashboard.demo.simulation.work import NEVER, Job, Role


class Step(NamedTuple):
    at: int
    percent: int
    reason: str
    message: str
    warning: bool = False


def image(job: Job) -> str:
    if job.platform is Platform.HUB:
        return f"registry.example.org/notebooks/{'custom:latset' if job.startup == NEVER else 'pytorch:cuda12'}"
    return f"registry.example.org/{job.person.project}/{'vllm:0.11' if job.role is Role.SERVICE else 'trainer:2.8'}"


def steps(job: Job, at: int) -> list[Step]:
    """Those that have happened."""
    told = []
    if not job.started or job.started > job.submitted + 30:
        told.append(
            Step(job.submitted, 5, "FailedScheduling", "No nodes are available: Insufficient nvidia.com/gpu.", True)
        )
    if job.started:
        place, pulled = f"{job.namespace}/{job.pod_name} to {job.slots[0][0].name}", job.ready - 3
        told.append(Step(job.started, 15, "Scheduled", f"Successfully assigned {place}"))
        told.append(Step(job.started + 1, 35, "Pulling", f'Pulling image "{image(job)}"'))
        if job.startup == NEVER:
            told.append(Step(job.started + 9, 35, "Failed", f'Failed to pull image "{image(job)}": not found', True))
        told.append(Step(pulled, 75, "Pulled", f'Successfully pulled image "{image(job)}" in {job.startup - 4}s'))
        told.append(Step(job.ready - 1, 90, "Started", "Started container main"))
    return [step for step in told if step.at <= min(at, job.ended or at)]
