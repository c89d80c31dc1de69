"""Jobs, pods, nodes and events as the API server gives them."""

from typing import Any

from dashboard.demo.protocols.exchange import iso
from dashboard.demo.simulation.hardware import CPUS_PER_GPU, MEMORY_MIB_PER_GPU, Node, Platform
from dashboard.demo.simulation.starts import image, steps
from dashboard.demo.simulation.work import End, Job, Role, stable_uuid

Object = dict[str, Any]

GPU = "nvidia.com/gpu"
PRODUCT = f"{GPU}.product"
CONTROLLER = "batch.kubernetes.io/controller-uid"
CORDON_REASON = "gpudeck/cordon-reason"
TERMINATING_FOR = 90  # seconds for which a deleted pod is still listed
EVENTS_LAST = 3600
_TEMPLATE_HASH = "6d9f7c5b8"
_EXITS = {End.COMPLETED: (0, "Completed"), End.FAILED: (1, "Error"), End.OUT_OF_MEMORY: (137, "OOMKilled")}


def is_batch(job: Job) -> bool:
    return job.platform is Platform.KUBERNETES and job.role is not Role.SERVICE


def has_pod(job: Job, now: int) -> bool:
    if not job.ended:
        return True
    if is_batch(job):
        return job.end in _EXITS  # a deadline or a suspension deletes it
    return now - job.ended < TERMINATING_FOR


def job_version(job: Job) -> str:
    return str(job.id + job.started + job.ended + (job.limit or 0))


def _condition(name: str, at: int, status: str = "True", **more: str) -> Object:
    return {"type": name, "status": status, "lastTransitionTime": iso(at), **more}


def _meta(job: Job, name: str, of: str) -> Object:
    return {"name": name, "namespace": job.namespace, "uid": job.uid(of), "creationTimestamp": iso(job.submitted)}


