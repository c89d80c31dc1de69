from collections.abc import Mapping
from functools import cached_property
from typing import Any

from fleet.providers.base import PROGRESS_FEED, Ability, Adapter, Evidence, FeedSpec, Finding, Order, Plan, Support
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.kubernetes import abilities, actions, diagnosis, listing, logs, nodes, quotas, rights
from fleet.providers.kubernetes.cluster import Cluster
from fleet.providers.kubernetes.workloads import one_workload
from fleet.providers.reports import JobReport, JobUpdates, LogTail, NodeReport, Report
from fleet.providers.settings import Setting
from fleet.providers.utils.progress import read_progress


def _list_of(word: str) -> str:
    return rf"{word}([, ]+{word})*"


class KubernetesAdapter(Adapter):
    kind = "kubernetes"
    title = "Kubernetes"
    support = Support(
        shows=("jobs", "servers", "start progress", "logs", "nodes", "quotas"),
        verified="the real API server, controllers and scheduler (1.34), with simulated kubelets",
        verbs=("stop", "extend", "rerun", "drain", "resume"),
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
        FeedSpec("nodes", optional=True),
        FeedSpec("jobs"),
        FeedSpec("quotas", every=2, essential=False, optional=True),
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
        return Cluster(self.config, self.facts, self.deadline)

    def test_connection(self) -> list[Finding]:
        return diagnosis.diagnose(self.cluster)

    def describe(self) -> str:
        return str(self.facts.get("version", ""))

    def fetch(self, feed: str) -> Report:
        if feed == "jobs":
            return listing.job_listing(self.cluster, self.stored_jobs)
        if feed == "nodes":
            return nodes.node_listing(self.cluster)
        if feed == "quotas":
            return quotas.quota_listing(self.cluster, {job.project for job in self.stored_jobs.live_jobs()})
        if feed == PROGRESS_FEED.name:
            return self._starts()
        self.facts["version"] = diagnosis.version(self.cluster)
        rights.refresh(self.cluster)
        return Report()

    def _starts(self) -> JobUpdates:
        earlier: list[JobReport] = []

        def read(job: JobReport) -> JobReport | None:
            reports = self._read(job)
            earlier.extend(reports[:-1])
            return reports[-1] if reports else None

        updates = read_progress(self.stored_jobs, read)
        updates.jobs += earlier
        return updates

    def _read(self, job: JobReport) -> list[JobReport]:
        workload = one_workload(self.cluster, job)
        return listing.fresh_reports(self.cluster, workload) if workload else []

    def outcome(self, job: JobReport) -> list[JobReport]:
        return listing.outcome(self.cluster, job)

    def job_abilities(self, job: JobReport) -> dict[str, Ability]:
        return abilities.job_abilities(self.facts, job)

    def node_abilities(self, node: NodeReport) -> dict[str, Ability]:
        return abilities.node_abilities(self.facts, node)

    def read_job(self, job: JobReport) -> JobReport | None:
        reports = self._read(job)
        if len(reports) > 1:  # storing only the new run would lose how the one before it ended
            raise ProviderError(Cause.REFUSED, "The Job has begun another run since you looked.")
        return reports[0] if reports else None

    def plan_job(self, order: Order, job: JobReport) -> Plan:
        return actions.plan_job(self.cluster, order, job)

    def check_job(self, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
        return actions.check_job(self.cluster, self.stored_jobs, order, job, expect)

    def read_node(self, name: str) -> NodeReport | None:
        return nodes.read_node(self.cluster, name)

    def plan_node(self, order: Order, node: NodeReport) -> Plan:
        return actions.plan_node(self.cluster, order, node)

    def check_node(self, order: Order, name: str) -> Evidence:
        return actions.check_node(order, self.read_node(name))

    def why_no_log(self, job: JobReport) -> str:
        return logs.why_no_log(self.facts, job)

    def read_log(self, job: JobReport, part: str, max_bytes: int) -> LogTail:
        return logs.read_log(self.cluster, job, part, max_bytes)
