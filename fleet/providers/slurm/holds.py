"""Holding a waiting job, and releasing it. An owner can release a user hold, and only an operator an admin hold."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from fleet.providers.base import Ability, Evidence, Order, Plan
from fleet.providers.errors import Cause, Message, ProviderError
from fleet.providers.job_rules import held_by, require_right_to_hold
from fleet.providers.reports import ENDED_STATES, JobReport, JobState
from fleet.providers.slurm.actions import GONE, USE_COMMANDS, not_live, update_address, update_route, why_no_update
from fleet.providers.slurm.client import Cluster
from fleet.providers.slurm.client.rest import Rest
from fleet.providers.slurm.jobs.addresses import is_waiting_tasks
from fleet.providers.slurm.jobs.listing import read_job, read_parts

VERBS = ("hold", "unhold")
UPDATES_AS_USER = 39  # the first API version that can

_NO_USER_HOLD = (
    "gpudeck cannot place a hold here that the job's owner could lift again. "
    "Use scontrol hold on the cluster, or ask an operator."
)


def abilities(cluster: Cluster, job: JobReport) -> dict[str, Ability]:
    unreachable = why_no_update(cluster, job)
    what = "These waiting tasks do" if is_waiting_tasks(job) else "The job does"
    hold = f"{what} not start until the hold is lifted. Priority that was gained by waiting is lost."
    if held_by(job) == "owner":
        hold = "Its owner holds the job. An operator's hold takes the place of theirs, and they cannot lift it."
    elif "het" in job.ref:
        hold += " The other parts of this heterogeneous job wait with it."
    blocked = "The job is already held." if held_by(job) == "operator" else ""
    if job.state is not JobState.QUEUED:
        blocked = not_live(job) or "Only a waiting job can be held."
    unhold = f"{'These tasks go' if is_waiting_tasks(job) else 'The job goes'} back in line, and may start at once."
    return {
        "hold": Ability(blocked or unreachable, hold),
        "unhold": Ability(unreachable if held_by(job) else not_live(job) or "The job is not held.", unhold),
    }


def plan(cluster: Cluster, order: Order, job: JobReport) -> Plan:
    require_right_to_hold(order, job)
    if order.verb == "hold" and not order.privileged and cluster.has_commands:
        return Plan(partial(cluster.commands.hold, update_address(job), for_owner=True))
    route, address = update_route(cluster, job)
    if order.verb == "unhold":
        if "het" in job.ref and not order.privileged:
            _require_no_part_held_by_operator(cluster, job)
        return Plan(partial(route.release, address))
    if not isinstance(route, Rest):
        return Plan(partial(route.hold, address, for_owner=False))
    if order.privileged:
        return Plan(partial(route.hold, address))
    if route.version < UPDATES_AS_USER or not job.owner:
        detail = f"slurmrestd can only from Slurm 23.02, for a job with a known owner. {USE_COMMANDS}"
        raise ProviderError(Cause.REFUSED, Message(_NO_USER_HOLD, detail))
    return Plan(partial(_hold_as_owner, route, address, job.owner))


def _require_no_part_held_by_operator(cluster: Cluster, job: JobReport) -> None:
    """With SchedulerParameters=whole_hetjob, Slurm releases every part with the one that is named."""
    for part in read_parts(cluster, job.ref["het"]):
        if held_by(part) == "operator":
            why = f"The parts of this job wait together, and only an operator can lift the hold on {part.label}."
            raise ProviderError(Cause.REFUSED, why)


def _hold_as_owner(rest: Rest, address: str, owner: str) -> str:
    try:
        return rest.hold(address, as_user=owner)
    except ProviderError as error:
        if error.cause is not Cause.FORBIDDEN:
            raise
        detail = f"Through slurmrestd, that takes AdminLevel=Admin. {USE_COMMANDS}"
        raise ProviderError(Cause.FORBIDDEN, Message(_NO_USER_HOLD, detail)) from None


def check(cluster: Cluster, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
    now = read_job(cluster, job.native_id)
    if now is None:
        return GONE
    if order.verb == "unhold":
        if held_by(now):
            return Evidence(None, "The job is still held.", [now])
        if now.state in ENDED_STATES and not now.started_at:
            return Evidence(False, "The job has ended without running.", [now])
        return Evidence(True, "The hold is lifted.", [now])
    if now.state is not JobState.QUEUED:
        return _too_late(cluster, order, now, expect)
    if held_by(now) == "operator":
        return Evidence(True, "The job is held. Only an operator can lift the hold.", [now])
    if held_by(now) and not order.privileged:
        return Evidence(True, "The job is held. Its owner can lift the hold.", [now])
    return Evidence(None, "The hold does not show yet.", [now])


def _too_late(cluster: Cluster, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
    """Slurm accepts a hold on a job that has just started. It runs on, and would be held after a requeue."""
    if job.state in ENDED_STATES:
        return Evidence(False, "The job ended before it could be held.", [job])
    ours = job.native_reason == ("JobHeldAdmin" if order.privileged else "JobHeldUser")
    if ours and not expect.get("undone") and not why_no_update(cluster, job):
        route, address = update_route(cluster, job)
        return Evidence(None, jobs=[job], then=Plan(partial(route.release, address), {"undone": True}))
    return Evidence(False, "The job started before it could be held, and runs on.", [job])