def _pod_spec(job: Job) -> Object:
    requests = {GPU: str(job.gpus), "cpu": str(job.gpus * CPUS_PER_GPU // 2)}
    requests["memory"] = f"{job.gpus * MEMORY_MIB_PER_GPU // 2}Mi"
    return {
        "containers": [{"name": "main", "image": image(job), "resources": {"requests": requests, "limits": requests}}],
        "nodeSelector": {PRODUCT: job.pool.product.replace(" ", "-")},
        "restartPolicy": "Always" if job.role is Role.SERVICE else "Never",
    }


def job_object(job: Job) -> Object:
    conditions = []
    if job.end is End.COMPLETED:
        conditions = [_condition("Complete", job.ended)]
    elif job.end is End.CANCELLED:
        conditions = [_condition("Suspended", job.ended, reason="JobSuspended")]
    elif job.end:
        reason = "DeadlineExceeded" if job.end is End.TIMEOUT else "BackoffLimitExceeded"
        conditions = [_condition("Failed", job.ended, reason=reason)]
    labels = {"owner": job.person.name}
    notes = {"labels": labels | job.labels, "annotations": job.annotations, "resourceVersion": job_version(job)}
    return {
        "metadata": _meta(job, job.kubernetes_name, "job") | notes,
        "spec": {
            "backoffLimit": 0,
            "completions": 1,
            "suspend": job.end is End.CANCELLED,
            "activeDeadlineSeconds": job.limit and job.limit * 60,
            "selector": {"matchLabels": {CONTROLLER: job.uid("job")}},
            "template": {"metadata": {"labels": labels | {"app": job.name}}, "spec": _pod_spec(job)},
        },
        "status": {
            "startTime": iso(job.submitted),
            "succeeded": int(job.end is End.COMPLETED),
            "failed": int(job.end not in (None, End.COMPLETED, End.CANCELLED)),
            "conditions": conditions,
        },
    }


def pod_object(job: Job, now: int) -> Object:
    meta = _meta(job, job.pod_name, "pod") | {"labels": {"owner": job.person.name}}
    if job.platform is Platform.HUB:
        meta["annotations"] = {"hub.jupyter.org/username": job.person.name, "hub.jupyter.org/servername": job.name}
    else:
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job.kubernetes_name}
        if job.role is Role.SERVICE:
            owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": f"{job.name}-{_TEMPLATE_HASH}"}
        meta["labels"] |= {CONTROLLER: job.uid("job")} if is_batch(job) else {"pod-template-hash": _TEMPLATE_HASH}
        meta["ownerReferences"] = [{**owner, "uid": job.uid("job"), "controller": True}]
    if job.ended and not is_batch(job):
        meta["deletionTimestamp"] = iso(job.ended)
    placed = {"nodeName": job.slots[0][0].name} if job.started else {}
    return {"metadata": meta, "spec": _pod_spec(job) | placed, "status": _pod_status(job, now)}


def _pod_status(job: Job, now: int) -> Object:
    if not job.started:
        message = steps(job, max(now, job.submitted))[0].message
        refused = _condition("PodScheduled", job.submitted, "False", reason="Unschedulable", message=message)
        return {"phase": "Failed" if job.ended else "Pending", "conditions": [refused]}
    state: Object
    if job.end:
        code, reason = _EXITS.get(job.end, (143, "Error"))
        times = {"startedAt": iso(min(job.ready, job.ended)), "finishedAt": iso(job.ended)}
        phase, state = "Failed" if code else "Succeeded", {"terminated": {"exitCode": code, "reason": reason, **times}}
    elif job.is_working(now):
        phase, state = "Running", {"running": {"startedAt": iso(job.ready)}}
    else:
        phase, state = "Pending", {"waiting": {"reason": "ContainerCreating"}}
    return {
        "phase": phase,
        "startTime": iso(job.started),
        "conditions": [_condition("PodScheduled", job.started)],
        "containerStatuses": [{"name": "main", "restartCount": 0, "state": state}],
    }


def event_objects(job: Job, now: int) -> list[Object]:
    return [
        {
            "involvedObject": {"kind": "Pod", "name": job.pod_name, "uid": job.uid("pod")},
            "reason": step.reason,
            "message": step.message,
            "type": "Warning" if step.warning else "Normal",
            "firstTimestamp": iso(step.at),
            "lastTimestamp": iso(step.at),
        }
        for step in steps(job, now)
        if now - step.at < EVENTS_LAST
    ]


def node_object(node: Node, since: int) -> Object:
    room = {GPU: str(node.size), "cpu": str(node.size * CPUS_PER_GPU), "pods": "110"}
    room["memory"] = f"{node.size * MEMORY_MIB_PER_GPU}Mi"
    labels = {PRODUCT: node.pool.product.replace(" ", "-"), f"{GPU}.count": str(node.size)}
    meta: Object = {"name": node.name, "uid": stable_uuid(node.name), "resourceVersion": str(node.version)}
    meta |= {"creationTimestamp": iso(since), "labels": labels | {f"{GPU}.memory": str(node.pool.memory_mib)}}
    if node.drained_at:
        written: Object = {"f:spec": {"f:unschedulable": {}}}
        meta["managedFields"] = [{"manager": node.drained_by, "time": iso(node.drained_at), "fieldsV1": written}]
        meta["annotations"] = {CORDON_REASON: node.reason}
    status = {"capacity": room, "allocatable": room, "conditions": [_condition("Ready", since)]}
    return {
        "metadata": meta,
        "spec": {"unschedulable": bool(node.drained_at)},
        "status": status | {"nodeInfo": {"kubeletVersion": "v1.34.1"}},
    }


def quota_object(namespace: str, limit: int, used: int, since: int) -> Object:
    meta = {"name": "gpus", "namespace": namespace, "uid": stable_uuid(namespace), "creationTimestamp": iso(since)}
    hard = {f"requests.{GPU}": str(limit)}
    return {"metadata": meta, "spec": {"hard": hard}, "status": {"hard": hard, "used": {f"requests.{GPU}": str(used)}}}
