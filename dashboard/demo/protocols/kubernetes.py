"""The Kubernetes API server, with its Jobs, pods, nodes and events."""

from collections import Counter
from dataclasses import replace
from typing import Any

from dashboard.demo.protocols import Reply, Request, iso
from dashboard.demo.simulation import logs
from dashboard.demo.simulation.hardware import (
    CPUS_PER_GPU,
    DAY,
    HISTORY_DAYS,
    MEMORY_MIB_PER_GPU,
    RACK_LABEL,
    Node,
    Platform,
)
from dashboard.demo.simulation.scheduler import World
from dashboard.demo.simulation.telemetry import image, steps
from dashboard.demo.simulation.workloads import HUB_NAMESPACE, PROJECTS, TASK_LIMIT, End, Job, Role, Sweep, stable_uuid
from fleet.providers.utils.indexes import index_list, index_ranges

Object = dict[str, Any]

GPU = "nvidia.com/gpu"
PRODUCT = f"{GPU}.product"
CONTROLLER = "batch.kubernetes.io/controller-uid"
INDEX = "batch.kubernetes.io/job-completion-index"
CORDON_REASON = "gpudeck/cordon-reason"
STOPPED = "gpudeck/stopped"
TERMINATING_FOR = 90  # seconds for which a deleted pod is still listed
EVENTS_LAST = 3600
_TEMPLATE_HASH = "6d9f7c5b8"
_EXITS = {End.COMPLETED: (0, "Completed"), End.FAILED: (1, "Error"), End.OUT_OF_MEMORY: (137, "OOMKilled")}

_PLATFORMS = (Platform.KUBERNETES, Platform.HUB)


def is_batch(job: Job) -> bool:
    return job.platform is Platform.KUBERNETES and job.role is not Role.SERVICE


def has_pod(job: Job, now: int) -> bool:
    if not job.ended:
        return not job.held and job.waits_for != TASK_LIMIT
    if is_batch(job):
        return job.end in _EXITS  # a deadline or a suspension deletes it
    return now - job.ended < TERMINATING_FOR


def tasks_of(job: Job) -> list[Job]:
    """One for each pod of its Job. The first keeps what clients write on the Job."""
    return list(job.sweep.tasks.values()) if job.sweep else [job]


def job_version(job: Job) -> str:
    return str(sum(it.id + it.started + it.ended + (it.limit or 0) + it.freed + len(it.held) for it in tasks_of(job)))


def _condition(name: str, at: int, status: str = "True", **more: str) -> Object:
    return {"type": name, "status": status, "lastTransitionTime": iso(at), **more}


def _meta(job: Job, name: str, of: str) -> Object:
    return {"name": name, "namespace": job.namespace, "uid": job.uid(of), "creationTimestamp": iso(job.submitted)}


