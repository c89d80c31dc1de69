from collections.abc import Mapping
from typing import Any

import msgspec

from fleet.providers.base import SPENDING_SETTING, Ability, Adapter, Evidence, FeedSpec, Finding, Order, Plan, Support
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.nosana import abilities, deployment_actions, job_actions, logs
from fleet.providers.nosana.account import Account
from fleet.providers.nosana.api import NosanaApi
from fleet.providers.nosana.credits import read_credits
from fleet.providers.nosana.diagnosis import diagnose
from fleet.providers.nosana.jobs import is_awaited
from fleet.providers.nosana.listing import Lister
from fleet.providers.nosana.markets import Markets
from fleet.providers.nosana.metrics import read_metrics
from fleet.providers.reports import ENDED_STATES, JobKind, JobReport, LogTail, QuotaListing, Report
from fleet.providers.settings import HISTORY_SETTING, Setting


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
    default_interval = 30  # Nosana's tightest published limit is one call in 29 s

    @property
    def account(self) -> Account:
        return Account(NosanaApi(self.config, self.deadline), self.config, Markets(self.facts), self.stored_jobs)

    def test_connection(self) -> list[Finding]:
        return diagnose(self.account.api)

    def fetch(self, feed: str) -> Report:
        if feed == "metrics":
            return read_metrics(self.account)
        if feed == "quotas":
            return QuotaListing(quotas=[read_credits(self.account.api)])
        return Lister(self.account, self.deadline).run()

    def outcome(self, job: JobReport) -> list[JobReport]:
        fresh = self.read_job(job)
        if fresh is None and is_awaited(job):
            raise ProviderError(Cause.NOT_FOUND, f"Nosana does not show the new job {job.label} yet.")
        # One that is still live was posted during the poll, or slipped between two pages.
        return [msgspec.structs.replace(fresh, listed=fresh.state not in ENDED_STATES)] if fresh else []

    def job_abilities(self, job: JobReport) -> dict[str, Ability]:
        return (abilities.deployment_abilities if job.kind is JobKind.SERVICE else abilities.job_abilities)(job)

    def read_job(self, job: JobReport) -> JobReport | None:
        return self.account.read(job)

    def plan_job(self, order: Order, job: JobReport) -> Plan:
        plan = deployment_actions.plan if job.kind is JobKind.SERVICE else job_actions.plan
        return plan(self.account, order, job)

    def check_job(self, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
        check = deployment_actions.check if job.kind is JobKind.SERVICE else job_actions.check
        return check(self.account, order, job, expect)

    def why_no_log(self, job: JobReport) -> str:
        return logs.why_no_log(job)

    def read_log(self, job: JobReport, part: str, max_bytes: int) -> LogTail:
        return logs.read_log(self.account.api, job, part, max_bytes)
