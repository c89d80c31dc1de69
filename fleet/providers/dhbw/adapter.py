"""The DHBW Cloud adapter: its settings, feeds and connection test."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from fleet.providers.base import (
    PROGRESS_FEED,
    SPENDING_SETTING,
    Ability,
    Adapter,
    Evidence,
    FeedSpec,
    Finding,
    Order,
    Plan,
    Support,
)
from fleet.providers.dhbw import actions
from fleet.providers.dhbw.client import TITLE, DhbwClient
from fleet.providers.dhbw.jobs import (
    ServerList,
    batch_outcome,
    list_batch_jobs,
    read_batch_job,
    read_log,
    read_start_options,
    why_no_log,
)
from fleet.providers.dhbw.nodes import list_machines, list_nodes, read_node
from fleet.providers.dhbw.quotas import HOURS_COLUMNS, list_gpu_hours, list_quotas, list_storage
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.identity import ClusterIdentity, normal_url
from fleet.providers.json_api import ABSENT
from fleet.providers.reports import (
    ENDED_STATES,
    JobKind,
    JobReport,
    LogTail,
    NodeReport,
    Panel,
    ProjectListing,
    ProjectReport,
    Report,
)
from fleet.providers.settings import HISTORY_SETTING, Setting
from fleet.providers.utils.text import clean

_YES_NO = {True: "yes", False: "no", None: ""}

# What is shown, its route, and who may read it.
_PROBES = (
    ("Servers", "/v1/gpu/servers", "a project"),
    ("Batch jobs", "/v1/gpu/jobs", "a project"),
    ("Budgets", "/v1/workspaces/projects", "a project"),
    ("GPU nodes", "/v1/gpu/fleet", "the admin role"),
    ("Storage figures", "/v1/workspaces/storage", "the admin role"),
    ("Inference machines", "/v1/fleet", "the fleet-admin role"),
)
_USE_THE_API_HOST = " Give the address of the API, not that of the web interface."
_CONNECTION_HINTS = {
    Cause.AUTH: " A token lasts 24 hours unless a longer life was chosen for it.",
    Cause.BAD_REPLY: _USE_THE_API_HOST,
    Cause.NOT_FOUND: _USE_THE_API_HOST,
}


class DhbwAdapter(Adapter):
    kind = "dhbw"
    title = TITLE
    settings = (
        Setting(
            "url",
            "url",
            "API address",
            "That of the API, not of the web interface.",
            default="https://llm-api.llm.services.dhbw.cloud",
        ),
        Setting("token", "secret", "API token", "A personal token, aiaas_…. Choose a long life for it.", required=True),
        HISTORY_SETTING,
        SPENDING_SETTING,
    )
    # A feature that is switched off is assumed to answer 404.
    feeds = (
        FeedSpec("account", every=4),  # not optional, so that a wrong address cannot pass for features that are off
        FeedSpec("servers", optional=True),
        FeedSpec("jobs", every=2, optional=True),
        PROGRESS_FEED,
        FeedSpec("nodes", every=4, optional=True),
        FeedSpec("machines", every=4, optional=True),
        FeedSpec("quotas", every=4, essential=False, optional=True),
        FeedSpec("projects", every=16, essential=False, optional=True, follows="quotas"),
        FeedSpec("hours", every=40, essential=False, optional=True),
        FeedSpec("storage", every=40, essential=False, optional=True),
    )
    support = Support(
        ("jobs", "servers", "start progress", "logs", "nodes", "quotas", "projects"),
        "the published contract only",
        ("stop", "rerun", "start_server", "drain", "resume"),
    )

    @cached_property
    def client(self) -> DhbwClient:
        return DhbwClient(self.config, self.facts, self.deadline)

    def _servers(self) -> ServerList:
        return ServerList(self.client, self.stored_jobs)

    def identity(self) -> ClusterIdentity:
        url, owner = normal_url(self.config["url"]), self.token_owner()
        return ClusterIdentity.of([[url, self.config.get("token")]], [owner and [url, owner]], {"owner": owner})

    def learn_identity(self) -> None:
        self.facts["owner"] = self.client.me.email

    def test_connection(self) -> list[Finding]:
        return _connection_findings(self.client)

    def fetch(self, feed: str) -> Report:
        readers: dict[str, Callable[[], Report]] = {
            "account": self._read_account,
            "servers": self._servers().list_jobs,
            "jobs": lambda: list_batch_jobs(self.client, self.stored_jobs),
            PROGRESS_FEED.name: self._servers().read_starts,
            "nodes": lambda: list_nodes(self.client),
            "machines": lambda: list_machines(self.client),
            "quotas": lambda: list_quotas(self.client, self.downloads.once("projects", self.client.projects)),
            "projects": self._list_projects,
            "hours": lambda: list_gpu_hours(self.client),
            "storage": lambda: list_storage(self.client),
        }
        return readers[feed]()

    def _read_account(self) -> Report:
        self.facts["role"] = self.client.me.role
        read_start_options(self.client)
        return Report()

    def _list_projects(self) -> ProjectListing:
        """The platform tells only the role of the token's owner, so members and managers are not known."""
        found = self.downloads.once("projects", self.client.projects)
        reports = [ProjectReport(name=item.slug, kind="project", description=item.name) for item in found.items]
        return ProjectListing(projects=reports, **found.caveats())

    def describe(self) -> str:
        role = self.facts.get("role")
        return clean(f"As {self.facts['owner']}" + (f" ({role})" if role else "")) if self.token_owner() else ""

    def token_owner(self) -> str | None:
        return self.facts.get("owner") or None

    def panels(self) -> list[Panel]:
        facts, week = self.facts, self.facts.get("hours", {})
        classes = ("GPU classes", ("Class", "Hardware", "Nodes", "GPUs ready"), facts.get("classes"))
        offered = ("GPU classes", ("Class", "Hardware", "Has GPUs"), facts.get("offered_classes"))
        tables = (
            classes if facts.get("classes") else offered,
            ("GPU pools", ("Pool", "Lends idle GPUs"), [[name, _YES_NO[on]] for _, name, on in facts.get("pools", ())]),
            (f"GPU-hours, {week.get('from')} to {week.get('to')}", HOURS_COLUMNS, week.get("rows")),
        )
        return [Panel(title, columns, tuple(map(tuple, rows))) for title, columns, rows in tables if rows]

    def outcome(self, job: JobReport) -> list[JobReport]:
        return self._servers().outcome(job) if _is_server(job) else batch_outcome(self.client, job)

    def job_abilities(self, job: JobReport) -> dict[str, Ability]:
        abilities = actions.server_abilities if _is_server(job) else actions.batch_abilities
        return abilities(job, self.facts)

    def node_abilities(self, node: NodeReport) -> dict[str, Ability]:
        return actions.node_abilities(node, self.facts)

    def provider_abilities(self) -> dict[str, Ability]:
        return {"start_server": actions.start_ability(self.facts)}

    def why_no_log(self, job: JobReport) -> str:
        return f"{TITLE} offers no logs of servers." if _is_server(job) else why_no_log(job)

    def read_log(self, job: JobReport, part: str, max_bytes: int) -> LogTail:
        return read_log(self.client, job, max_bytes)

    def read_job(self, job: JobReport) -> JobReport | None:
        self.facts["owner"] = self.client.me.email  # abilities are asked again next, and depend on it
        if not _is_server(job):
            return next(reversed(read_batch_job(self.client, job)), None)
        if job.state in ENDED_STATES:  # the platform keeps nothing of it, and its name may be another's by now
            return replace(job, listed=False)
        servers = self._servers()
        server = servers.named(job.native_id)
        return servers.report(server, job) if server and servers.is_run(job, server) else None

    def plan_job(self, order: Order, job: JobReport) -> Plan:
        if _is_server(job):
            return actions.plan_server(self._servers(), order, job)
        return actions.plan_batch_job(self.client, order, job)

    def check_job(self, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
        if _is_server(job):
            return actions.check_server(self._servers(), order, job, expect)
        return actions.check_batch_job(self.client, self.stored_jobs, order, job, expect)

    def read_node(self, name: str) -> NodeReport | None:
        return read_node(self.client, name)

    def plan_node(self, order: Order, node: NodeReport) -> Plan:
        return actions.plan_node(self.client, order, node)

    def check_node(self, order: Order, name: str) -> Evidence:
        return actions.check_node(self.client, order, name)

    def plan_provider(self, order: Order) -> Plan:
        return actions.plan_start(self._servers(), order)

    def check_provider(self, order: Order, expect: Mapping[str, Any]) -> Evidence:
        return actions.check_start(self._servers(), expect)


def _is_server(job: JobReport) -> bool:
    return job.kind is JobKind.SERVER


def _connection_findings(client: DhbwClient) -> list[Finding]:
    try:
        me = client.me
    except ProviderError as error:
        return [Finding("error", f"{error}{_CONNECTION_HINTS.get(error.cause, '')}")]
    role = me.role and f" ({me.role})"
    whose = me.email or "a person whom the platform does not name"
    findings = [Finding("ok", f"The token is that of {whose}{role}. Only their own servers can be seen.")]
    for what, path, needs in _PROBES:
        try:
            if path == "/v1/fleet":
                client.machines()
            else:
                client.call("GET", path, query={"limit": 1} if needs == "a project" else None)
        except ProviderError as error:
            if error.cause not in ABSENT:
                return [*findings, Finding("error", f"{what} cannot be read. {error}")]
            why = f"the token's owner lacks {needs}" if error.cause is Cause.FORBIDDEN else "this installation has none"
            findings.append(Finding("warning", f"{what} are not shown: {why}."))
    return findings