def _pod_spec(job: Job) -> Object:
    requests = {GPU: str(job.gpus), "cpu": str(job.gpus * CPUS_PER_GPU // 2)}
    requests["memory"] = f"{job.mem_mib}Mi"
    return {
        "containers": [{"name": "main", "image": image(job), "resources": {"requests": requests, "limits": requests}}],
        "nodeSelector": {PRODUCT: job.pool.product.replace(" ", "-")},
        "restartPolicy": "Always" if job.role is Role.SERVICE else "Never",
    }


def job_object(job: Job) -> Object:
    return _indexed_job(job.sweep) if job.sweep else _plain_job(job)


def _indexed_job(sweep: Sweep) -> Object:
    """No index is tried twice, and one that fails does not stop the others."""
    tasks = list(sweep.tasks.values())
    whole, ends = replace(tasks[0], end=None, ended=0), {task.end for task in tasks}
    if None not in ends:
        whole.ended = max(task.ended for task in tasks)
        whole.end = next(
            (end for end in (End.CANCELLED, End.TIMEOUT, End.OUT_OF_MEMORY, End.FAILED) if end in ends), End.COMPLETED
        )
    done = {*sweep.skipped, *(task.task for task in tasks if task.end is End.COMPLETED)}
    failed = [task.task for task in tasks if task.end in (End.FAILED, End.OUT_OF_MEMORY)]
    found = _plain_job(whole, "FailedIndexes")
    del found["spec"]["backoffLimit"]
    count = len(done.union(sweep.tasks))
    found["spec"] |= {"completionMode": "Indexed", "completions": count, "parallelism": sweep.at_once}
    found["spec"]["backoffLimitPerIndex"] = 0
    found["status"] |= {"succeeded": len(done), "completedIndexes": index_list(done)}
    found["status"] |= {"failed": len(failed), "failedIndexes": index_list(failed)}
    return found


def _plain_job(job: Job, failure: str = "BackoffLimitExceeded") -> Object:
    conditions = []
    if job.end is End.COMPLETED:
        conditions = [_condition("Complete", job.ended)]
    elif job.end is End.CANCELLED:
        conditions = [_condition("Suspended", job.ended, reason="JobSuspended")]
    elif job.held:
        conditions = [_condition("Suspended", job.submitted, reason="JobSuspended")]
    elif job.end:
        reason = "DeadlineExceeded" if job.end is End.TIMEOUT else failure
        conditions = [_condition("Failed", job.ended, reason=reason)]
    labels = {"owner": job.person.name}
    notes: Object = {"labels": labels | job.labels, "annotations": job.annotations, "resourceVersion": job_version(job)}
    if job.held:
        notes["managedFields"] = [{"manager": job.held, "fieldsV1": {"f:spec": {"f:suspend": {}}}}]
    return {
        "metadata": _meta(job, job.kubernetes_name, "job") | notes,
        "spec": {
            "backoffLimit": 0,
            "completions": 1,
            "suspend": job.end is End.CANCELLED or bool(job.held),
            "activeDeadlineSeconds": job.limit and job.limit * 60,
            "selector": {"matchLabels": {CONTROLLER: job.uid("job")}},
            "template": {"metadata": {"labels": labels | {"app": job.name}}, "spec": _pod_spec(job)},
        },
        "status": {
            "startTime": iso(max(job.submitted, job.freed)),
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
        meta["annotations"] = {INDEX: str(job.task)} if job.sweep else {}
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
        code = job.exit_code or code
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
    labels = {PRODUCT: node.pool.product.replace(" ", "-"), f"{GPU}.count": str(node.size), RACK_LABEL: node.rack}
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


def namespace_object(name: str) -> Object:
    notes = {"kubernetes.io/description": "The hub's notebook servers"} if name == HUB_NAMESPACE else {}
    return {"metadata": {"name": name, "uid": stable_uuid("namespace", name), "annotations": notes}}


def quota_object(namespace: str, limit: int, used: int, since: int) -> Object:
    meta = {"name": "gpus", "namespace": namespace, "uid": stable_uuid(namespace), "creationTimestamp": iso(since)}
    hard = {f"requests.{GPU}": str(limit)}
    return {"metadata": meta, "spec": {"hard": hard}, "status": {"hard": hard, "used": {f"requests.{GPU}": str(used)}}}


def _failure(code: int, reason: str, message: str) -> Reply:
    return Reply({"kind": "Status", "status": "Failure", "reason": reason, "message": message, "code": code}, code)


NO_ROUTE = _failure(404, "NotFound", "the server could not find the requested resource")
CONFLICT = _failure(409, "Conflict", "the object has been modified")


class Kubernetes:
    refusal = _failure(401, "Unauthorized", "Unauthorized")

    def __init__(self, world: World) -> None:
        self.world = world
        self.since = world.scenario.epoch - HISTORY_DAYS * DAY

    def answer(self, request: Request) -> Reply:
        match request.method, *request.path:
            case "GET", "version":
                return Reply({"major": "1", "minor": "34", "gitVersion": "v1.34.1"})
            case "POST", "apis", "authorization.k8s.io", "v1", "selfsubjectaccessreviews":
                return Reply({"status": {"allowed": True}}, 201)
            case (_, "api", "v1", *path) | (_, "apis", "batch", "v1", *path):
                scoped = path[:1] == ["namespaces"] and len(path) > 1
                return self._resource(request, path[1] if scoped else "", path[2:] if scoped else path)
        return NO_ROUTE

    def _resource(self, request: Request, namespace: str, path: list[str]) -> Reply:
        match request.method, *path:
            case "GET", resource:
                return self._list(resource, namespace, request.query)
            case "POST", "jobs":
                return self._create(namespace, request.body, dry_run="dryRun" in request.query)
            case _, "nodes", name if (node := self.world.nodes.get(name)) and node.pool.platform in _PLATFORMS:
                return self._on_node(request, node)
            case "PATCH", "jobs", name, "status" if (job := self._named(namespace, name)) and job.sweep and job.held:
                return self._skip_indexes(job, job.sweep, request.body["status"]["completedIndexes"])
            case _, "jobs", name if job := self._named(namespace, name):
                return self._on_job(request, job)
            case _, "pods", name, *rest if pods := [job for job in self._pods(namespace) if job.pod_name == name]:
                return self._on_pod(request, pods[-1], rest)
            case _, resource, name, *_:
                return _failure(404, "NotFound", f'{resource} "{name}" not found')
        return NO_ROUTE

    def _jobs(self, namespace: str) -> list[Job]:
        return [job for job in self.world.jobs_of(*_PLATFORMS) if namespace in ("", job.namespace)]

    def _pods(self, namespace: str) -> list[Job]:
        return [job for job in self._jobs(namespace) if has_pod(job, self.world.now)]

    def _batch(self, namespace: str) -> list[Job]:
        """One for each Job."""
        jobs = (job for job in self._jobs(namespace) if is_batch(job))
        return list(dict.fromkeys(tasks_of(job)[0] for job in jobs))

    def _named(self, namespace: str, name: str) -> Job | None:
        return next((job for job in self._batch(namespace) if job.kubernetes_name == name), None)

    def _list(self, resource: str, namespace: str, query: dict[str, str]) -> Reply:
        """In one page, as a server may."""
        now, fields = self.world.now, query.get("fieldSelector", "")
        label, _, value = query.get("labelSelector", "").partition("=")
        match resource:
            case "nodes":
                items = [node_object(node, self.since) for node in self.world.nodes_of(*_PLATFORMS)]
            case "jobs":
                jobs = [job for job in self._batch(namespace) if not label or job.labels.get(label) == value]
                items = [job_object(job) for job in jobs]
            case "pods":
                jobs = [job for job in self._pods(namespace) if not label or job.uid("job") == value]
                items = [pod_object(job, now) for job in jobs if _has_fields(job, fields)]
            case "events":
                uid = fields.partition("=")[2]
                jobs = [job for job in self._jobs(namespace) if not uid or job.uid("pod") == uid]
                jobs = [job for job in jobs if job.waits_for != TASK_LIMIT]
                items = [event for job in jobs for event in event_objects(job, now)]
            case "namespaces":
                items = [namespace_object(name) for name in (*PROJECTS, HUB_NAMESPACE, "default", "kube-system")]
            case "resourcequotas":
                items = [quota for quota in self._quotas() if namespace in ("", quota["metadata"]["namespace"])]
            case _:
                return NO_ROUTE
        return Reply({"kind": "List", "metadata": {}, "items": items})

    def _quotas(self) -> list[Object]:
        """Too generous to hold anyone back."""
        used: Counter[str] = Counter()
        for job in self._jobs(""):
            used[job.namespace] += 0 if job.ended or job.waits_for == TASK_LIMIT else job.gpus
        limit = sum(node.size for node in self.world.nodes_of(*_PLATFORMS))
        return [quota_object(name, limit, used[name], self.since) for name in (*PROJECTS, HUB_NAMESPACE)]

    def _on_node(self, request: Request, node: Node) -> Reply:
        if request.method == "PATCH":
            meta = request.body.get("metadata", {})
            if meta.get("resourceVersion", str(node.version)) != str(node.version):
                return CONFLICT
            if request.body["spec"]["unschedulable"]:
                reason = meta.get("annotations", {}).get(CORDON_REASON) or ""
                node.drain(self.world.now, reason, request.query.get("fieldManager", "kubectl"))
            else:
                node.resume()
        elif request.method != "GET":
            return NO_ROUTE
        return Reply(node_object(node, self.since))

    def _on_job(self, request: Request, job: Job) -> Reply:
        if request.method == "PATCH":
            meta, spec = request.body.get("metadata", {}), request.body.get("spec", {})
            present = {"uid": job.uid("job"), "resourceVersion": job_version(job)}
            if any(meta.get(name, value) != value for name, value in present.items()):
                return CONFLICT
            annotations = job.annotations | meta.get("annotations", {})
            job.annotations = {name: value for name, value in annotations.items() if value is not None}
            for task in tasks_of(job) if "activeDeadlineSeconds" in spec else ():
                self.world.set_limit(task, max(1, spec["activeDeadlineSeconds"] // 60))
            if "suspend" in spec:
                self._suspend(job, spec["suspend"], request.query.get("fieldManager", "kubectl"))
        elif request.method != "GET":
            return NO_ROUTE
        return Reply(job_object(job))

    def _suspend(self, job: Job, suspend: bool, manager: str) -> None:
        stops = STOPPED in job.annotations or any(task.started for task in tasks_of(job))
        for task in (task for task in tasks_of(job) if not task.ended):
            if not suspend:
                self.world.release(task)
            elif stops:
                self.world.finish(task, End.CANCELLED)
            else:
                self.world.hold(task, manager)
        if not suspend:
            self.world.schedule()  # or every index would have a pod until the next second

    def _skip_indexes(self, job: Job, sweep: Sweep, done: str) -> Reply:
        for index in (index for span in index_ranges(done) for index in span if index in sweep.tasks):
            sweep.skipped[index] = sweep.tasks.pop(index)
            self.world.withdraw(sweep.skipped[index])
        return Reply(job_object(job))

    def _on_pod(self, request: Request, job: Job, rest: list[str]) -> Reply:
        now = self.world.now
        match request.method, *rest:
            case "GET", "log" if job.started and job.ready <= now:
                return Reply(logs.log(job, now))
            case "GET", "log":
                return _failure(400, "BadRequest", f"{job.pod_name} is waiting to start: ContainerCreating")
            case ("DELETE",) if not is_batch(job):
                if (request.body or {}).get("preconditions", {}).get("uid", job.uid("pod")) != job.uid("pod"):
                    return CONFLICT
                if not job.ended:
                    self.world.finish(job, End.CANCELLED)
                return Reply(pod_object(job, now))
            case ("GET",):
                return Reply(pod_object(job, now))
        return NO_ROUTE

    def _create(self, namespace: str, given: Object, *, dry_run: bool) -> Reply:
        """Only a copy of a Job that it has: nothing else says what the new one would do."""
        meta, template = given["metadata"], given["spec"]["template"]
        if self._named(namespace, meta["name"]):
            return _failure(409, "AlreadyExists", f'jobs.batch "{meta["name"]}" already exists')
        affinity = template["spec"].pop("affinity", None)
        original = next((it for it in self._batch(namespace) if job_object(it)["spec"]["template"] == template), None)
        if original is None:
            return _failure(422, "Invalid", "the simulated cluster runs only copies of its own Jobs")
        every = [*tasks_of(original), *(original.sweep.skipped.values() if original.sweep else ())]
        tasks = [task.again(self.world.now) for task in sorted(every, key=lambda task: task.task)]
        sweep = original.sweep and Sweep(self.world.next_id, original.sweep.at_once, {it.task: it for it in tasks})
        for job in tasks:
            job.object_name, job.labels, job.annotations = (
                meta["name"],
                meta.get("labels", {}),
                meta.get("annotations", {}),
            )
            job.limit, job.sweep = max(1, given["spec"]["activeDeadlineSeconds"] // 60), sweep
            job.excluded |= _left_out(affinity)
            job.held = "gpudeck" if given["spec"].get("suspend") else ""
        for job in () if dry_run else reversed(tasks):
            self.world.submit(job, first=True)
        return Reply(job_object(tasks[0]), 201)


def _left_out(affinity: Object | None) -> set[str]:
    if not affinity:
        return set()
    terms = affinity["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    return {name for term in terms for condition in term["matchFields"] for name in condition["values"]}


def _has_fields(job: Job, selector: str) -> bool:
    node = job.slots[0][0].name if job.started else ""
    phase = "Succeeded" if job.end is End.COMPLETED else "Failed" if job.end else "Live"
    values = {"spec.nodeName": node, "status.phase": phase}
    for term in filter(None, selector.split(",")):
        name, _, value = term.partition("=")
        if (values[name.removesuffix("!")] == value) == name.endswith("!"):
            return False
    return True
