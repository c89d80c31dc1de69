"""Sending actions, and reading their effect back. Each write names the uid or version that it is meant for."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from fleet.providers.base import Evidence, Order, Plan, StoredJobs
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.kubernetes import wire
from fleet.providers.kubernetes.abilities import stops_by_suspending
from fleet.providers.kubernetes.api import MANAGER, path_of
from fleet.providers.kubernetes.cluster import Cluster
from fleet.providers.kubernetes.copies import FIRST_DEADLINE, MADE_BY, clean_copy
from fleet.providers.kubernetes.listing import ended, fresh_reports
from fleet.providers.kubernetes.machines import Node
from fleet.providers.kubernetes.nodes import CORDON_REASON
from fleet.providers.kubernetes.quantities import plural
from fleet.providers.kubernetes.states import DELETED, STOPPED
from fleet.providers.kubernetes.workloads import one_workload, with_pods
from fleet.providers.reports import ENDED_STATES, JobReport, JobState, NodeReport
from fleet.providers.utils.text import exact_minutes

FREED = "No pod of it holds a GPU any more."
PATCH_TRIES = 5


def _plan(call: Callable[[], object], **expect: Any) -> Plan:
    def send() -> str:
        call()  # the reply is the whole object, environment and all
        return "Accepted."

    return Plan(send, expect)


def _patch_version(
    cluster: Cluster, path: str, changes: dict[str, Any], version: str, read_if_alike: Callable[[], wire.Meta | None]
) -> None:
    """Controllers and kubelets raise the version with each status that they write. A conflict has changed nothing, so
    the patch is offered again while the object is, in what matters, as it was when the action was planned."""
    for tries_left in reversed(range(PATCH_TRIES)):
        try:
            cluster.api.patch(path, {**changes, "metadata": {**changes["metadata"], "resourceVersion": version}})
        except ProviderError as error:
            newer = None
            if error.status == 409 and tries_left:
                with suppress(ProviderError):  # a failed read must not pass for a write of unknown outcome
                    newer = read_if_alike()
            if newer is None:
                raise
            version = newer.resource_version
        else:
            return


def _path(job: JobReport) -> str:
    return path_of(job.ref["resource"], job.project, job.ref["name"])


def plan_job(cluster: Cluster, order: Order, job: JobReport) -> Plan:
    if order.verb == "stop":
        return _stop(cluster, job)
    if order.verb == "extend":
        return _extend(cluster, job, order.params["minutes"])
    if job.state in ENDED_STATES:
        return _create(cluster, order, job)
    # Nothing is stopped for a copy that would be refused.
    copy = clean_copy(cluster, job, order.key)
    cluster.api.call("POST", path_of("jobs", job.project), query={"dryRun": "All"}, json=copy)
    return _stop(cluster, job)


def _stop(cluster: Cluster, job: JobReport) -> Plan:
    if not stops_by_suspending(cluster.facts, job):
        return _plan(lambda: cluster.api.delete(_path(job), job.native_id), deleted=True)
    changes = {"metadata": {"uid": job.native_id, "annotations": {STOPPED: "true"}}, "spec": {"suspend": True}}
    return _plan(lambda: cluster.api.patch(_path(job), changes))


def _extend(cluster: Cluster, job: JobReport, minutes: int) -> Plan:
    limit = job.ref["limit"]

    def read_if_alike() -> wire.Meta | None:
        now = cluster.api.one("jobs", job.project, job.ref["name"], wire.Job)
        alike = now and (now.metadata.uid, now.spec.active_deadline_seconds) == (job.native_id, limit)
        return now.metadata if now and alike else None

    if (meta := read_if_alike()) is None:
        raise ProviderError(Cause.REFUSED, "The Job was changed or replaced a moment ago.")
    seconds = limit + 60 * minutes
    notes = {FIRST_DEADLINE: meta.annotations.get(FIRST_DEADLINE, str(limit))}
    changes = {"metadata": {"annotations": notes}, "spec": {"activeDeadlineSeconds": seconds}}
    version = meta.resource_version
    return _plan(lambda: _patch_version(cluster, _path(job), changes, version, read_if_alike), seconds=seconds)


def _create(cluster: Cluster, order: Order, job: JobReport) -> Plan:
    copy = clean_copy(cluster, job, order.key)
    path, query = path_of("jobs", job.project), {"fieldManager": MANAGER}
    return _plan(lambda: cluster.api.call("POST", path, query=query, json=copy), copy=copy["metadata"]["name"])


def check_job(
    cluster: Cluster, stored_jobs: StoredJobs, order: Order, job: JobReport, expect: Mapping[str, Any]
) -> Evidence:
    if "copy" in expect:
        return _check_copy(cluster, stored_jobs, order, job.project, expect["copy"])
    job = stored_jobs.jobs([job.native_id]).get(job.native_id, job)
    workload = one_workload(cluster, job)
    if workload is None:
        if order.verb != "stop":
            return Evidence(False, "The Job has been deleted.")
        # Listed, or the store would hold the news back until the next listing.
        last = msgspec.structs.replace(ended(job, JobState.STOPPED, "Deleted", DELETED), listed=True)
        last.ref = {**last.ref, "gone": True}
        return Evidence(True, FREED, jobs=[] if job.state in ENDED_STATES - {JobState.LOST} else [last])
    reports = fresh_reports(cluster, workload)
    now = reports[-1]
    if order.verb == "extend":
        return _check_extension(reports, expect["seconds"])
    if now.state not in ENDED_STATES:
        left = len(workload.run.live)
        return Evidence(None, f"{plural(left, 'pod')} still to end." if left else "", jobs=reports)
    if now.state is not JobState.STOPPED and not workload.meta.deletion_timestamp:
        return Evidence(False, f"It has ended, but Kubernetes counts it as {now.state}. {FREED}", jobs=reports)
    if order.verb == "stop":
        return Evidence(True, FREED, jobs=reports)
    try:
        return Evidence(None, jobs=reports, then=_create(cluster, order, now))
    except ProviderError as error:
        if error.cause is not Cause.REFUSED:
            raise
        return Evidence(False, f"The Job was stopped, and no copy was made. {error}", jobs=reports)


def _check_extension(reports: list[JobReport], seconds: int) -> Evidence:
    now = reports[-1]
    if now.state in ENDED_STATES or now.state is JobState.STOPPING:  # its deadline can be raised, and nothing revives
        return Evidence(False, "The Job ended before the extension could help it.", jobs=reports)
    if (now.ref["limit"] or 0) < seconds:
        return Evidence(None, "Its deadline is as it was.", jobs=reports)
    return Evidence(True, f"Its time limit is now {exact_minutes(now.ref['limit'] // 60)}.", jobs=reports)


def _check_copy(cluster: Cluster, stored_jobs: StoredJobs, order: Order, namespace: str, name: str) -> Evidence:
    copy = cluster.api.one("jobs", namespace, name, wire.Job)
    if copy is None:
        return Evidence(None, f"There is no Job {name}.")
    if copy.metadata.annotations.get(MADE_BY) != order.key:
        return Evidence(False, f"Another request made {name} first.")
    known = stored_jobs.jobs([copy.metadata.uid]).get(copy.metadata.uid)
    return Evidence(True, f"Created the Job {name}.", jobs=fresh_reports(cluster, with_pods(cluster, copy, known)))


def plan_node(cluster: Cluster, order: Order, node: NodeReport) -> Plan:
    cordon = order.verb == "drain"
    notes = {CORDON_REASON: order.reason if cordon else None}
    changes = {"metadata": {"annotations": notes}, "spec": {"unschedulable": cordon}}

    def read_if_alike() -> wire.Meta | None:
        now = cluster.api.one("nodes", "", node.name, Node)
        alike = now and (now.metadata.uid, now.spec.unschedulable) == (node.ref["uid"], node.ref["cordoned"])
        return now.metadata if now and alike else None

    path = path_of("nodes", name=node.name)
    return _plan(lambda: _patch_version(cluster, path, changes, node.ref["version"], read_if_alike))


def check_node(order: Order, node: NodeReport | None) -> Evidence:
    if node is None:
        return Evidence(False, "The node has left the cluster.")
    cordoned = node.ref["cordoned"]
    message = "The node is cordoned." if cordoned else "The node is not cordoned."
    return Evidence(cordoned == (order.verb == "drain") or None, message, nodes=[node])
