"""Carrying out actions, and reading back their effect."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from fleet.providers.base import Ceiling, Evidence, Order, Plan, anonymize_ceilings, ceiling_refusal, passed_ceilings
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import ENDED_STATES, JobReport, JobState, NodeReport, NodeState
from fleet.providers.slurm import abilities, arrays, heterogeneous, limits, reservation_limits, resubmit
from fleet.providers.slurm.cluster import Cluster
from fleet.providers.utils.text import exact_minutes

_GONE = Evidence(None, "Slurm no longer lists the job.")


def plan_job(cluster: Cluster, order: Order, job: JobReport) -> Plan:
    if order.verb == "stop":
        return Plan(partial(_stop, cluster, job), {"waiting": job.ref.get("waiting")})
    if order.verb == "stop_array":
        return _plan_array_stop(cluster, job)
    if order.verb == "extend":
        return _plan_extension(cluster, order, job)
    if not abilities.is_requeue(job):
        return resubmit.plan(cluster, job)
    route = cluster.rest if abilities.rest_can_requeue(cluster) else cluster.commands
    return Plan(partial(route.requeue, arrays.address(job)), {"attempt": job.attempt, "minutes": job.time_limit})


def _stop(cluster: Cluster, job: JobReport) -> str:
    waiting = arrays.is_waiting_tasks(job)
    if cluster.has_commands and ("array" in job.ref or not cluster.has_rest):
        return cluster.commands.cancel(arrays.address(job), only_waiting=waiting)
    # Asked afresh: after an upgrade the version that we remember still answers, from the newer code.
    if "array" in job.ref and cluster.rest.discover() in abilities.DROPS_TASK_ID:
        if arrays.shares_array_id(job):
            raise ProviderError(Cause.REFUSED, "This version of slurmrestd would stop the whole array.")
        return cluster.rest.cancel(job.native_id)
    if waiting and cluster.api > 38:  # these versions take no range
        return _each([f"{job.ref['array']}_{task}" for task in sorted(arrays.task_ids(job))], cluster.rest.cancel)
    return cluster.rest.cancel(arrays.address(job))


def _plan_array_stop(cluster: Cluster, job: JobReport) -> Plan:
    family = cluster.family(job.group)
    # The row's own record, or a sibling submitted with it, shows that the id has not gone to another array.
    ours = [task for task in family if (task.group, task.owner) == (job.group, job.owner)]
    if not any(task.submitted_at == job.submitted_at or task.restarts for task in ours):
        raise ProviderError(Cause.REFUSED, "Slurm no longer lists the array.")
    if all(task.state in ENDED_STATES for task in ours):
        raise ProviderError(Cause.REFUSED, "Every task of the array has already ended.")
    return Plan(partial((cluster.rest if cluster.has_rest else cluster.commands).cancel, job.group))


def _each(addresses: Sequence[str], call: Callable[[str], str]) -> str:
    answer = ""
    for done, address in enumerate(addresses):
        try:
            answer = call(address)
        except ProviderError as error:
            if not done:
                raise
            if error.cause not in (Cause.NOT_FOUND, Cause.REFUSED):  # those two: it ended meanwhile
                raise ProviderError(Cause.SERVER, f"Failed after {done} of {len(addresses)} tasks. {error}") from None
    return answer


def _plan_extension(cluster: Cluster, order: Order, job: JobReport) -> Plan:
    assert job.time_limit is not None
    total = job.time_limit + order.params["minutes"]
    expect: dict[str, Any] = {"minutes": total, "attempt": job.attempt}
    if order.params.get("override"):
        with contextlib.suppress(ProviderError):  # they are only named, so that the operator knows
            reserved = reservation_limits.read_ceilings(cluster, cluster.facts.get("limits", {}), job) or []
            passed = passed_ceilings(anonymize_ceilings(reserved, private=order.private), total)
            expect["past"] = [ceiling.source for ceiling in passed]
    elif passed := passed_ceilings(_fresh_ceilings(cluster, order, job), total):
        raise ProviderError(Cause.REFUSED, ceiling_refusal(passed, job.time_limit))
    by_commands = cluster.has_commands and (arrays.shares_array_id(job) or not cluster.has_rest)
    route = cluster.commands if by_commands else cluster.rest
    return Plan(partial(route.set_time_limit, _alone(job), total), expect)


def _fresh_ceilings(cluster: Cluster, order: Order, job: JobReport) -> list[Ceiling]:
    current, problem = limits.read_limits(cluster)
    if not set(job.partition.split(",")) <= set(current["partitions"]):
        problem = f"Slurm does not list the partition {job.partition}."
    elif order.privileged:
        problem = ""
    if problem:
        raise ProviderError(Cause.REFUSED, f"The job's wall limits cannot be checked. {problem}")
    reserved = reservation_limits.read_ceilings(cluster, current, job)
    if reserved is None and not order.privileged:
        raise ProviderError(Cause.REFUSED, "Slurm does not list its reservations, so only an operator can extend.")
    return anonymize_ceilings(filter(None, [limits.ceiling(current, job), *(reserved or ())]), private=order.private)


def _alone(job: JobReport) -> str:
    """The id of this row and no other. An update sets the same limit on all that it names, and so can shorten some."""
    if heterogeneous.is_leader(job):
        return heterogeneous.leader(job)
    # From v0.0.39 an update takes a task only by its own job id.
    return arrays.address(job) if arrays.shares_array_id(job) else job.native_id


def check_job(cluster: Cluster, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
    if "copy" in expect:
        return resubmit.check(cluster, expect)
    if order.verb == "stop_array" or expect.get("waiting"):
        return _check_tasks_stopped(cluster, job, expect.get("waiting"))
    now = cluster.job(job.native_id)
    if now is None:
        return _GONE
    if order.verb == "stop":
        return _check_stopped(now)
    if order.verb == "extend":
        if now.time_limit is not None and now.time_limit >= expect["minutes"]:
            past = f" That overrides {', '.join(expect['past'])}." if expect.get("past") else ""
            return Evidence(True, f"The time limit is now {exact_minutes(now.time_limit)}.{past}", [now])
        if now.state in ENDED_STATES:
            return Evidence(False, "The job ended before it was extended.", [now])
        return Evidence(None, "The time limit has not changed.", [now])
    if now.attempt != expect["attempt"]:
        changed = now.time_limit and now.time_limit != expect.get("minutes", now.time_limit)
        limit = f" Its time limit is now {exact_minutes(now.time_limit or 0)}." if changed else ""
        return Evidence(True, f"The job was requeued.{limit}", [now])
    return Evidence(None, "The job has not been requeued.", [now])


def _check_stopped(job: JobReport) -> Evidence:
    if job.native_state == "CANCELLED":
        return Evidence(True, "Slurm cancelled the job.", [job])
    if job.state in ENDED_STATES:
        return Evidence(False, f"The job ended as {job.native_state} before the stop took effect.", [job])
    return Evidence(None, f"The job is {job.state}.", [job])


def _check_tasks_stopped(cluster: Cluster, job: JobReport, waiting: str | None) -> Evidence:
    family = cluster.family(job.group)
    live = [task for task in family if task.state not in ENDED_STATES and task.native_state != "CANCELLED"]
    message = "Slurm cancelled the array."
    if waiting:
        asked = {task for span in arrays.task_ranges(waiting) or [] for task in span}
        ours = [task for task in live if arrays.task_ids(task) & asked]
        live = [task for task in ours if task.state is JobState.QUEUED]
        message = "Slurm cancelled the waiting tasks."
        if started := len(ours) - len(live):
            message += f" {started} had started meanwhile, and carry on."
    return Evidence(None, "Some tasks have not ended.", family) if live else Evidence(True, message, family)


def plan_node(cluster: Cluster, order: Order, node: NodeReport) -> Plan:
    # Slurm reads these words and characters as lists of nodes.
    if not re.fullmatch(r"\w[\w.-]*", node.name, re.ASCII) or node.name.upper() == "ALL":
        raise ProviderError(Cause.REFUSED, "Slurm could take this node's name for a list of nodes.")
    route = cluster.rest if abilities.rest_can_drain(cluster) else cluster.commands
    if order.verb == "drain":
        return Plan(partial(route.drain, node.name, order.reason))
    return Plan(partial(route.resume, node.name))


def check_node(order: Order, node: NodeReport | None) -> Evidence:
    if node is None:
        return Evidence(None, "Slurm no longer lists the node.")
    if order.verb == "resume" and not abilities.is_out_of_service(node) and node.state is NodeState.DOWN:
        # Slurm marks every resumed node as not responding until it next hears from it.
        return Evidence(True, "The node is resumed. Slurm has yet to hear from it.")
    done = abilities.is_drained(node) if order.verb == "drain" else not abilities.is_out_of_service(node)
    return Evidence(done or None, f"The node is {node.state}.", nodes=[node])
