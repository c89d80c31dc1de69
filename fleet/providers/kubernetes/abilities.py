"""What can be done to a job or node now, or why not. Makes no call."""

from collections.abc import Mapping
from typing import Any

from fleet.providers.base import Ability
from fleet.providers.kubernetes.rights import CORDON, why_not
from fleet.providers.reports import ENDED_STATES, JobReport, JobState, NodeReport

_LOSS = "Work that it has not saved is lost."


def job_abilities(facts: Mapping[str, Any], job: JobReport) -> dict[str, Ability]:
    if job.ref.get("resource") == "jobs":
        return {"stop": _stop_job(facts, job), "extend": _extend(facts, job), "rerun": _rerun(facts, job)}
    controller = job.ref.get("controller")
    replaced = controller and f"{controller} would replace the pod. Scale it down or delete it with kubectl."
    blocked = _not_live(job) or replaced or why_not(facts, "delete pods", job.project)
    return {
        "stop": Ability(blocked, f"The pod is deleted, with its log. {_LOSS}"),
        "extend": Ability("Kubernetes lets a pod's deadline only shrink. Only a Job can be extended."),
        "rerun": Ability("Only a Job can be run again, and this is a pod."),
    }


def stops_by_suspending(facts: Mapping[str, Any], job: JobReport) -> bool:
    return job.ref["resource"] == "jobs" and not job.ref["managed"] and not why_not(facts, "patch jobs", job.project)


def _not_live(job: JobReport) -> str:
    if job.state in ENDED_STATES:
        return "The job has already ended."
    return "The job is already stopping." if job.state is JobState.STOPPING else ""


def _its_controller(job: JobReport) -> str:
    """One that makes the Job again or counts on it. A CronJob only makes the next one."""
    controller: str = job.ref["controller"]
    return "" if controller.startswith("CronJob ") else controller


def _stop_job(facts: Mapping[str, Any], job: JobReport) -> Ability:
    if stops_by_suspending(facts, job):
        consequence = f"The Job is suspended and its pods are deleted, with their logs. {_LOSS} It can be rerun."
        return Ability(_not_live(job), consequence)
    controller = _its_controller(job)
    replaced = controller and f"{controller} would replace the Job. Stop that with kubectl."
    consequence = f"The Job and its pods are deleted, with their logs, so it cannot be rerun. {_LOSS}"
    if job.ref["controller"]:
        consequence += f" {job.ref['controller']} still makes the next one."
    return Ability(_not_live(job) or replaced or why_not(facts, "delete jobs", job.project), consequence)


def _extend(facts: Mapping[str, Any], job: JobReport) -> Ability:
    limit, pod_limit = job.ref["limit"], job.ref["pod_limit"]
    fixed = ""
    if limit is None:
        fixed = "The Job has no deadline to extend."
    elif pod_limit and pod_limit <= limit:
        fixed = "Its pods have a deadline of their own, which Kubernetes lets nobody extend."
    consequence = "Each pod still ends at a deadline of its own, which cannot be extended." if pod_limit else ""
    return Ability(_not_live(job) or fixed or why_not(facts, "patch jobs", job.project), consequence)


def _rerun(facts: Mapping[str, Any], job: JobReport) -> Ability:
    live = job.state not in ENDED_STATES
    blocked = why_not(facts, "create jobs", job.project)
    if job.ref["gone"] or not job.listed:
        blocked = "Kubernetes no longer has the Job, and gpudeck keeps no copy of its spec."
    elif controller := _its_controller(job):
        blocked = f"The Job is part of {controller}, so it cannot run alone."
    elif job.state is JobState.QUEUED:
        blocked = "The Job is still waiting to run."
    elif job.state is JobState.STOPPING:
        blocked = "The Job is still stopping."
    elif live and not blocked and not stops_by_suspending(facts, job):
        blocked = "This Job can be rerun only once it has ended."
    copy = "A copy of the Job is created under a new name, and starts from the beginning."
    return Ability(blocked, f"The Job is stopped first. {_LOSS} {copy}" if live else copy)


def node_abilities(facts: Mapping[str, Any], node: NodeReport) -> dict[str, Ability]:
    cordoned, forbidden = node.ref.get("cordoned"), why_not(facts, CORDON)
    return {
        "drain": Ability(
            "The node is already cordoned." if cordoned else forbidden,
            "No new pod is placed on the node. The pods that it has keep running.",
            label="Cordon",
        ),
        "resume": Ability(
            forbidden if cordoned else "The node is not cordoned.", "The node takes pods again.", label="Uncordon"
        ),
    }
