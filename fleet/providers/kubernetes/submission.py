"""A person's namespaces and their quotas, and the part of a pod's spec that asks for GPUs."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fleet.providers.reports import QuotaReport
from fleet.providers.submission import Access, GpuLimit, GpuRequest, Snippet, SubmissionRules


class KubernetesRules(SubmissionRules):
    def __init__(self, facts: Mapping[str, Any], quotas: Iterable[QuotaReport]) -> None:
        self._models: dict[str, dict[str, Any]] = facts.get("models", {})
        self._quotas = defaultdict(list)
        for quota in quotas:
            self._quotas[quota.subject].append(quota)

    def access(self, user: str, partition: str, projects: Sequence[str]) -> list[Access]:
        """Only its owner can ask the cluster where a person may create pods, so this goes by where they have."""
        return [self._in_namespace(name) for name in projects]

    def _in_namespace(self, namespace: str) -> Access:
        limits, doubt = [], ""
        for quota in self._quotas.get(namespace, ()):
            resource = quota.key.partition("/requests.")[2]
            models = [model for model, how in self._models.items() if resource in how["resources"]]
            if models and quota.ref.get("scoped"):
                doubt = f"Namespace {namespace} has a quota for only some pods, which may include yours."
                continue
            title = f"{quota.title}, for namespace {namespace}"
            limits += [
                GpuLimit(title, quota.limit, quota.used, model)
                for model in models
                if resource == self._models[model]["resources"][0]  # the one that the snippet asks for
            ]
        return Access(project=namespace, doubt=doubt, limits=tuple(limits))

    def snippet(self, request: GpuRequest) -> Snippet | None:
        if not (how := self._models.get(request.model.lower())):
            return None
        pods, (resource, *others) = request.gpus // request.gpus_per_node, how["resources"]
        where = f", in namespace {_quoted(request.access.project)}" if request.access.project else ""
        lines = [f"# The spec of {'a pod' if pods == 1 else f'each of {pods} pods'}{where}"]
        if request.minutes:
            lines.append(f"activeDeadlineSeconds: {60 * request.minutes}")
        if len(how["labels"]) == 1:
            lines += ["nodeSelector:", "  {}: {}".format(*map(_quoted, how["labels"][0]))]
        elif how["labels"]:
            terms = [
                {"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}
                for key, value in how["labels"]
            ]
            required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
            lines.append(f"affinity: {json.dumps({'nodeAffinity': required})}")
        if how["taints"]:
            lines += ["tolerations:", *(f"  - {{key: {_quoted(key)}, operator: Exists}}" for key in how["taints"])]
        notes = [how["part"] and f"each is a {how['part']}", others and f"or {', '.join(map(_quoted, others))}"]
        note = "; ".join(filter(None, notes))
        lines += ["containers:", "  - name: main", "    image: YOUR_IMAGE", "    resources:", "      limits:"]
        lines.append(f"        {_quoted(resource)}: {request.gpus_per_node}" + (note and f"  # {note}"))
        return Snippet("Kubernetes resources", "\n".join(lines))


def _quoted(text: str) -> str:
    return json.dumps(text)  # which is YAML too
