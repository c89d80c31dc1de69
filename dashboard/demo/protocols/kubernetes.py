"""The Kubernetes API server."""

from collections import Counter

from dashboard.demo.protocols import kubernetes_objects as objects
from dashboard.demo.protocols.exchange import Reply, Request
from dashboard.demo.protocols.kubernetes_objects import Object
from dashboard.demo.simulation import training
from dashboard.demo.simulation.hardware import Node, Platform
from dashboard.demo.simulation.people import PROJECTS
from dashboard.demo.simulation.scenario import DAY, HISTORY_DAYS
from dashboard.demo.simulation.work import HUB_NAMESPACE, End, Job
from dashboard.demo.simulation.world import World

_OURS = (Platform.KUBERNETES, Platform.HUB)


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
                scoped = path[:1] == ["namespaces"]
                return self._resource(request, path[1] if scoped else "", path[2:] if scoped else path)
        return NO_ROUTE

    def _resource(self, request: Request, namespace: str, path: list[str]) -> Reply:
        match request.method, *path:
            case "GET", resource:
                return self._list(resource, namespace, request.query)
            case "POST", "jobs":
                return self._create(namespace, request.body, dry_run="dryRun" in request.query)
            case _, "nodes", name if (node := self.world.nodes.get(name)) and node.pool.platform in _OURS:
                return self._on_node(request, node)
            case _, "jobs", name if job := self._named(namespace, name):
                return self._on_job(request, job)
            case _, "pods", name, *rest if pods := [job for job in self._pods(namespace) if job.pod_name == name]:
                return self._on_pod(request, pods[-1], rest)
            case _, resource, name, *_:
                return _failure(404, "NotFound", f'{resource} "{name}" not found')
        return NO_ROUTE

    def _jobs(self, namespace: str) -> list[Job]:
        return [job for job in self.world.jobs_of(*_OURS) if namespace in ("", job.namespace)]

    def _pods(self, namespace: str) -> list[Job]:
        return [job for job in self._jobs(namespace) if objects.has_pod(job, self.world.now)]

    def _named(self, namespace: str, name: str) -> Job | None:
        batch = (job for job in self._jobs(namespace) if objects.is_batch(job))
        return next((job for job in batch if job.kubernetes_name == name), None)

    def _list(self, resource: str, namespace: str, query: dict[str, str]) -> Reply:
        """In one page, as a server may."""
        now, fields = self.world.now, query.get("fieldSelector", "")
        label, _, value = query.get("labelSelector", "").partition("=")
        match resource:
            case "nodes":
                items = [objects.node_object(node, self.since) for node in self.world.nodes_of(*_OURS)]
            case "jobs":
                jobs = [job for job in self._jobs(namespace) if not label or job.labels.get(label) == value]
                items = [objects.job_object(job) for job in jobs if objects.is_batch(job)]
            case "pods":
                jobs = [job for job in self._pods(namespace) if not label or job.uid("job") == value]
                items = [objects.pod_object(job, now) for job in jobs if _has_fields(job, fields)]
            case "events":
                uid = fields.partition("=")[2]
                jobs = [job for job in self._jobs(namespace) if not uid or job.uid("pod") == uid]
                items = [event for job in jobs for event in objects.event_objects(job, now)]
            case "resourcequotas":
                items = [quota for quota in self._quotas() if namespace in ("", quota["metadata"]["namespace"])]
            case _:
                return NO_ROUTE
        return Reply({"kind": "List", "metadata": {}, "items": items})

    def _quotas(self) -> list[Object]:
        """Too generous to hold anyone back."""
        used: Counter[str] = Counter()
        for job in self._jobs(""):
            used[job.namespace] += 0 if job.ended else job.gpus
        limit = sum(node.size for node in self.world.nodes_of(*_OURS))
        return [objects.quota_object(name, limit, used[name], self.since) for name in (*PROJECTS, HUB_NAMESPACE)]

    def _on_node(self, request: Request, node: Node) -> Reply:
        if request.method == "PATCH":
            meta = request.body.get("metadata", {})
            if meta.get("resourceVersion", str(node.version)) != str(node.version):
                return CONFLICT
            if request.body["spec"]["unschedulable"]:
                reason = meta.get("annotations", {}).get(objects.CORDON_REASON) or ""
                node.drain(self.world.now, reason, request.query.get("fieldManager", "kubectl"))
            else:
                node.resume()
        elif request.method != "GET":
            return NO_ROUTE
        return Reply(objects.node_object(node, self.since))

    def _on_job(self, request: Request, job: Job) -> Reply:
        if request.method == "PATCH":
            meta, spec = request.body.get("metadata", {}), request.body.get("spec", {})
            present = {"uid": job.uid("job"), "resourceVersion": objects.job_version(job)}
            if any(meta.get(name, value) != value for name, value in present.items()):
                return CONFLICT
            job.annotations |= meta.get("annotations", {})
            if "activeDeadlineSeconds" in spec:
                self.world.set_limit(job, max(1, spec["activeDeadlineSeconds"] // 60))
            if spec.get("suspend") and not job.ended:
                self.world.finish(job, End.CANCELLED)
        elif request.method != "GET":
            return NO_ROUTE
        return Reply(objects.job_object(job))

    def _on_pod(self, request: Request, job: Job, rest: list[str]) -> Reply:
        now = self.world.now
        match request.method, *rest:
            case "GET", "log" if job.started and job.ready <= now:
                return Reply(training.log(job, now))
            case "GET", "log":
                return _failure(400, "BadRequest", f"{job.pod_name} is waiting to start: ContainerCreating")
            case ("DELETE",) if not objects.is_batch(job):
                if (request.body or {}).get("preconditions", {}).get("uid", job.uid("pod")) != job.uid("pod"):
                    return CONFLICT
                if not job.ended:
                    self.world.finish(job, End.CANCELLED)
                return Reply(objects.pod_object(job, now))
            case ("GET",):
                return Reply(objects.pod_object(job, now))
        return NO_ROUTE

    def _create(self, namespace: str, given: Object, *, dry_run: bool) -> Reply:
        """Only a copy of a Job that it has: nothing else says what the new one would do."""
        meta, template = given["metadata"], given["spec"]["template"]
        if self._named(namespace, meta["name"]):
            return _failure(409, "AlreadyExists", f'jobs.batch "{meta["name"]}" already exists')
        batch = (job for job in self._jobs(namespace) if objects.is_batch(job))
        original = next((job for job in batch if objects.job_object(job)["spec"]["template"] == template), None)
        if original is None:
            return _failure(422, "Invalid", "the simulated cluster runs only copies of its own Jobs")
        job = original.again(self.world.now)
        job.object_name, job.labels, job.annotations = meta["name"], meta.get("labels", {}), meta.get("annotations", {})
        job.limit = max(1, given["spec"]["activeDeadlineSeconds"] // 60)
        if not dry_run:
            self.world.submit(job, first=True)
        return Reply(objects.job_object(job), 201)


def _has_fields(job: Job, selector: str) -> bool:
    node = job.slots[0][0].name if job.started else ""
    phase = "Succeeded" if job.end is End.COMPLETED else "Failed" if job.end else "Live"
    values = {"spec.nodeName": node, "status.phase": phase}
    for term in filter(None, selector.split(",")):
        name, _, value = term.partition("=")
        if (values[name.removesuffix("!")] == value) == name.endswith("!"):
            return False
    return True
