"""Acting on jobs, nodes and quotas. Hydra has no idempotency key, so nothing is ever sent twice."""

from collections.abc import Mapping
from typing import Any

from fleet.providers.base import Ability, Evidence, Order, Param, Plan
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.hydra.client import HydraClient, Installation, kpanda_path
from fleet.providers.hydra.jobs import DELETING, JobReader, deleted_report
from fleet.providers.hydra.quotas import CYCLES, QUOTAS_PATH, read_quotas
from fleet.providers.reports import ENDED_STATES, JobKind, JobReport, JobState, NodeReport, QuotaReport

NO_EXTEND = Ability("Nothing on Hydra has a time limit to extend.")


# Jobs


def job_abilities(job: JobReport) -> dict[str, Ability]:
    by_kind = {
        JobKind.BATCH: _fine_tune_abilities,
        JobKind.SERVICE: _serving_abilities,
        JobKind.TRANSFER: _pre_pull_abilities,
    }
    leaving = "It is being deleted." if job.native_state == DELETING else ""
    gone = leaving if job.listed else "Hydra no longer lists it."
    return {"extend": NO_EXTEND, **by_kind[job.kind](job, gone)}


def _fine_tune_abilities(job: JobReport, gone: str) -> dict[str, Ability]:
    name = job.name or job.native_id
    return {
        "stop": Ability("Hydra cannot stop a fine-tune job. Deleting it is the only way to end it."),
        "rerun": Ability("Hydra cannot rerun a fine-tune job, and does not give back what it was created with."),
        "delete": Ability(
            gone,
            "This removes the job and its runtime resources from Hydra for good. Training that is under way ends.",
            params=(Param("name", "typed", "The job's name", expected=name),),
        ),
    }


def _serving_abilities(job: JobReport, gone: str) -> dict[str, Ability]:
    stopped = job.state is JobState.STOPPED
    not_stopped = "It has failed: stop it first." if job.state is JobState.FAILED else "It is not stopped."
    takes = f"takes {job.gpus} GPU{'s' * (job.gpus != 1)}" if job.gpus else "takes its resources"
    return {
        "stop": Ability(
            gone or ("It is already stopped." if stopped else ""),
            "The model stops answering requests. Its settings are kept, so it can be started again.",
        ),
        "rerun": Ability(
            gone or ("" if stopped else not_stopped),
            f"The model is deployed again, and {takes} until it is stopped. "
            "That costs money where the installation bills for it; Hydra gives no rate.",
            label="Start",
            spends=True,
        ),
    }


def _pre_pull_abilities(job: JobReport, gone: str) -> dict[str, Ability]:
    return {
        "stop": Ability("Hydra cannot stop a pre-pull."),
        "rerun": Ability(
            gone or ("" if job.state in ENDED_STATES else "It has not ended yet."),
            "The source is downloaded again, and may replace the files at its path in the storage.",
        ),
    }


def _plan_call(client: HydraClient, method: str, path: str, body: object = None, **expect: Any) -> Plan:
    def send() -> str:
        client.call(method, path, json=body)
        return "Accepted."

    return Plan(send, expect)


def plan_job(reader: JobReader[Any], order: Order, job: JobReport) -> Plan:
    path, cluster = reader.path_of(job), job.ref["cluster"]
    before = {"created": job.ref["created"], "run": job.ref["run"], "synced": job.ref.get("synced")}
    if job.kind is JobKind.BATCH:
        return _plan_call(reader.client, "DELETE", path, **before)
    body = {"cluster": cluster, "action": "RERUN"}
    if job.kind is JobKind.SERVICE:
        body |= {"namespace": job.ref["namespace"], "action": "STOP" if order.verb == "stop" else "START"}
    return _plan_call(reader.client, "POST", f"{path}/actions", body, **before)


