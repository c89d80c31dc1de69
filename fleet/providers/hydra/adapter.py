from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from fleet.providers.base import SPENDING_SETTING, Ability, Adapter, Evidence, FeedSpec, Finding, Order, Plan, Support
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.hydra import abilities, actions, logs, quotas
from fleet.providers.hydra.diagnosis import diagnose
from fleet.providers.hydra.family import Family
from fleet.providers.hydra.finetunes import FineTunes
from fleet.providers.hydra.nodes import Nodes
from fleet.providers.hydra.places import Installation
from fleet.providers.hydra.prepulls import PrePulls
from fleet.providers.hydra.servings import Servings
from fleet.providers.hydra.storages import storage_listing
from fleet.providers.reports import JobKind, JobReport, LogTail, NodeReport, QuotaReport, Report
from fleet.providers.settings import HISTORY_SETTING, Setting

FAMILIES: dict[JobKind, type[Family[Any]]] = {
    JobKind.BATCH: FineTunes,
    JobKind.SERVICE: Servings,
    JobKind.TRANSFER: PrePulls,
}


class HydraAdapter(Adapter):
    kind = "hydra"
    title = "DaoCloud Hydra"
    default_interval = 30
    settings = (
        Setting("url", "url", "Console address", required=True, example="https://dce.example.org"),
        Setting("token", "secret", "Access key", "A DCE access key, not a model API key.", required=True),
        Setting(
            "workspaces",
            "text",
            "Workspaces",
            "Their ids, with commas between. Default: all that the token sees.",
            pattern=r"[1-9][0-9]*( *, *[1-9][0-9]*)*",
            example="7, 12",
        ),
        Setting(
            "clusters",
            "text",
            "Clusters",
            "Their names, with commas between. Default: all that the token sees.",
            pattern=r"[\w.-]+( *, *[\w.-]+)*",
            example="gpu-a, gpu-b",
        ),
        Setting(
            "tolerated_taints",
            "text",
            "Tolerated taints",
            "Keys of the taints that GPU pods here tolerate. A node with any other has no free GPUs.",
            pattern=r"[\w./-]+( *, *[\w./-]+)*",
            example="dedicated, sku",
        ),
        HISTORY_SETTING,
        SPENDING_SETTING,
    )
    feeds = (
        FeedSpec("jobs", optional=True),
        FeedSpec("servings", optional=True),
        FeedSpec("prepulls", optional=True),
        FeedSpec("nodes", optional=True),
        FeedSpec("metrics", essential=False, optional=True),
        FeedSpec("quotas", every=2, essential=False, optional=True),
        FeedSpec("storages", every=10, essential=False, optional=True),
    )
    support = Support(
        shows=("jobs", "logs", "nodes", "metrics", "quotas", "training"),
        verified="the published contract only",
        verbs=("stop", "rerun", "delete", "drain", "resume", "set_quota", "set_cycle"),
    )

    @cached_property
    def hydra(self) -> Installation:
        return Installation(self.config, self.deadline)

    def _family(self, kind: JobKind) -> Family[Any]:
        return FAMILIES[kind](self.hydra, self.stored_jobs)

    def test_connection(self) -> list[Finding]:
        return diagnose(self.hydra)

    def fetch(self, feed: str) -> Report:
        readers: dict[str, Callable[[], Report]] = {
            "jobs": self._family(JobKind.BATCH).listing,
            "servings": self._family(JobKind.SERVICE).listing,
            "prepulls": self._family(JobKind.TRANSFER).listing,
            "nodes": Nodes(self.hydra, self.facts).listing,
            "metrics": Nodes(self.hydra, self.facts).metrics,
            "quotas": lambda: quotas.quota_listing(self.hydra),
            "storages": lambda: storage_listing(self.hydra),
        }
        return readers[feed]()

    def outcome(self, job: JobReport) -> list[JobReport]:
        return self._family(job.kind).outcome(job)

    def job_abilities(self, job: JobReport) -> dict[str, Ability]:
        return abilities.job_abilities(job)

    def read_job(self, job: JobReport) -> JobReport | None:
        return self._family(job.kind).read(job)

    def plan_job(self, order: Order, job: JobReport) -> Plan:
        return actions.plan_job(self._family(job.kind), order, job)

    def check_job(self, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
        return actions.check_job(self._family(job.kind), order, job, expect)

    def why_no_log(self, job: JobReport) -> str:
        if job.kind is not JobKind.TRANSFER:
            return "On Hydra, only the log of a pre-pull can be read."
        return "" if job.listed else "Hydra no longer lists this pre-pull."

    def read_log(self, job: JobReport, part: str, max_bytes: int) -> LogTail:
        return logs.read_log(PrePulls(self.hydra, self.stored_jobs), job, part, max_bytes)

    def node_abilities(self, node: NodeReport) -> dict[str, Ability]:
        return abilities.node_abilities(node)

    def read_node(self, name: str) -> NodeReport | None:
        listing = Nodes(self.hydra, dict(self.facts)).listing()
        if name in listing.unreadable:
            raise ProviderError(Cause.BAD_REPLY, "Kpanda's record of the node cannot be read.")
        return next((node for node in listing.nodes if node.name == name), None)

    def plan_node(self, order: Order, node: NodeReport) -> Plan:
        return actions.plan_node(self.hydra.quoting_api, order, node)

    def check_node(self, order: Order, name: str) -> Evidence:
        return actions.check_node(order, self.read_node(name))

    def quota_abilities(self, quota: QuotaReport) -> dict[str, Ability]:
        return quotas.abilities(quota)

    def plan_quota(self, order: Order, quota: QuotaReport) -> Plan:
        return quotas.plan(self.hydra, order, quota)

    def check_quota(self, order: Order, quota: QuotaReport, expect: Mapping[str, Any]) -> Evidence:
        return quotas.check(self.hydra, order, quota, expect)
