"""A Kubernetes API server with just enough of a Job controller. The real one is in tests/lab."""

import re

from tests.standins.base import StandIn
from tests.support import kube_objects as make
from tests.support.kube_objects import GPU

ROUTE = re.compile(r"/(api/v1|apis/batch/v1)(?:/namespaces/([^/]+))?/([a-z]+)(?:/([^/]+)(/log|/status)?)?")
VERBS = {"GET": "get", "POST": "create", "PATCH": "patch", "DELETE": "delete"}


def refusal(code, reason, message, **more):
    return code, {"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": message, **more}


def invalid(field):
    message = f'Job.batch is invalid: {field}: Invalid value: {{"Env":[{{"Value":"PLANTED-echo"}}]}}'
    return refusal(422, "Invalid", message, details={"causes": [{"field": field, "message": message}]})


def merge(target, patch):
    for name, value in patch.items():
        if isinstance(value, dict):
            merge(target.setdefault(name, {}), value)
        elif value is None:
            target.pop(name, None)
        else:
            target[name] = value


def selected(item, request):
    for term in filter(None, request.param("labelSelector", "").split(",")):
        name, value = term.split("=")
        if item["metadata"]["labels"].get(name) != value:
            return False
    for term in filter(None, request.param("fieldSelector", "").split(",")):
        part, name, negated, value = re.fullmatch(r"(\w+)\.(\w+)(!?)=(.*)", term).groups()
        if (item[part].get(name, "") == value) == bool(negated):
            return False
    return True


