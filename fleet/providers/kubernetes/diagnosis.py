"""The connection test: whether the server answers, and what the token may and may not do."""

import msgspec

from fleet.providers.base import Finding
from fleet.providers.errors import ProviderError
from fleet.providers.kubernetes import rights, wire
from fleet.providers.kubernetes.api import path_of
from fleet.providers.kubernetes.cluster import Cluster, read_in_parallel
from fleet.providers.kubernetes.nodes import PARTLY_SEEN

_NEEDED = ("list pods", "get pods", "list jobs", "get jobs")
_WANTED = {
    "list events": "starts show fewer steps",
    "list resourcequotas": "quotas are not shown",
    "get pods/log": "logs are not shown",
    "patch jobs": "Jobs cannot be extended, or stopped and kept",
    "delete jobs": "Jobs of a CronJob or a queue cannot be stopped",
    "delete pods": "single pods cannot be stopped",
    "create jobs": "Jobs cannot be rerun",
}
_OF_NODES = {"list nodes": "nodes are not shown", rights.CORDON: "nodes cannot be cordoned"}


class _Version(msgspec.Struct, rename="camel"):
    git_version: str


def version(cluster: Cluster) -> str:
    return cluster.api.get("/version", _Version).git_version[:60]


def diagnose(cluster: Cluster) -> list[Finding]:
    findings: list[Finding] = []
    try:
        findings.append(Finding("ok", f"Kubernetes {version(cluster)} answers."))
        findings += _rights(cluster)
        if not any(finding.level == "error" for finding in findings):
            paths = [path_of("pods", namespace) for namespace in cluster.namespaces or [""]]
            read_in_parallel(lambda path: cluster.api.get(path, wire.Page, {"limit": 1}), paths)
            findings.append(
                Finding("ok", f"The token can list pods in {', '.join(cluster.namespaces) or 'all namespaces'}.")
            )
    except ProviderError as error:
        findings.append(Finding("error", str(error)))
    return findings


def _rights(cluster: Cluster) -> list[Finding]:
    every = (*_NEEDED, *_WANTED)
    everywhere = rights.ask(cluster, (*every, *_OF_NODES), [""])[""]
    lacking = [right for right in every if right not in everywhere]
    granted = rights.ask(cluster, lacking, cluster.namespaces)
    findings = []
    for right in lacking:
        denied = [namespace for namespace in cluster.namespaces if right not in granted[namespace]]
        if cluster.namespaces and not denied:
            continue
        text = f"The token may not {right} in {', '.join(denied) or 'all namespaces'}"
        if right in _NEEDED:
            findings.append(Finding("error", f"{text}. Grant that, or set namespaces to those where it may."))
        else:
            findings.append(Finding("warning", f"{text}: where it may not, {_WANTED[right]}."))
    for right, loss in _OF_NODES.items():
        findings += [] if right in everywhere else [Finding("warning", f"The token may not {right}, so {loss}.")]
    if "list nodes" in everywhere and "list pods" not in everywhere:
        findings.append(Finding("warning", PARTLY_SEEN))
    return findings
