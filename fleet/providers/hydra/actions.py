"""Acting on jobs and nodes, and reading the effect back. Hydra has no idempotency key, so nothing is sent twice."""

from collections.abc import Mapping
from typing import Any

from fleet.providers.base import Evidence, Order, Plan
from fleet.providers.hydra.api import HydraApi, kpanda_path
from fleet.providers.hydra.family import Family, deleted
from fleet.providers.reports import JobKind, JobReport, JobState, NodeReport


def _plan(api: HydraApi, method: str, path: str, body: object = None, **expect: Any) -> Plan:
    def send() -> str:
        api.call(method, path, json=body)
        return "Accepted."

    return Plan(send, expect)


def plan_job(family: Family[Any], order: Order, job: JobReport) -> Plan:
    path, cluster = family.path_of(job), job.ref["cluster"]
    before = {"created": job.ref["created"], "run": job.ref["run"], "synced": job.ref.get("synced")}
    if job.kind is JobKind.BATCH:
        return _plan(family.api, "DELETE", path, **before)
    body = {"cluster": cluster, "action": "RERUN"}
    if job.kind is JobKind.SERVICE:
        body |= {"namespace": job.ref["namespace"], "action": "STOP" if order.verb == "stop" else "START"}
    return _plan(family.api, "POST", f"{path}/actions", body, **before)


def check_job(family: Family[Any], order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
    fresh = family.read(job)
    if fresh is None or fresh.ref["created"] != expect["created"]:
        if order.verb != "delete":
            return Evidence(False, "It has been deleted from Hydra.")
        ended_by_itself = job.state in (JobState.SUCCEEDED, JobState.FAILED)
        return Evidence(True, "Hydra no longer has the job.", jobs=[] if ended_by_itself else [deleted(job)])
    if order.verb == "stop":
        done = fresh.native_state == "STOPPED"
    elif order.verb == "rerun":
        done = fresh.ref["run"] > expect["run"] or fresh.ref.get("synced") != expect["synced"]
        if job.kind is JobKind.SERVICE and fresh.state is JobState.FAILED:
            return Evidence(False, "Hydra started it, and it failed.", jobs=[fresh])
    else:
        done = False
    return Evidence(done or None, f"Hydra shows it as {fresh.native_state}.", jobs=[fresh])


def plan_node(api: HydraApi, order: Order, node: NodeReport) -> Plan:
    step = "cordon" if order.verb == "drain" else "uncordon"
    return _plan(api, "POST", kpanda_path(node.ref["cluster"], "nodes", node.ref["node"], step))


def check_node(order: Order, node: NodeReport | None) -> Evidence:
    if node is None:
        return Evidence(None, "Kpanda does not list the node.")
    done = node.ref["cordoned"] == (order.verb == "drain")
    return Evidence(done or None, "It is cordoned." if node.ref["cordoned"] else "It is not cordoned.", nodes=[node])