def check_job(reader: JobReader[Any], order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
    fresh = reader.read_job(job)
    if fresh is None or fresh.ref["created"] != expect["created"]:
        if order.verb != "delete":
            return Evidence(False, "It has been deleted from Hydra.")
        ended_by_itself = job.state in (JobState.SUCCEEDED, JobState.FAILED)
        return Evidence(True, "Hydra no longer has the job.", jobs=[] if ended_by_itself else [deleted_report(job)])
    if order.verb == "stop":
        done = fresh.native_state == "STOPPED"
    elif order.verb == "rerun":
        done = fresh.ref["run"] > expect["run"] or fresh.ref.get("synced") != expect["synced"]
        if job.kind is JobKind.SERVICE and fresh.state is JobState.FAILED:
            return Evidence(False, "Hydra started it, and it failed.", jobs=[fresh])
    else:
        done = False
    return Evidence(done or None, f"Hydra shows it as {fresh.native_state}.", jobs=[fresh])


# Nodes


def node_abilities(node: NodeReport) -> dict[str, Ability]:
    cordoned = node.ref["cordoned"]
    return {
        "drain": Ability(
            "It is already cordoned." if cordoned else "",
            "No new pod is placed on it. What runs there goes on. The reason is kept only in gpudeck.",
            label="Cordon",
        ),
        "resume": Ability("" if cordoned else "It is not cordoned.", "It takes new pods again.", label="Uncordon"),
    }


def plan_node(client: HydraClient, order: Order, node: NodeReport) -> Plan:
    step = "cordon" if order.verb == "drain" else "uncordon"
    return _plan_call(client, "POST", kpanda_path(node.ref["cluster"], "nodes", node.ref["node"], step))


def check_node(order: Order, node: NodeReport | None) -> Evidence:
    if node is None:
        return Evidence(None, "Kpanda does not list the node.")
    done = node.ref["cordoned"] == (order.verb == "drain")
    return Evidence(done or None, "It is cordoned." if node.ref["cordoned"] else "It is not cordoned.", nodes=[node])


# Quotas


def quota_abilities(quota: QuotaReport) -> dict[str, Ability]:
    if "workspace" not in quota.ref:  # a file storage
        return {}
    total = Param("quota", "integer", "Quota", "The new total, in Hydra's own unit.", max(0, quota.ref["quota"]))
    unlimited = Param("unlimited", "flag", "Unlimited", "The total then does not apply.", quota.unlimited)
    choices = tuple((cycle, f"Each {cycle}") for cycle in CYCLES.values())
    cycle = Param("cycle", "choice", "Refresh cycle", initial=quota.ref["cycle"] or None, choices=choices)
    return {
        "set_quota": Ability(
            consequence="This replaces the workspace's quota. Hydra does not publish its unit, which may be money.",
            params=(total, unlimited),
        ),
        "set_cycle": Ability(consequence="This changes how often the workspace's quota is refreshed.", params=(cycle,)),
    }


def _read_quota(hydra: Installation, quota: QuotaReport) -> QuotaReport:
    records = read_quotas(hydra, quota.ref["workspace"])
    if not records.items:
        raise ProviderError(Cause.NOT_FOUND, next(iter(records.notices), "Hydra no longer lists this quota."))
    return records.items[0]


def plan_quota(hydra: Installation, order: Order, quota: QuotaReport) -> Plan:
    path = f"{QUOTAS_PATH}/{_read_quota(hydra, quota).ref['workspace']}"
    body: dict[str, Any]
    expect: dict[str, Any]
    if order.verb == "set_cycle":
        expect = {"cycle": order.params["cycle"]}
        path, body = f"{path}/refresh-cycle", {"refreshCycle": f"REFRESH_CYCLE_{expect['cycle'].upper()}"}
    else:
        total, unlimited = order.params["quota"], bool(order.params.get("unlimited"))
        expect = {"unlimited": True} if unlimited else {"unlimited": False, "quota": total}
        body = {"quota": str(total), "unlimitedQuota": unlimited}

    def send() -> str:
        hydra.quoting_client.call("PUT", path, json=body)
        return "Accepted."

    return Plan(send, expect)


def check_quota(hydra: Installation, order: Order, quota: QuotaReport, expect: Mapping[str, Any]) -> Evidence:
    fresh = _read_quota(hydra, quota)
    if order.verb == "set_cycle":
        message = f"It is refreshed {fresh.window}." if fresh.window else "It has no refresh cycle."
    else:
        message = "The quota is unlimited." if fresh.unlimited else f"The quota is {fresh.ref['quota']:,}."
    done = all(fresh.ref[name] == value for name, value in expect.items())
    return Evidence(done or None, message, quotas=[fresh])