class Kubernetes(StandIn):
    kind = "kubernetes"

    def __init__(self):
        self.token = "a-service-account-token"
        self.denied = set()  # (right, namespace); the namespace "*" is all, and "" is only the cluster scope
        self.endless = False
        self.log = "epoch 1\nepoch 2\n"
        self.jobs, self.pods, self.events, self.namespaces = [], [], [], []
        self.nodes = [make.node("gpu01", {GPU: "4"}, {"gpu.product": "NVIDIA-A100-SXM4-80GB", "gpu.count": "4"})]
        self.resourcequotas = [make.quota("vision", {f"requests.{GPU}": "8"}, {f"requests.{GPU}": "3"})]
        self.train, self.train_pod = self.run("train", gpus=2, activeDeadlineSeconds=7200)
        self.shell = self.add_pod("shell", labels={"owner": "bob"})
        self.events.append(make.event(self.shell, "Unhealthy", "Probe failed: KEY=PLANTED-probe", warning=True))
        super().__init__()

    def run(self, name, age=600, **more):
        self.jobs.append(make.job(name, age=age, **more))
        self.pods.append(make.pod_of(self.jobs[-1], age=age))
        return self.jobs[-1], self.pods[-1]

    def add_pod(self, *args, **more):
        self.pods.append(make.pod(*args, **more))
        return self.pods[-1]

    @property
    def writes(self):
        return [request for request in super().writes if not request.path.endswith("reviews")]

    def settings(self, **more):
        return {"url": self.url, "token": "a-service-account-token", **more}

    def allows(self, right, namespace):
        return not any(
            denied == right and (where in ("*", namespace) or not namespace) for denied, where in self.denied
        )

    def answer(self, request):
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            return refusal(401, "Unauthorized", "Unauthorized")
        if request.path == "/version":
            return 200, {"gitVersion": "v1.34.3"}
        if (request.method, request.path) == ("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"):
            asked = request.json["spec"]["resourceAttributes"]
            right = f"{asked['verb']} {asked['resource']}/{asked['subresource']}".rstrip("/")
            known = (asked["group"] == "batch") == (asked["resource"] == "jobs")
            return 201, {"status": {"allowed": known and self.allows(right, asked["namespace"])}}
        group, namespace, resource, name, part = (ROUTE.fullmatch(request.path) or re.match("()" * 5, "")).groups("")
        offered = ("jobs",) if "batch" in group else ("pods", "nodes", "events", "namespaces", "resourcequotas")
        if resource not in offered or (name and bool(namespace) == (resource == "nodes")):
            return refusal(404, "NotFound", "the server could not find the requested resource")
        verb = "list" if request.method == "GET" and not name else VERBS[request.method]
        if not self.allows(f"{verb} {resource}{part}", namespace):
            message = f'{resource} is forbidden: User "gpudeck" cannot {verb} resource "{resource}" in API group ""'
            return refusal(403, "Forbidden", message)
        items = [item for item in getattr(self, resource) if namespace in ("", item["metadata"].get("namespace"))]
        if not name:
            return self.page(items, request) if verb == "list" else self.create(items, namespace, request)
        item = next((item for item in items if item["metadata"]["name"] == name), None)
        if item is None:
            return refusal(404, "NotFound", f'{resource} "{name}" not found')
        if verb == "get":
            return self.read_log(item, request) if part == "/log" else (200, item)
        return self.patch(item, request) if verb == "patch" else self.delete(getattr(self, resource), item, request)

    def page(self, items, request):
        items = [item for item in items if selected(item, request)]
        start = int(request.param("continue", 0))
        end = start + int(request.param("limit", len(items)))
        more = {"continue": str(end)} if end < len(items) or self.endless else {}
        return 200, {"metadata": {"resourceVersion": "1", **more}, "items": items[start:end]}

    def read_log(self, pod, request):
        if request.param("container") not in [item["name"] for item in pod["spec"]["containers"]]:
            return refusal(400, "BadRequest", "the container is not valid for the pod")
        if pod["status"]["phase"] == "Pending":
            return refusal(400, "BadRequest", 'container "main" in pod "p" is waiting to start: ContainerCreating')
        lines = ("the crash\n" if request.param("previous") else self.log).splitlines(keepends=True)
        return 200, "".join(lines[-int(request.param("tailLines", 0)) :]).encode()

    def create(self, items, namespace, request):
        name, spec = request.json["metadata"]["name"], request.json["spec"]
        if "selector" in spec or "controller-uid" in spec["template"]["metadata"]["labels"]:
            return invalid("spec.selector")
        if name in [item["metadata"]["name"] for item in items]:
            return refusal(409, "AlreadyExists", f'jobs.batch "{name}" already exists')
        job = make.job(name, namespace=namespace, age=0)
        merge(job, request.json)
        if not request.param("dryRun"):
            self.jobs.append(job)
            self.pods.append(make.pod_of(job, age=0))
        return 201, job

    def patch(self, item, request):
        if request.headers.get("Content-Type") != "application/merge-patch+json":
            return refusal(415, "UnsupportedMediaType", "the body of the request was in an unknown format")
        given, meta = request.json.get("metadata", {}), item["metadata"]
        if given.get("resourceVersion", meta["resourceVersion"]) != meta["resourceVersion"]:
            return refusal(409, "Conflict", "the object has been modified")
        if given.get("uid", meta["uid"]) != meta["uid"]:
            return invalid("metadata.uid")
        was_suspended = item["spec"].get("suspend", False)
        merge(item, request.json)
        meta["resourceVersion"] += "0"
        if item["spec"].get("suspend", False) != was_suspended:
            written = {"f:spec": {"f:suspend": {}}}
            meta["managedFields"] = [{"manager": request.param("fieldManager"), "fieldsV1": written}]
            item["status"]["conditions"] = [make.condition("Suspended", "False")]
            if was_suspended:
                self.pods.append(make.pod_of(item, "resumed", node=None, age=0))
        if item["spec"].get("suspend"):
            item["status"]["conditions"] = [make.condition("Suspended")]
            self.drop_pods_of(item)
        if item["spec"].get("unschedulable"):
            written = {"f:spec": {"f:unschedulable": {}}}
            meta["managedFields"] = [{"manager": request.param("fieldManager"), "fieldsV1": written}]
        return 200, item

    def delete(self, items, item, request):
        options, uid = request.json or {}, item["metadata"]["uid"]
        if options.get("preconditions", {}).get("uid", uid) != uid:
            return refusal(409, "Conflict", "Precondition failed")
        items.remove(item)
        if options.get("propagationPolicy") == "Background":
            self.drop_pods_of(item)
        return 200, item

    def drop_pods_of(self, job):
        owners = make.owner("Job", job["metadata"]["name"], "batch/v1", job["metadata"]["uid"])
        self.pods = [pod for pod in self.pods if pod["metadata"].get("ownerReferences") != owners]

    def revoke(self):
        self.token = "another"

    def clear(self):
        self.jobs, self.pods = [], []

    def crowd(self):
        return [self.add_pod(f"crowd-{number}", node=None)["metadata"]["uid"] for number in range(501)]

    def is_later_page(self, request):
        return "continue" in request.query

    def page_forever(self):
        self.endless = True

    def add_novelties(self):
        for item in self.jobs + self.pods + self.nodes:
            item["spec"]["novelty"] = {"since": [2]}
            item["status"].setdefault("conditions", []).append(make.condition("Novel"))
        self.train_pod["status"]["phase"] = "Hibernating"
        return self.train["metadata"]["uid"]

    def corrupt(self):
        self.train_pod["spec"]["containers"][0]["resources"]["limits"][GPU] = ["PLANTED-in-a-bad-record"]
        return self.train["metadata"]["uid"]
