"""The Hydra adapter: its settings, feeds and connection test."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from fleet.providers.base import SPENDING_SETTING, Ability, Adapter, Evidence, FeedSpec, Finding, Order, Plan, Support
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.hydra import actions
from fleet.providers.hydra.client import ADMIN_API, KPANDA_API, HydraClient, Installation, Place, kpanda_path
from fleet.providers.hydra.jobs import FineTuneReader, JobReader, PrePullReader, ServingReader
from fleet.providers.hydra.logs import read_log
from fleet.providers.hydra.nodes import NodeReader
from fleet.providers.hydra.quotas import list_quotas, list_storages
from fleet.providers.identity import ClusterIdentity, normal_url
from fleet.providers.json_api import ABSENT
from fleet.providers.reports import (
    JobKind,
    JobReport,
    LogTail,
    NodeReport,
    ProjectListing,
    ProjectReport,
    QuotaReport,
    Report,
)
from fleet.providers.settings import HISTORY_SETTING, Setting

JOB_READERS: dict[JobKind, type[JobReader[Any]]] = {
    JobKind.BATCH: FineTuneReader,
    JobKind.SERVICE: ServingReader,
    JobKind.TRANSFER: PrePullReader,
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
        FeedSpec("metrics", essential=False, optional=True, follows="nodes"),
        FeedSpec("quotas", every=2, essential=False, optional=True),
        FeedSpec("projects", every=10, essential=False, optional=True, follows="quotas"),
        FeedSpec("storages", every=10, essential=False, optional=True),
    )
    support = Support(
        shows=("jobs", "logs", "nodes", "metrics", "quotas", "projects", "training"),
        verified="the published contract only",
        verbs=("stop", "rerun", "delete", "drain", "resume", "set_quota", "set_cycle"),
    )

    @cached_property
    def hydra(self) -> Installation:
        return Installation(self.config, self.deadline, self.downloads)

    def _job_reader(self, kind: JobKind) -> JobReader[Any]:
        return JOB_READERS[kind](self.hydra, self.stored_jobs)

    def identity(self) -> ClusterIdentity:
        return ClusterIdentity.of([normal_url(self.config["url"])])

    def test_connection(self) -> list[Finding]:
        return _connection_findings(self.hydra)

    def fetch(self, feed: str) -> Report:
        readers: dict[str, Callable[[], Report]] = {
            "jobs": self._job_reader(JobKind.BATCH).list_jobs,
            "servings": self._job_reader(JobKind.SERVICE).list_jobs,
            "prepulls": self._job_reader(JobKind.TRANSFER).list_jobs,
            "nodes": NodeReader(self.hydra, self.facts, self.downloads).list_nodes,
            "metrics": NodeReader(self.hydra, self.facts, self.downloads).read_metrics,
            "quotas": lambda: list_quotas(self.hydra),
            "projects": self._list_workspaces,
            "storages": lambda: list_storages(self.hydra),
        }
        return readers[feed]()

    def _list_workspaces(self) -> ProjectListing:
        reports = [ProjectReport(name=name, kind="workspace") for name in self.hydra.workspaces.values()]
        # A reply that lacks its list looks like an empty one.
        return ProjectListing(projects=reports, complete=bool(reports))

    def outcome(self, job: JobReport) -> list[JobReport]:
        return self._job_reader(job.kind).outcome(job)

    def job_abilities(self, job: JobReport) -> dict[str, Ability]:
        return actions.job_abilities(job)

    def read_job(self, job: JobReport) -> JobReport | None:
        return self._job_reader(job.kind).read_job(job)

    def plan_job(self, order: Order, job: JobReport) -> Plan:
        return actions.plan_job(self._job_reader(job.kind), order, job)

    def check_job(self, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
        return actions.check_job(self._job_reader(job.kind), order, job, expect)

    def why_no_log(self, job: JobReport) -> str:
        if job.kind is not JobKind.TRANSFER:
            return "On Hydra, only the log of a pre-pull can be read."
        return "" if job.listed else "Hydra no longer lists this pre-pull."

    def read_log(self, job: JobReport, part: str, max_bytes: int) -> LogTail:
        return read_log(PrePullReader(self.hydra, self.stored_jobs), job, part, max_bytes)

    def node_abilities(self, node: NodeReport) -> dict[str, Ability]:
        return actions.node_abilities(node)

    def read_node(self, name: str) -> NodeReport | None:
        listing = NodeReader(self.hydra, dict(self.facts), self.downloads).list_nodes()
        if name in listing.unreadable:
            raise ProviderError(Cause.BAD_REPLY, "Kpanda's record of the node cannot be read.")
        return next((node for node in listing.nodes if node.name == name), None)

    def plan_node(self, order: Order, node: NodeReport) -> Plan:
        return actions.plan_node(self.hydra.quoting_client, order, node)

    def check_node(self, order: Order, name: str) -> Evidence:
        return actions.check_node(order, self.read_node(name))

    def quota_abilities(self, quota: QuotaReport) -> dict[str, Ability]:
        return actions.quota_abilities(quota)

    def plan_quota(self, order: Order, quota: QuotaReport) -> Plan:
        return actions.plan_quota(self.hydra, order, quota)

    def check_quota(self, order: Order, quota: QuotaReport, expect: Mapping[str, Any]) -> Evidence:
        return actions.check_quota(self.hydra, order, quota, expect)


def _connection_findings(hydra: Installation) -> list[Finding]:
    try:
        places = hydra.places
    except ProviderError as error:
        return [Finding("error", str(error))]
    clusters = [place for place in places if place.workspace is None]
    pairs = [place for place in places if place.workspace is not None]
    seen = {"workspaces": set(map(str, hydra.workspaces)), "clusters": {place.cluster for place in clusters}}
    counts = ", ".join(f"{what}: {len(names)}" for what, names in seen.items())
    findings = [Finding("ok", f"Hydra accepts the token ({counts}).")]
    for what, names in seen.items():
        if missing := sorted(hydra.chosen(what) - names):
            findings.append(Finding("error", f"The token does not see these {what}: {', '.join(missing)}."))
        elif not names:
            findings.append(Finding("warning", f"The token sees no {what}, so no jobs will show."))
    findings += [Finding("warning", f"Cluster {place.cluster} is not ready.") for place in clusters if not place.ready]
    probes: tuple[tuple[str, list[Place], Callable[[Place], str]], ...] = (
        ("Fine-tune jobs", pairs, lambda place: f"{place.prefix}/finetune/jobs"),
        ("Model servings", pairs, lambda place: f"{place.prefix}/model-serving"),
        ("The workspaces' storages", pairs, lambda place: f"{place.prefix}/filesstorages"),
        ("The platform's storages", clusters, lambda place: f"{ADMIN_API}/filesstorages"),
        ("Quotas", [Place()], lambda place: f"{ADMIN_API}/workspace-quotas"),
        ("Kpanda's nodes", clusters, lambda place: kpanda_path(place.cluster, "nodes")),
    )
    return findings + [_probe(hydra, what, where, path) for what, where, path in probes if where]


def _probe(hydra: Installation, what: str, places: list[Place], path_of: Callable[[Place], str]) -> Finding:
    def read(client: HydraClient, place: Place) -> None:
        path = path_of(place)
        client.page(path, 1, 1, cluster=None if path.startswith(KPANDA_API) else place.cluster or None)

    try:
        answered = len(hydra.read_each(places, read))
    except ProviderError as error:
        if error.cause in ABSENT:
            return Finding("warning", f"{what} are not offered to this token. {error}")
        return Finding("error", f"{what} cannot be read. {error}")
    if answered < len(places):
        return Finding("warning", f"{what} can be read in only {answered} of {len(places)} places.")
    return Finding("ok", f"{what} can be read.")
