"""The JupyterHub adapter: its settings, feeds and connection test."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from fleet.providers.base import PROGRESS_FEED, Ability, Adapter, Evidence, FeedSpec, Finding, Order, Plan, Support
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.identity import ClusterIdentity, normal_url
from fleet.providers.jupyterhub import actions, schemas
from fleet.providers.jupyterhub.client import JupyterHubClient
from fleet.providers.jupyterhub.jobs import (
    PROFILES_EXAMPLE,
    JobReader,
    gpu_request,
    parse_profiles,
    ref_of,
    removed_report,
)
from fleet.providers.jupyterhub.projects import list_groups
from fleet.providers.reports import ENDED_STATES, JobReport, Report
from fleet.providers.settings import Setting
from fleet.providers.utils.progress import read_progress
from fleet.providers.utils.text import clean

REQUIRED_SCOPES = ("list:users", "read:servers")


class JupyterHubAdapter(Adapter):
    kind = "jupyterhub"
    title = "JupyterHub"
    fronts_jobs = True
    settings = (
        Setting(
            "url",
            "url",
            "Address",
            "Of the hub, with any path that comes before /hub/.",
            required=True,
            example="https://hub.example.org",
        ),
        Setting("token", "secret", "Token", "The API token of a service with a role on the hub.", required=True),
        Setting("public_url", "url", "Public address", "Where people reach the hub, if that differs. For Open links."),
        Setting("gpu_option", "text", "GPU option", "The spawn option that holds the number of GPUs.", default="gpus"),
        Setting(
            "profiles", "text", "GPUs by profile", "Used where the GPU option is not set.", example=PROFILES_EXAMPLE
        ),
        Setting(
            "profile_option", "text", "Profile option", "The spawn option that names the profile.", default="profile"
        ),
        Setting(
            "history_days",
            "integer",
            "Days of stopped servers",
            "Servers that stopped within these days are imported, and can be started again.",
            default=7,
            minimum=1,
            maximum=365,
        ),
    )
    feeds = (
        FeedSpec("jobs"),
        FeedSpec("projects", every=40, essential=False, optional=True, longest=600),
        PROGRESS_FEED,
    )
    support = Support(("servers", "start progress", "projects"), "the real server (5.5, 6.1)", ("stop", "rerun"))

    @classmethod
    def settings_problems(cls, values: Mapping[str, Any]) -> dict[str, str]:
        problems = {}
        if values.get("url", "").endswith("/hub/api"):
            problems["url"] = "Leave out /hub/api: gpudeck adds it."
        try:
            parse_profiles(values.get("profiles") or "")
        except ValueError as error:
            problems["profiles"] = str(error)
        return problems

    @cached_property
    def client(self) -> JupyterHubClient:
        return JupyterHubClient(self.config, self.deadline)

    @cached_property
    def reader(self) -> JobReader:
        return JobReader(self.client, self.config)

    def describe(self) -> str:
        return f"version {self.facts['version']}" if self.facts.get("version") else ""

    def identity(self) -> ClusterIdentity:
        return ClusterIdentity.of(normal_url(url) for url in (self.config["url"], self.config["public_url"]) if url)

    def test_connection(self) -> list[Finding]:
        try:
            identity = self._read_identity()
            servers = self.reader.running_servers()
        except ProviderError as error:
            hint = " Check the address: it ends before /hub/." if error.cause is Cause.NOT_FOUND else ""
            return [Finding("error", f"{error}{hint}")]
        findings = [Finding("ok", f"Connected to JupyterHub {self.facts['version']} as {clean(identity.name)}.")]
        for names, doing in (
            (("list:users",), "list users"),
            (("read:servers",), "see servers"),
            (actions.STOP_SCOPES, "stop servers"),
            (actions.START_SCOPES, "start servers"),
            (("admin:server_state",), "see which pod or batch job a server runs as"),
        ):
            held = actions.scopes_named(identity.scopes, names)
            if not held:
                findings.append(Finding("warning", f"The token cannot {doing}: it lacks the scope {names[0]}."))
            elif all("!" in scope for scope in held):
                limits = clean(", ".join(sorted({scope.partition("!")[2] for scope in held})))
                findings.append(Finding("warning", f"The token can {doing} only for {limits}."))
        if servers and all(gpu_request(listed.server, self.config).gpus is None for listed in servers):
            unknown = f"GPUs will be unknown: no running server has the option {clean(self.config['gpu_option'])}."
            findings.append(Finding("warning", f"{unknown} Set the GPU option, or GPUs by profile."))
        return findings

    def _read_identity(self) -> schemas.Identity:
        identity = self.client.identity()
        # Without read:servers the hub lists users as if none had a server.
        if missing := [name for name in REQUIRED_SCOPES if not actions.scopes_named(identity.scopes, [name])]:
            raise ProviderError(Cause.FORBIDDEN, f"The token cannot list servers: it lacks {' and '.join(missing)}.")
        self.facts.update(
            version=self.client.version(),
            scopes=sorted(actions.scopes_named(identity.scopes, actions.STOP_SCOPES + actions.START_SCOPES)),
        )
        return identity

    def fetch(self, feed: str) -> Report:
        if feed == PROGRESS_FEED.name:
            return read_progress(self.stored_jobs.starting_jobs(), self.reader.read_start)
        if feed == "projects":
            return list_groups(self.client)
        self._read_identity()
        return self.reader.list_jobs(self.stored_jobs)

    def job_abilities(self, job: JobReport) -> dict[str, Ability]:
        return actions.job_abilities(job, self.facts.get("scopes", []))

    def read_job(self, job: JobReport) -> JobReport:
        fresh = self._read(job)
        if fresh is None:  # a start would make a new server, with none of its options
            raise ProviderError(Cause.REFUSED, actions.REMOVED)
        return fresh

    def _read(self, job: JobReport) -> JobReport | None:
        ref = ref_of(job)
        listed = self.client.server(ref.user, ref.server)
        if listed is None:
            return None
        fresh = self.reader.report(listed, self.stored_jobs.jobs([job.native_id]).get(job.native_id, job))
        if fresh is None:
            raise ProviderError(Cause.REFUSED, "The hub is busy with this server, and is about to start or rename it.")
        return fresh

    def plan_job(self, order: Order, job: JobReport) -> Plan:
        return (actions.plan_start if job.state in ENDED_STATES else actions.plan_stop)(self.client, job)

    def check_job(self, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
        if fresh := self._read(job):
            return actions.check_job(self.client, order.verb, expect, fresh)
        ended = [] if job.state in ENDED_STATES else [removed_report(job)]
        return Evidence(order.verb == "stop", actions.REMOVED, ended)
