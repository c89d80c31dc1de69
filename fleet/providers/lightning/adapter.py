from collections.abc import Mapping
from functools import cached_property
from typing import Any

import msgspec

from fleet.providers.base import SPENDING_SETTING, Ability, Adapter, Evidence, FeedSpec, Finding, Order, Plan, Support
from fleet.providers.lightning import account, actions, logs
from fleet.providers.lightning.api import Lightning
from fleet.providers.lightning.job_metrics import read_job_metrics
from fleet.providers.lightning.jobs import is_multi_machine
from fleet.providers.lightning.listing import list_jobs, read_again
from fleet.providers.lightning.node_metrics import read_node_metrics
from fleet.providers.lightning.nodes import list_nodes
from fleet.providers.reports import ENDED_STATES, Incident, JobReport, LogTail, Report
from fleet.providers.settings import HISTORY_SETTING, Setting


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
        FeedSpec("metrics", every=2, essential=False, optional=True),
        FeedSpec("quotas", every=4, essential=False, optional=True),
        FeedSpec("incidents", every=10, essential=False, optional=True),
    )
    support = Support(
        shows=("jobs", "logs", "nodes", "metrics", "quotas", "cost"),
        verified="the published contract only",
        verbs=("stop", "rerun"),
    )

    @cached_property
    def api(self) -> Lightning:
        return Lightning(self.config, self.deadline)

    def test_connection(self) -> list[Finding]:
        return account.diagnose(self.api)

    def fetch(self, feed: str) -> Report:
        match feed:
            case "jobs":
                return list_jobs(self.api, self.stored_jobs, self.facts)
            case "jobs_metrics":
                return read_job_metrics(self.api, self.stored_jobs)
            case "nodes":
                return list_nodes(self.api, self.facts)
            case "metrics":
                return read_node_metrics(self.api, self.facts)
            case "quotas":
                return account.list_balances(self.api)
            case _:
                return account.learn_incidents(self.api, self.facts)

    def incidents(self) -> list[Incident]:
        return msgspec.convert(self.facts.get("incidents", []), list[Incident])

    def outcome(self, job: JobReport) -> list[JobReport]:
        """A job that only slipped between two pages comes back as it is."""
        fresh = read_again(self.api, job)
        return [msgspec.structs.replace(fresh, listed=fresh.state not in ENDED_STATES)] if fresh else []

    def job_abilities(self, job: JobReport) -> dict[str, Ability]:
        return actions.abilities(job)

    def read_job(self, job: JobReport) -> JobReport | None:
        return read_again(self.api, job)

    def plan_job(self, order: Order, job: JobReport) -> Plan:
        return actions.plan_stop(self.api, job) if order.verb == "stop" else actions.plan_rerun(self.api, order, job)

    def check_job(self, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
        return actions.check_stop(self.api, job) if order.verb == "stop" else actions.check_rerun(self.api, job, expect)

    def why_no_log(self, job: JobReport) -> str:
        return "None of its machines is listed." if is_multi_machine(job) and not job.ref["parts"] else ""

    def read_log(self, job: JobReport, part: str, max_bytes: int) -> LogTail:
        return logs.read_log(self.api, job, part, max_bytes)
