"""Why a job waits or ended, in plain words."""

import re
import signal

from fleet.providers.reports import JobState
from fleet.providers.slurm import wire

_WAITING = {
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
    "Reservation": "Waiting for its reservation",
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
}
_LIMIT = re.compile(r"(Assoc|QOS|Max)(.+)")
_LIMITED = (
    (r"GRES(Run)?Min", "GPU time"),
    ("GRES", "GPUs"),
    ("Wall", "run time"),
    (r"(?i)cpu(Run)?Min", "CPU time"),
    ("(?i)cpu", "CPUs"),
    ("Mem", "memory"),
    ("Node", "nodes"),
    ("Billing", "billing units"),
    ("Job", "jobs"),
)
_ENDED = {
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


def why_waiting(code: str, description: str) -> str:
    head = code.partition(",")[0] or "None"
    if head in _WAITING:
        return _WAITING[head]
    if limit := _LIMIT.fullmatch(head):
        whose = "QOS" if limit[1] == "QOS" else "account"
        what = next((name for pattern, name in _LIMITED if re.search(pattern, limit[2])), "resources")
        if limit[2].startswith("Min"):
            return f"It asks for fewer {what} than its {whose} requires"
        if "PerJob" in head or "PerNode" in head:
            return f"It asks for more {what} than its {whose} allows one job"
        if "PerUser" in head:
            return f"Its owner is at their quota of {what}"
        return f"Its {whose} is at its quota of {what}"
    return f"Slurm says: {description or code}"


def why_ended(word: str, code: int | None, killed_by: int | None) -> str:
    if word != "FAILED":
        return _ENDED.get(word, "")
    if killed_by:
        known = killed_by in list(signal.Signals)
        return f"Killed by signal {killed_by}" + (f" ({signal.Signals(killed_by).name})" if known else "")
    return f"Exit code {code}" if code else "Failed; Slurm gives no exit code"


def exit_of(value: int | wire.Exit | None, state: JobState) -> tuple[int | None, int | None]:
    """The exit code and the signal. Zero is believed only of a success: old accounting says 0 for any exit."""
    if isinstance(value, wire.Exit) and value.status is not None:
        code = wire.count(value.return_code)
        killed_by = wire.number(value.signal.id or value.signal.signal_id) if value.signal else None
    else:
        status = wire.number(value)
        code, killed_by = (None, None) if status is None else (status >> 8 & 0xFF, status & 0x7F)
    if killed_by:
        return None, killed_by
    return (code if code or state is JobState.SUCCEEDED else None), None
