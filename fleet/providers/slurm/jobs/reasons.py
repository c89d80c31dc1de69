"""Why a job waits or ended, in plain words."""

import re
import signal
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

from fleet.providers.slurm import schemas
from fleet.providers.slurm.schemas import Claim, number, words

HOLD_REASONS = ("JobHeldUser", "JobHeldAdmin", "JobHoldMaxRequeue", "ReservationDeleted")
_WAIT_REASONS = {
    "None": "Waiting for the scheduler to look at it",
    "Resources": "Waiting for enough GPUs, CPUs or memory to come free",
    "Priority": "Jobs with a higher priority are ahead of it",
    "Dependency": "Waiting for another job that it depends on",
    "DependencyNeverSatisfied": "It depends on a job that did not end as required, so it will never start",
    "BeginTime": "Its earliest start time has not come yet",
    "JobHeldUser": "Held by its owner",
    "JobHeldAdmin": "Held by an administrator",
    "JobHoldMaxRequeue": "Held after being requeued too often",
    "JobArrayTaskLimit": "Its array already runs as many tasks at once as it allows",
    "ReqNodeNotAvail": "A node that it needs is down, draining or reserved",
    "Reservation": "Waiting because of a reservation",
    "ReservationDeleted": "Held because its reservation was deleted",
    "Licenses": "Waiting for a software licence",
    "NodeDown": "A node that it needs is down",
    "PartitionDown": "Its partition is down",
    "PartitionInactive": "Its partition is inactive",
    "PartitionTimeLimit": "It asks for more time than its partition allows",
    "PartitionNodeLimit": "It asks for a number of nodes that its partition does not allow or cannot give now",
    "PartitionConfig": "It asks for more than its partition can ever give",
    "BadConstraints": "No node has the features that it asks for",
    "InvalidAccount": "Its account is not valid",
    "InvalidQOS": "Its QOS is not valid",
    "QOSNotAllowed": "Its QOS is not allowed in this partition",
    "AccountNotAllowed": "Its account is not allowed in this partition",
    "Cleaning": "Its previous run is still being cleaned up",
    "Prolog": "Its nodes are being prepared",
    "MaxMemPerLimit": "It asks for more memory for each CPU or node than its partition allows",
    "MaxPoweredUpNodes": "The cluster has as many nodes powered up as it allows",
    "QOSUsageThreshold": "Its account's fair-share is too low for its QOS",
    "Constraints": "No node with the features that it asks for is available",
    "ReservationInvalid": "Its reservation cannot be used",
    # In these two, the association is one person's.
    "AssocMaxJobsLimit": "Its owner is at their quota of jobs",
    "AssocMaxSubmitJobLimit": "Its owner is at their quota of jobs",
}
_LIMITED_RESOURCES = {
    "gres": ("GPUs", "GPU time"),
    "cpu": ("CPUs", "CPU time"),
    "memory": ("memory", "memory time"),
    "mem": ("memory", "memory time"),
    "node": ("nodes", "node time"),
    "billing": ("billing units", "billing time"),
    "license": ("licences", "licence time"),
    "energy": ("energy", "energy"),
    "bb": ("burst buffer space", "burst buffer time"),
    "unknown": ("resources", "resource time"),
    "resource": ("resources", "resource time"),
    "wall": ("run time", "run time"),
    "time": ("run time", "run time"),
    "job": ("jobs", "jobs"),
}
LIMIT_REASON = re.compile(
    r"(?P<holder>Association|Assoc|QOS|(?=Max\w+Per(?:Account|User)$))(?P<bound>Grp|Max|Min|)(?:Submit)?"
    rf"(?P<resource>(?i:{'|'.join(_LIMITED_RESOURCES)}))(?:s|Duration)?(?P<minutes>(?:Run)?(?:Minutes|Mins))?"
    r"(?:Per(?P<per>Job|Node|User|Account))?(?:Limit|NotSatisfied)?"
)
_END_REASONS = {
    "TIMEOUT": "Reached its time limit",
    "OUT_OF_MEMORY": "Ran out of memory",
    "NODE_FAIL": "A node that it ran on failed",
    "BOOT_FAIL": "A node failed to boot for it",
    "PREEMPTED": "Preempted by another job",
    "DEADLINE": "Could not finish before its deadline",
    "LAUNCH_FAILED": "Could not be launched",
    "CANCELLED": "Cancelled",
    "REVOKED": "Taken over by another cluster of the federation",
    "REQUEUED": "Requeued",
    "RESIZING": "Resized",
}
MAX_SIGNATURES = 500  # every page loads the facts

