"""Taking time off a job's limit. Slurm ends a job at once whose new limit has passed, and reads 0 as no limit."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any

from msgspec.structs import replace

from fleet.providers.base import Ability, Evidence, Order, Plan
from fleet.providers.errors import Cause, ProviderError, framed
from fleet.providers.job_rules import shortened_limit
from fleet.providers.reports import ENDED_STATES, JobReport, JobState
from fleet.providers.slurm.actions import (
    GONE,
    not_live,
    require_no_run_time_quota,
    update_route,
    wall_ceiling,
    why_no_update,
)
from fleet.providers.slurm.client import Cluster
from fleet.providers.slurm.jobs.addresses import het_leader_address, is_waiting_tasks
from fleet.providers.slurm.jobs.listing import read_job
from fleet.providers.slurm.quotas import read_wall_limits
from fleet.providers.utils.text import exact_minutes


def ability(cluster: Cluster, job: JobReport) -> Ability:
    no_limit = "" if job.time_limit else "The job has no time limit to shorten."
    what = "Each of these waiting tasks" if is_waiting_tasks(job) else "The job"
    notes = [f"{what} is killed at its new limit, and work that it has not saved by then is lost."]
    if "het" in job.ref:
        notes.append("Only this part of the heterogeneous job gets less time.")
        if job.ref.get("batch", True):
            notes.append(f"Every part ends when {het_leader_address(job)}, which runs the script, does.")
    return Ability(not_live(job) or no_limit or why_no_update(cluster, job), " ".join(notes))


def plan(cluster: Cluster, order: Order, job: JobReport) -> Plan:
    assert job.time_limit
    total = shortened_limit(order, 60 * job.time_limit, _seconds_used(job, job.time_limit)) // 60
    if total < (least := job.ref.get("time_min", 0)):
        why = f"The job asks for at least {exact_minutes(least)} with --time-min, and Slurm allows it no less."
        raise ProviderError(Cause.REFUSED, why)
    if job.state is JobState.QUEUED:
        _require_within_limits(cluster, order, job, total)
    route, address = update_route(cluster, job)
    return Plan(partial(route.set_time_limit, address, total), {"minutes": total})


def _seconds_used(job: JobReport, limit: int) -> float:
    now = datetime.now(UTC)
    if job.state is JobState.QUEUED:
        return 0
    if job.deadline:
        return 60 * limit - (job.deadline - now).total_seconds()
    if job.native_state == "SUSPENDED" and job.suspended_seconds is not None:
        return float(job.ref["ran"])
    if job.started_at:  # the clock of a job that was sent SIGSTOP runs on
        return (now - job.started_at).total_seconds()
    raise ProviderError(Cause.REFUSED, "Slurm does not say how long the job has run.")


def _require_within_limits(cluster: Cluster, order: Order, job: JobReport, total: int) -> None:
    """Slurm exempts a time limit that an operator has set from all wall limits, even one that was only lowered."""
    limits, problem = read_wall_limits(cluster)
    if not set(job.partition.split(",")) <= set(limits["partitions"]):
        problem = problem or f"Slurm does not list the partition {job.partition}."
    if problem and not order.privileged:
        raise ProviderError(Cause.REFUSED, framed("The job's wall limits cannot be checked.", problem))
    require_no_run_time_quota(limits, order, job)
    ceiling = wall_ceiling(limits, replace(job, ref={**job.ref, "end_by": None}))  # Slurm still enforces that
    if ceiling and total > ceiling.minutes:
        needed = total + order.params["minutes"] - ceiling.minutes
        raise ProviderError(Cause.REFUSED, f"{ceiling.statement}, so take off at least {exact_minutes(needed)}.")


def check(cluster: Cluster, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
    now = read_job(cluster, job.native_id)
    if now is None:
        return GONE
    if now.time_limit and now.time_limit <= expect["minutes"]:
        return Evidence(True, f"The time limit is now {exact_minutes(now.time_limit)}.", [now])
    if now.state in ENDED_STATES:
        return Evidence(False, "The job ended before it was shortened.", [now])
    return Evidence(None, "The time limit has not been lowered.", [now])
