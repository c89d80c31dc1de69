"""The Nosana adapter: its settings, feeds, credit balance and connection test."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from fleet.providers.base import SPENDING_SETTING, Ability, Adapter, Evidence, FeedSpec, Finding, Order, Plan, Support
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.identity import ClusterIdentity, normal_url
from fleet.providers.json_api import Records
from fleet.providers.nosana import actions, schemas
from fleet.providers.nosana.client import Markets, NosanaClient, deployment_path, job_path
from fleet.providers.nosana.jobs import JobLister, JobReader, is_newly_posted
from fleet.providers.nosana.logs import read_log, why_no_log
from fleet.providers.nosana.metrics import read_job_metrics
from fleet.providers.reports import ENDED_STATES, JobKind, JobReport, LogTail, QuotaListing, QuotaReport, Report
from fleet.providers.settings import HISTORY_SETTING, Setting

_SMALL_PAGE = {"limit": 10}
_CONNECTION_HINTS = {
    Cause.AUTH: " Give an API key, which starts with nos_.",
    Cause.FORBIDDEN: " Watching needs the scopes deployments:read and jobs:read.",
    Cause.NOT_FOUND: " Check the address: Nosana's older host needs /api at its end, and the current one does not.",
}


class NosanaAdapter(Adapter):
    kind = "nosana"
    title = "Nosana"
    settings = (
        Setting("url", "url", "API address", "With any prefix, such as /api.", default="https://api.nosana.com"),
        Setting(
            "token",
            "secret",
            "API key",
            "To watch: deployments:read, jobs:read and credits:read. To act: deployments:write and jobs:write too.",
            required=True,
        ),
        HISTORY_SETTING,
        Setting(
            "gpus_per_job",
            "integer",
            "GPUs for each job",
            "Nosana does not say how many GPUs a node has. Set this to count GPUs and GPU-hours.",
            minimum=1,
            maximum=64,
        ),
        SPENDING_SETTING,
    )
    feeds = (
        FeedSpec("jobs"),
        FeedSpec("metrics", every=2, essential=False, optional=True),
        FeedSpec("quotas", every=4, essential=False, optional=True),
    )
    support = Support(
        ("jobs", "logs", "metrics", "quotas", "cost"),
        "the published contract only",
        ("stop", "extend", "rerun", "set_limit"),
    )
    # The only published limit is 3,000 calls a day, for GET /jobs/, which we never call. At this interval no call is
    # repeated more often than that.
    default_interval = 30

    @property
    def reader(self) -> JobReader:
        return JobReader(NosanaClient(self.config, self.deadline), self.config, Markets(self.facts), self.stored_jobs)

    def identity(self) -> ClusterIdentity:
        url, owner = normal_url(self.config["url"]), self.facts.get("owner")
        return ClusterIdentity.of([[url, self.config.get("token")]], [owner and [url, owner]])

    def learn_identity(self) -> None:
        raws = self.reader.client.get("/deployments", schemas.DeploymentPage, _SMALL_PAGE).deployments
        self._note_owner(Records[str]().read(raws, schemas.Deployment, lambda item: item.owner, lambda raw: "").items)

    def _note_owner(self, owners: Iterable[str]) -> None:
        """No route names the key's account. Its deployments do, once it has one."""
        if len(named := set(owners) - {""}) == 1:
            self.facts["owner"] = named.pop()

    def test_connection(self) -> list[Finding]:
        return _connection_findings(self.reader.client)

    def fetch(self, feed: str) -> Report:
        if feed == "metrics":
            return read_job_metrics(self.reader)
        if feed == "quotas":
            return QuotaListing(quotas=[_credit_balance(self.reader.client)])
        listing = JobLister(self.reader, self.deadline).list_jobs()
        self._note_owner(job.owner for job in listing.jobs if job.kind is JobKind.SERVICE)
        return listing

    def outcome(self, job: JobReport) -> list[JobReport]:
        fresh = self.read_job(job)
        if fresh is None and is_newly_posted(job):
            raise ProviderError(Cause.NOT_FOUND, f"Nosana does not show the new job {job.label} yet.")
        # One that is still live was posted during the poll, or slipped between two pages.
        return [msgspec.structs.replace(fresh, listed=fresh.state not in ENDED_STATES)] if fresh else []

    def job_abilities(self, job: JobReport) -> dict[str, Ability]:
        return (actions.deployment_abilities if job.kind is JobKind.SERVICE else actions.job_abilities)(job)

    def read_job(self, job: JobReport) -> JobReport | None:
        return self.reader.read_job(job)

    def plan_job(self, order: Order, job: JobReport) -> Plan:
        plan = actions.plan_deployment if job.kind is JobKind.SERVICE else actions.plan_job
        return plan(self.reader, order, job)

    def check_job(self, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
        check = actions.check_deployment if job.kind is JobKind.SERVICE else actions.check_job
        return check(self.reader, order, job, expect)

    def why_no_log(self, job: JobReport) -> str:
        return why_no_log(job)

    def read_log(self, job: JobReport, part: str, max_bytes: int) -> LogTail:
        return read_log(self.reader.client, job, part, max_bytes)


def _credit_balance(client: NosanaClient) -> QuotaReport:
    """This is Nosana's only budget."""
    balance = client.get("/credits/balance", schemas.Balance)
    return QuotaReport(
        key="credits",
        subject="Nosana account",
        scope="account",
        title="Credits",
        unit="USD",
        limit=balance.assigned_credits,
        used=balance.settled_credits,
        reserved=balance.reserved_credits,
        remaining=round(balance.assigned_credits - balance.settled_credits - balance.reserved_credits, 6),
        accumulates=True,
    )


def _connection_findings(client: NosanaClient) -> list[Finding]:
    try:
        findings = [Finding("ok", _check_read_scopes(client))]
    except ProviderError as error:
        return [Finding("error", f"{error}{_CONNECTION_HINTS.get(error.cause, '')}")]
    try:
        left = _credit_balance(client).remaining or 0
    except ProviderError as error:
        hint = " It needs the scope credits:read." if error.cause is Cause.FORBIDDEN else ""
        return [*findings, Finding("warning", f"The credit balance cannot be shown. {error}{hint}")]
    if left <= 0:
        return [*findings, Finding("warning", "No credits are left, so nothing can be started or extended.")]
    return [*findings, Finding("ok", f"${left:,.2f} of credits are left.")]


def _check_read_scopes(client: NosanaClient) -> str:
    raws = client.get("/deployments", schemas.DeploymentPage, _SMALL_PAGE).deployments
    for deployment in Records[str]().read(raws, schemas.Deployment, lambda item: item.id, lambda raw: "").items[:3]:
        page = client.find(deployment_path(deployment, "/jobs"), schemas.JobPage, _SMALL_PAGE)
        rows = Records[str]().read(page.jobs if page else [], schemas.JobRow, lambda row: row.job, lambda raw: "")
        if rows.items and client.find(job_path(rows.items[0]), schemas.Job) is not None:
            return "The key can read deployments and their jobs."
    return "The key can read deployments. There was no job to try the scope jobs:read on."