_GPU_LIMIT_REASON = re.compile(r"(Assoc|QOS|)((?:Grp|Max)GRES\w*)")


def lacks_nodes(description: str) -> bool:
    """Slurm gives this with the reason Resources."""
    return description.startswith("Nodes required for job are DOWN")


def was_requeued_held(description: str) -> bool:
    """Slurm gives this with the reason JobHeldUser, whoever or whatever requeued the job."""
    return "requeued" in description


def why_waiting(code: str, description: str, *, held: bool = False) -> str:
    head = code.partition(",")[0] or "None"
    if held and head not in HOLD_REASONS:
        return "Held, and Slurm no longer says by whom"
    if lacks_nodes(description or code):
        return "Too many of its partition's nodes are down, draining or kept for other partitions"
    if head == "JobHeldUser" and was_requeued_held(description):
        return "Held after it failed to launch" if "failed" in description else "Held as it was requeued"
    if head in _WAIT_REASONS:
        return _WAIT_REASONS[head]
    if limit := LIMIT_REASON.fullmatch(head):
        return _describe_limit(limit)
    return f"Slurm says: {description or code}"


def _describe_limit(limit: re.Match[str]) -> str:
    whose = "QOS" if limit["holder"] == "QOS" else "account"
    what = _LIMITED_RESOURCES[limit["resource"].lower()][bool(limit["minutes"])]
    if limit["bound"] == "Min":
        return f"It asks for {'fewer' if what.endswith('s') else 'less'} {what} than its {whose} requires"
    if limit["per"] in ("Job", "Node"):
        where = " on one node" if limit["per"] == "Node" else ""
        return f"It asks for more {what} than its {whose} allows one job{where}"
    if limit["per"] == "User":
        return f"Its owner is at their quota of {what}"
    return f"Its {whose} is at its quota of {what}"


def why_ended(word: str, code: int | None, killed_by: int | None) -> str:
    if word != "FAILED":
        return _END_REASONS.get(word, "")
    if killed_by:
        known = killed_by in list(signal.Signals)
        return f"Killed by signal {killed_by}" + (f" ({signal.Signals(killed_by).name})" if known else "")
    return f"Exit code {code}" if code else "Failed; Slurm gives no exit code"


def gpu_limit_named(job: schemas.Job | Claim) -> tuple[bool, str] | None:
    """Whether the limit is an association's, and the `reason` of its measure."""
    found = _GPU_LIMIT_REASON.fullmatch(job.state_reason or "")
    return (found[1] == "Assoc", found[2]) if found and words(job.job_state)[:1] == ["PENDING"] else None


def request_signature(job: schemas.Job | Claim) -> str:
    request = (job.state_reason, job.user_name, job.account, job.partition, job.qos, job.tres_req_str)
    return blake2b(repr((*request, number(job.time_limit))).encode(), digest_size=6).hexdigest()


def blocking_quota(facts: Mapping[str, Any], job: schemas.Job) -> str:
    """The key of the quota that a job waits on. Slurm names only the kind of limit.

    The quotas feed works out which one it is, and stores that in the facts under a signature of the request, so that
    the jobs feed need not read accounting.
    """
    return str(facts.get("waits", {}).get(request_signature(job), "")) if gpu_limit_named(job) else ""


def is_beyond_quota(facts: Mapping[str, Any], job: schemas.Job) -> bool:
    """Whether it asks for more GPUs than the whole of that quota. Slurm gives the same reason as for a full one."""
    return request_signature(job) in facts.get("beyond_quota", ())
