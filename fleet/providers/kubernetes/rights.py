"""What the token may do: asked of the server, and kept in the facts for the buttons."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec

from fleet.providers.kubernetes.cluster import Cluster, read_in_parallel

REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
IN_NAMESPACES = ("patch jobs", "delete jobs", "create jobs", "delete pods", "get pods/log")
CORDON = "patch nodes"
NEW_PER_POLL = 25  # namespaces, so that the job list is never held up for long


class _Verdict(msgspec.Struct):
    allowed: bool


class _Review(msgspec.Struct):
    status: _Verdict


def is_allowed(cluster: Cluster, right: str, namespace: str = "") -> bool:
    verb, _, target = right.partition(" ")
    resource, _, subresource = target.partition("/")
    about = {"verb": verb, "group": "batch" if resource == "jobs" else "", "resource": resource}
    spec = {"resourceAttributes": {**about, "subresource": subresource, "namespace": namespace}}
    return cluster.api.decode(cluster.api.call("POST", REVIEWS, json={"spec": spec}), _Review).status.allowed


def ask(cluster: Cluster, rights: Iterable[str], namespaces: Collection[str]) -> dict[str, list[str]]:
    questions = [(right, namespace) for right in rights for namespace in namespaces]
    granted: dict[str, list[str]] = {namespace: [] for namespace in namespaces}
    answers = read_in_parallel(lambda question: is_allowed(cluster, *question), questions)
    for (right, namespace), allowed in zip(questions, answers, strict=True):
        granted[namespace] += [right] if allowed else []
    return granted


def refresh(cluster: Cluster) -> None:
    _learn_cluster(cluster)
    if known := cluster.facts.get("namespace_rights"):
        cluster.facts["namespace_rights"] = _in_namespaces(cluster, known)


def cover(cluster: Cluster, namespaces: Collection[str]) -> None:
    """Asks about the namespaces that are new, and forgets those that have no GPU job any more."""
    if "rights" not in cluster.facts:
        _learn_cluster(cluster)
    known = {name: rights for name, rights in cluster.facts.get("namespace_rights", {}).items() if name in namespaces}
    new = sorted(set(namespaces) - known.keys())[:NEW_PER_POLL]
    cluster.facts["namespace_rights"] = known | _in_namespaces(cluster, new)


def _learn_cluster(cluster: Cluster) -> None:
    cluster.facts["rights"] = ask(cluster, (*IN_NAMESPACES, CORDON), [""])[""]


def _in_namespaces(cluster: Cluster, namespaces: Collection[str]) -> dict[str, list[str]]:
    lacking = [right for right in IN_NAMESPACES if right not in cluster.facts["rights"]]
    return ask(cluster, lacking, namespaces) if lacking else {}


def why_not(facts: Mapping[str, Any], right: str, namespace: str = "") -> str:
    """Empty also while it is not known, since the server still has the last word."""
    if right in facts.get("rights", [right]):
        return ""
    if namespace and right in facts.get("namespace_rights", {}).get(namespace, [right]):
        return ""
    return f"The provider's token may not {right}" + (f" in the namespace {namespace}." if namespace else ".")
