"""The Kubernetes adapter: its settings, feeds and connection test."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from fleet.providers.base import (
    PROGRESS_FEED,
    Ability,
    Adapter,
    Batch,
    Evidence,
    FeedSpec,
    Finding,
    Order,
    Plan,
    Support,
)
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.identity import ClusterIdentity, normal_url
from fleet.providers.kubernetes import actions, holds, reruns, schemas
from fleet.providers.kubernetes.client import (
    CORDON_RIGHT,
    STATUS_RIGHT,
    Cluster,
    granted_rights,
    none_if_forbidden,
    parallel_map,
    refresh_rights,
    resource_path,
)
from fleet.providers.kubernetes.jobs.reports import fresh_reports, job_outcome, list_jobs
from fleet.providers.kubernetes.jobs.workloads import read_workload
from fleet.providers.kubernetes.logs import failure_logs, log_locations, read_log, why_no_log
from fleet.providers.kubernetes.nodes import PODS_PARTLY_LISTED, list_machines, list_nodes, read_node
from fleet.providers.kubernetes.projects import list_projects
from fleet.providers.kubernetes.quotas import list_quotas
from fleet.providers.kubernetes.submission import KubernetesRules
from fleet.providers.reports import JobReport, JobUpdates, LogTail, NodeReport, QuotaReport, Report
from fleet.providers.settings import Setting
from fleet.providers.utils.progress import read_progress

_REQUIRED_RIGHTS = ("list pods", "get pods", "list jobs", "get jobs")
_OPTIONAL_RIGHTS = {
    "list events": "starts show fewer steps",
    "list resourcequotas": "quotas are not shown",
    "get pods/log": "logs are not shown",
    "patch jobs": "Jobs cannot be extended, shortened or held, or stopped and kept",
    "delete jobs": "Jobs of a CronJob or a queue cannot be stopped",
    "delete pods": "single pods cannot be stopped",
    "create jobs": "Jobs cannot be rerun",
    STATUS_RIGHT: "an indexed Job can be rerun only as a whole",
}
_NODE_RIGHTS = {"list nodes": "nodes are not shown", CORDON_RIGHT: "nodes cannot be cordoned"}


def _list_of(word: str) -> str:
    return rf"{word}([, ]+{word})*"


class KubernetesAdapter(Adapter):
    kind = "kubernetes"
    title = "Kubernetes"
    support = Support(
        shows=("jobs", "servers", "start progress", "logs", "nodes", "quotas", "projects"),
        verified="the real API server, controllers and scheduler (1.34), with simulated kubelets",
        verbs=("stop", "extend", "shorten", *holds.VERBS, "rerun", "drain", "resume"),
    )
    settings = (
        Setting("url", "url", "API server address", example="https://kubernetes.example.org:6443"),
        Setting("token", "secret", "Token", "Of a service account: see deploy/kubernetes-rbac.yaml."),
        Setting("in_cluster", "flag", "Use this pod's service account", default=False, server_only=True),
        Setting(
            "namespaces",
            "text",
            "Namespaces",
            "Separated by commas. Default: all.",
            pattern=_list_of(r"[a-z0-9][a-z0-9-]{0,62}"),
            example="vision, nlp",
        ),
        Setting(
            "gpu_resources",
            "text",
            "GPU resources",
            "The resource names that count as GPUs, separated by commas. * stands for any text.",
            default="nvidia.com/gpu, nvidia.com/gpu.shared, nvidia.com/mig-*, amd.com/gpu",
            pattern=_list_of(r"[a-z0-9.-]+/[\w.*-]+"),
            example="nvidia.com/gpu, nvidia.com/mig-*",
        ),
        Setting(
            "owner_label",
            "text",
            "Owner label",
            "The label or annotation that names a workload's owner.",
            default="owner",
            pattern=r"([a-z0-9.-]{1,253}/)?[\w.-]{1,63}",
            example="example.org/user",
        ),
        Setting(
            "rack_label",
            "text",
            "Rack label",
            "The label that names a node's rack.",
            default="topology.kubernetes.io/rack",
            pattern=r"([a-z0-9.-]{1,253}/)?[\w.-]{1,63}",
            example="example.org/rack",
            advanced=True,
        ),
        Setting(
            "tolerated_taints",
            "text",
            "Tolerated taints",
            "Keys of the taints that GPU pods here tolerate. A node with any other has no free GPUs.",
            pattern=_list_of(r"[\w./-]+"),
            example="dedicated, sku",
        ),
        Setting(
            "history_days",
            "integer",
            "History to import",
            "Days of ended Jobs and pods to import, of those that the cluster still has.",
            default=30,
            maximum=3650,
        ),
    )
    feeds = (
        FeedSpec("nodes", optional=True, follows="jobs"),
        FeedSpec("jobs"),
        FeedSpec("quotas", every=2, essential=False, optional=True),
        FeedSpec("projects", every=8, essential=False, optional=True, follows="quotas"),
        FeedSpec("rights", every=20, essential=False),
        PROGRESS_FEED,
    )

    @classmethod
    def settings_problems(cls, values: Mapping[str, Any]) -> dict[str, str]:
        if values.get("in_cluster"):
            # The pod's own token must never be sent to an address that the web form can change.
            own = ("url", "token", "ca_file")
            return {name: "Leave this out: in_cluster uses the pod's own." for name in own if name in values}
        needed = "This is required, unless a TOML file sets in_cluster."
        return {name: needed for name in ("url", "token") if name not in values}

    @cached_property
    def cluster(self) -> Cluster:
        return Cluster(self.config, self.facts, self.deadline, self.downloads)

    def identity(self) -> ClusterIdentity:
        address = "in_cluster" if self.config["in_cluster"] else normal_url(self.config["url"])
        return ClusterIdentity.of([address], [self.facts.get("signing_key"), *self.facts.get("oldest_nodes", ())])

    def learn_identity(self) -> None:
        refresh_rights(self.cluster)
        none_if_forbidden(lambda: list_machines(self.cluster))

    def test_connection(self) -> list[Finding]:
        return _connection_findings(self.cluster)

    def describe(self) -> str:
        return str(self.facts.get("version", ""))

    def submission_rules(self, quotas: Sequence[QuotaReport]) -> KubernetesRules:
        return KubernetesRules(self.facts, quotas)

    def fetch(self, feed: str) -> Report:
        if feed == "jobs":
            return list_jobs(self.cluster, self.stored_jobs)
        if feed == "nodes":
            return list_nodes(self.cluster)
        if feed in ("quotas", "projects"):
            read = list_quotas if feed == "quotas" else list_projects
            return read(self.cluster, {job.project for job in self.stored_jobs.live_jobs()})
        if feed == PROGRESS_FEED.name:
            return self._starts()
        self.facts["version"] = _server_version(self.cluster)
        refresh_rights(self.cluster)
        return Report()

    def _starts(self) -> JobUpdates:
        earlier: list[JobReport] = []

        def read(job: JobReport) -> JobReport | None:
            reports = self._read(job)
            earlier.extend(reports[:-1])
            return reports[-1] if reports else None

        updates = read_progress(self.stored_jobs.starting_jobs(), read)
        updates.jobs += earlier
        return updates

    def _read(self, job: JobReport) -> list[JobReport]:
        workload = read_workload(self.cluster, job)
        return fresh_reports(self.cluster, workload) if workload else []

    def outcome(self, job: JobReport) -> list[JobReport]:
        return job_outcome(self.cluster, job)

    def job_abilities(self, job: JobReport) -> dict[str, Ability]:
        return actions.job_abilities(self.facts, job) | holds.abilities(self.facts, job)

    def node_abilities(self, node: NodeReport) -> dict[str, Ability]:
        return actions.node_abilities(self.facts, node)

    def read_job(self, job: JobReport) -> JobReport | None:
        reports = self._read(job)
        if len(reports) > 1:  # storing only the new run would lose how the one before it ended
            raise ProviderError(Cause.REFUSED, "The Job has begun another run since you looked.")
        return reports[0] if reports else None

    def plan_job(self, order: Order, job: JobReport) -> Plan:
        if order.verb in holds.VERBS:
            return holds.plan(self.cluster, order, job)
        return actions.plan_job(self.cluster, order, job)

    def check_job(self, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
        if order.verb in holds.VERBS:
            return holds.check(self.cluster, self.stored_jobs, order, job)
        return actions.check_job(self.cluster, self.stored_jobs, order, job, expect)

    def batch_rerun_ability(self, job: JobReport) -> Ability:
        return reruns.ability(self.facts, job)

    def why_no_exclusion(self) -> str:
        return ""

    def plan_reruns(self, order: Order, jobs: Sequence[JobReport]) -> Batch:
        return self.batch_of_one(order, jobs[0], partial(reruns.plan, self.cluster))

    def check_reruns(self, order: Order, jobs: Sequence[JobReport], expect: Mapping[str, Any]) -> Evidence:
        return reruns.check(self.cluster, self.stored_jobs, order, jobs[0], expect)

    def read_node(self, name: str) -> NodeReport | None:
        return read_node(self.cluster, name)

    def plan_node(self, order: Order, node: NodeReport) -> Plan:
        return actions.plan_node(self.cluster, order, node)

    def check_node(self, order: Order, name: str) -> Evidence:
        return actions.check_node(order, self.read_node(name))

    def why_no_log(self, job: JobReport) -> str:
        return why_no_log(self.facts, job)

    def read_log(self, job: JobReport, part: str, max_bytes: int) -> LogTail:
        return read_log(self.cluster, job, part, max_bytes)

    def log_locations(self, job: JobReport) -> list[str]:
        return log_locations(job)

    def failure_logs(self, job: JobReport, max_bytes: int) -> Iterator[LogTail]:
        return failure_logs(self.cluster, job, max_bytes)


# The connection test: whether the server answers, and what the token may and may not do


def _server_version(cluster: Cluster) -> str:
    return cluster.client.get("/version", schemas.Version).git_version[:60]


def _connection_findings(cluster: Cluster) -> list[Finding]:
    findings: list[Finding] = []
    try:
        findings.append(Finding("ok", f"Kubernetes {_server_version(cluster)} answers."))
        findings += _rights_findings(cluster)
        if not any(finding.level == "error" for finding in findings):
            paths = [resource_path("pods", namespace) for namespace in cluster.namespaces or [""]]
            parallel_map(lambda path: cluster.client.get(path, schemas.Page, {"limit": 1}), paths)
            findings.append(
                Finding("ok", f"The token can list pods in {', '.join(cluster.namespaces) or 'all namespaces'}.")
            )
    except ProviderError as error:
        findings.append(Finding("error", str(error)))
    return findings


def _rights_findings(cluster: Cluster) -> list[Finding]:
    every = (*_REQUIRED_RIGHTS, *_OPTIONAL_RIGHTS)
    everywhere = granted_rights(cluster, (*every, *_NODE_RIGHTS), [""])[""]
    lacking = [right for right in every if right not in everywhere]
    granted = granted_rights(cluster, lacking, cluster.namespaces)
    findings = []
    for right in lacking:
        denied = [namespace for namespace in cluster.namespaces if right not in granted[namespace]]
        if cluster.namespaces and not denied:
            continue
        text = f"The token may not {right} in {', '.join(denied) or 'all namespaces'}"
        if right in _REQUIRED_RIGHTS:
            findings.append(Finding("error", f"{text}. Grant that, or set namespaces to those where it may."))
        else:
            findings.append(Finding("warning", f"{text}: where it may not, {_OPTIONAL_RIGHTS[right]}."))
    for right, loss in _NODE_RIGHTS.items():
        findings += [] if right in everywhere else [Finding("warning", f"The token may not {right}, so {loss}.")]
    if "list nodes" in everywhere and "list pods" not in everywhere:
        findings.append(Finding("warning", PODS_PARTLY_LISTED))
    return findings
