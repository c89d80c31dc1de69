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
from fleet.providers.dhbw import batch_actions, batch_reading, hours, node_actions, nodes, quotas, server_actions
from fleet.providers.dhbw.api import TITLE, DhbwApi
from fleet.providers.dhbw.diagnosis import diagnose
from fleet.providers.dhbw.options import learn_starts
from fleet.providers.dhbw.servers import Servers
from fleet.providers.reports import ENDED_STATES, JobKind, JobReport, LogTail, NodeReport, Panel, Report
from fleet.providers.settings import HISTORY_SETTING, Setting
from fleet.providers.utils.text import clean

_LENDS = {True: "yes", False: "no", None: ""}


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
    feeds = (
        FeedSpec("account", every=4),  # not optional, so that a wrong address cannot pass for features that are off
        FeedSpec("servers", optional=True),
        FeedSpec("jobs", every=2, optional=True),
        PROGRESS_FEED,
        FeedSpec("nodes", every=4, optional=True),
        FeedSpec("machines", every=4, optional=True),
        FeedSpec("quotas", every=4, essential=False, optional=True),
        FeedSpec("hours", every=40, essential=False, optional=True),
        FeedSpec("storage", every=40, essential=False, optional=True),
    )
    support = Support(
        ("jobs", "servers", "start progress", "logs", "nodes", "quotas"),
        "the published contract only",
        ("stop", "rerun", "start_server", "drain", "resume"),
    )

    @cached_property
    def api(self) -> DhbwApi:
        return DhbwApi(self.config, self.facts, self.deadline)

    def _servers(self) -> Servers:
        return Servers(self.api, self.stored_jobs)

    def test_connection(self) -> list[Finding]:
        return diagnose(self.api)

    def fetch(self, feed: str) -> Report:
        readers: dict[str, Callable[[], Report]] = {
            "account": self._read_account,
            "servers": self._servers().listing,
            "jobs": lambda: batch_reading.listing(self.api, self.stored_jobs),
            PROGRESS_FEED.name: self._servers().starts,
            "nodes": lambda: nodes.node_listing(self.api),
            "machines": lambda: nodes.machine_listing(self.api),
            "quotas": lambda: quotas.project_listing(self.api),
            "hours": lambda: hours.hours_listing(self.api),
            "storage": lambda: quotas.storage_listing(self.api),
        }
        return readers[feed]()

    def _read_account(self) -> Report:
        self.facts["role"] = self.api.me.role
        learn_starts(self.api)
        return Report()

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
            ("GPU pools", ("Pool", "Lends idle GPUs"), [[name, _LENDS[on]] for _, name, on in facts.get("pools", ())]),
            (f"GPU-hours, {week.get('from')} to {week.get('to')}", hours.COLUMNS, week.get("rows")),
        )
        return [Panel(title, columns, tuple(map(tuple, rows))) for title, columns, rows in tables if rows]

    def outcome(self, job: JobReport) -> list[JobReport]:
        return self._servers().outcome(job) if _is_server(job) else batch_reading.outcome(self.api, job)

    def job_abilities(self, job: JobReport) -> dict[str, Ability]:
        abilities = server_actions.abilities if _is_server(job) else batch_actions.abilities
        return abilities(job, self.facts)

    def node_abilities(self, node: NodeReport) -> dict[str, Ability]:
        return node_actions.abilities(node, self.facts)

    def provider_abilities(self) -> dict[str, Ability]:
        return {"start_server": server_actions.start_ability(self.facts)}

    def why_no_log(self, job: JobReport) -> str:
        return f"{TITLE} offers no logs of servers." if _is_server(job) else batch_reading.why_no_log(job)

    def read_log(self, job: JobReport, part: str, max_bytes: int) -> LogTail:
        return batch_reading.read_log(self.api, job, max_bytes)

    def read_job(self, job: JobReport) -> JobReport | None:
        self.facts["owner"] = self.api.me.email  # abilities are asked again next, and depend on it
        if not _is_server(job):
            return next(reversed(batch_reading.read_again(self.api, job)), None)
        if job.state in ENDED_STATES:  # the platform keeps nothing of it, and its name may be another's by now
            return replace(job, listed=False)
        servers = self._servers()
        server = servers.named(job.native_id)
        return servers.report(server, job) if server and servers.is_run(job, server) else None

    def plan_job(self, order: Order, job: JobReport) -> Plan:
        if _is_server(job):
            return server_actions.plan(self._servers(), order, job)
        return batch_actions.plan(self.api, order, job)

    def check_job(self, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
        if _is_server(job):
            return server_actions.check(self._servers(), order, job, expect)
        return batch_actions.check(self.api, self.stored_jobs, order, job, expect)

    def read_node(self, name: str) -> NodeReport | None:
        return nodes.read_node(self.api, name)

    def plan_node(self, order: Order, node: NodeReport) -> Plan:
        return node_actions.plan(self.api, order, node)

    def check_node(self, order: Order, name: str) -> Evidence:
        return node_actions.check(self.api, order, name)

    def plan_provider(self, order: Order) -> Plan:
        return server_actions.plan_start(self._servers(), order)

    def check_provider(self, order: Order, expect: Mapping[str, Any]) -> Evidence:
        return server_actions.check_start(self._servers(), expect)


def _is_server(job: JobReport) -> bool:
    return job.kind is JobKind.SERVER
