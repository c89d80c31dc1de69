"""The Lightning AI adapter: its settings, feeds and connection test, and the account's balances and incidents."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import msgspec

from fleet.providers.base import SPENDING_SETTING, Ability, Adapter, Evidence, FeedSpec, Finding, Order, Plan, Support
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.identity import ClusterIdentity, normal_url
from fleet.providers.json_api import ABSENT, Records, all_pages, read_where_allowed
from fleet.providers.lightning import actions, schemas
from fleet.providers.lightning.client import PAGE_SIZE, LightningClient, Project
from fleet.providers.lightning.jobs import is_multi_machine, list_jobs, read_job
from fleet.providers.lightning.logs import read_log
from fleet.providers.lightning.metrics import read_job_metrics, read_node_metrics
from fleet.providers.lightning.nodes import list_machines, list_nodes
from fleet.providers.reports import (
    ENDED_STATES,
    Incident,
    JobReport,
    LogTail,
    ProjectListing,
    ProjectReport,
    QuotaListing,
    QuotaReport,
    Report,
)
from fleet.providers.settings import HISTORY_SETTING, Setting
from fleet.providers.utils.text import clean

MAX_INCIDENTS = 10
_CLOSED_STATUSES = ("RESOLVED", "CLOSED")


class LightningAdapter(Adapter):
    kind = "lightning"
    title = "Lightning AI"
    default_interval = 30
    settings = (
        Setting("url", "url", "Address", default="https://lightning.ai", example="https://lightning.ai"),
        Setting(
            "user_id",
            "text",
            "User id",
            "The id that goes with the API key. Leave it empty for a key or login token that works alone.",
            pattern=r"[!-9;-~]{1,128}",
            example="the value of LIGHTNING_USER_ID",
        ),
        Setting("token", "secret", "API key", "The value of LIGHTNING_API_KEY.", required=True),
        HISTORY_SETTING,
        SPENDING_SETTING,
    )
    feeds = (
        FeedSpec("jobs"),
        FeedSpec("jobs_metrics", every=2, essential=False, optional=True),
        FeedSpec("nodes", every=2, optional=True),
        FeedSpec("metrics", every=2, essential=False, optional=True, follows="nodes"),
        FeedSpec("quotas", every=4, essential=False, optional=True),
        FeedSpec("projects", every=8, essential=False, optional=True, follows="quotas"),
        FeedSpec("incidents", every=10, essential=False, optional=True),
    )
    support = Support(
        shows=("jobs", "logs", "nodes", "metrics", "quotas", "projects", "cost"),
        verified="the published contract only",
        verbs=("stop", "rerun"),
    )

    @cached_property
    def client(self) -> LightningClient:
        return LightningClient(self.config, self.deadline)

    def identity(self) -> ClusterIdentity:
        """Jobs belong to projects, so two members of one project report the same jobs."""
        url = normal_url(self.config["url"])
        account = self.config["user_id"] or self.config.get("token")
        return ClusterIdentity.of([[url, account]], ([url, project] for project in self.facts.get("projects", ())))

    def learn_identity(self) -> None:
        self.client.projects()
        self.facts["projects"] = self.client.project_ids

    def test_connection(self) -> list[Finding]:
        return _connection_findings(self.client)

    def fetch(self, feed: str) -> Report:
        match feed:
            case "jobs":
                listing = list_jobs(self.client, self.stored_jobs, self.facts)
                self.facts["projects"] = self.client.project_ids
                return listing
            case "jobs_metrics":
                return read_job_metrics(self.client, self.stored_jobs)
            case "nodes":
                return list_nodes(self.client, self.facts, self.downloads)
            case "metrics":
                return read_node_metrics(self.client, self.facts, self.downloads)
            case "quotas":
                return _list_balances(self.client, self.downloads.once("projects", self.client.projects))
            case "projects":
                return _list_teamspaces(self.downloads.once("projects", self.client.projects))
            case _:
                return _read_incidents(self.client, self.facts)

    def incidents(self) -> list[Incident]:
        return msgspec.convert(self.facts.get("incidents", []), list[Incident])

    def outcome(self, job: JobReport) -> list[JobReport]:
        """A job that only slipped between two pages comes back as it is."""
        fresh = read_job(self.client, job)
        return [msgspec.structs.replace(fresh, listed=fresh.state not in ENDED_STATES)] if fresh else []

    def job_abilities(self, job: JobReport) -> dict[str, Ability]:
        return actions.job_abilities(job)

    def read_job(self, job: JobReport) -> JobReport | None:
        return read_job(self.client, job)

    def plan_job(self, order: Order, job: JobReport) -> Plan:
        return (
            actions.plan_stop(self.client, job) if order.verb == "stop" else actions.plan_rerun(self.client, order, job)
        )

    def check_job(self, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
        return (
            actions.check_stop(self.client, job)
            if order.verb == "stop"
            else actions.check_rerun(self.client, job, expect)
        )

    def why_no_log(self, job: JobReport) -> str:
        return "None of its machines is listed." if is_multi_machine(job) and not job.ref["parts"] else ""

    def read_log(self, job: JobReport, part: str, max_bytes: int) -> LogTail:
        return read_log(self.client, job, part, max_bytes)


def _connection_findings(client: LightningClient) -> list[Finding]:
    try:
        user = client.get("/v1/auth/user", schemas.User)
        projects = client.projects().items
    except ProviderError as error:
        hint = " Check user_id and token: an API key goes with its own user's id." if error.cause is Cause.AUTH else ""
        return [Finding("error", f"{error}{hint}")]
    findings = [Finding("ok", f"Signed in as {clean(user.username or user.id or 'an unnamed user', 80)}.")]

    def jobs() -> list[Finding]:
        query = {"standalone": True, "limit": 1}
        read, refusals = read_where_allowed(lambda project: client.page(f"{project.path}/jobs", query), projects)
        text = f"The jobs of {len(read)} of {len(projects)} projects can be read."
        named = [Finding("warning", f"{clean(project.name, 80)}: {error}") for project, error in refusals[:5]]
        return [Finding("ok" if read else "error", text), *named]

    def nodes() -> list[Finding]:
        return [Finding("ok", f"Nodes found: {len(list_machines(client, {}).items):,}.")]

    def balances() -> list[Finding]:
        return [Finding("ok", f"Balances found: {len(_list_balances(client, client.projects()).quotas):,}.")]

    return findings + _probe("Jobs", jobs) + _probe("Nodes", nodes) + _probe("Balances", balances)


def _probe(what: str, check: Callable[[], list[Finding]]) -> list[Finding]:
    try:
        return check()
    except ProviderError as error:
        return [Finding("warning" if error.cause in ABSENT else "error", f"{what} cannot be shown. {error}")]


def _list_teamspaces(projects: Records[Project]) -> ProjectListing:
    reports = [
        ProjectReport(name=item.name, kind="teamspace", description="" if item.title == item.name else item.title)
        for item in projects.items
    ]
    return ProjectListing(projects=reports, **projects.caveats())


def _list_balances(client: LightningClient, projects: Records[Project]) -> QuotaListing:
    def read(project: Project) -> QuotaReport:
        return _balance_report(project, client.get(f"{project.path}/billing/balance", schemas.Balance))

    quotas, refusals = read_where_allowed(read, projects.items)
    # A member who may not read the billing may still see the balance in the list of projects.
    quotas += [_balance_report(each, schemas.Balance(each.balance)) for each, _ in refusals if each.balance is not None]
    if refusals and not quotas:
        raise refusals[0][1]
    unreadable = {f"balance:{project.id}" for project, _ in refusals}
    return QuotaListing(quotas=quotas, unreadable=unreadable, complete=projects.complete, notices=[*projects.notices])


def _balance_report(project: Project, balance: schemas.Balance) -> QuotaReport:
    limit = balance.balance_limit
    return QuotaReport(
        key=f"balance:{project.id}",
        subject=project.name,
        scope="project",
        title="Credit balance",
        remaining=balance.balance,
        accumulates=True,
        project=project.name,
        details={"Balance limit (its meaning is not published)": f"{limit:,.2f}"} if limit else {},
    )


def _read_incidents(client: LightningClient, facts: dict[str, Any]) -> Report:
    """Newer versions of the vendor's client no longer have this route."""

    def read(project: Project) -> list[msgspec.Raw]:
        def page(token: str | None) -> tuple[list[msgspec.Raw], str | None]:
            query = {"projectId": project.id, "pageSize": PAGE_SIZE, "pageToken": token}
            reply = client.page("/v1/incidents", query)
            return reply.incidents or [], reply.next_page_token or None

        return all_pages(page)

    lists, refusals = read_where_allowed(read, client.projects().items)
    if refusals and not lists:
        error = refusals[0][1]
        error.learned = {"incidents": []}  # nothing would ever say that they are over
        raise error
    raws = [raw for each in lists for raw in each]
    found = Records[Incident]().read(raws, schemas.Incident, _open_incident, lambda record: record["id"])
    distinct = sorted(dict.fromkeys(found.items), key=lambda incident: not incident.critical)  # projects share them
    facts["incidents"] = msgspec.json.decode(msgspec.json.encode(distinct[:MAX_INCIDENTS]))
    more = len(distinct) - MAX_INCIDENTS
    return Report(notices=found.notices + ([f"{more:,} more incidents are not shown."] if more > 0 else []))


def _open_incident(record: schemas.Incident) -> Incident | None:
    if schemas.past_time(record.ended_at) or (record.status or "").upper().rpartition("_")[2] in _CLOSED_STATUSES:
        return None
    critical = record.severity == "INCIDENT_SEVERITY_CRITICAL"
    title = clean(record.title or "Incident", 120)
    return Incident(title, clean(record.message or "", 300), critical, schemas.past_time(record.started_at))
