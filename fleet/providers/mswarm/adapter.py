"""The mswarm adapter: its settings, feeds and connection test."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from fleet.providers.base import Ability, Adapter, Evidence, FeedSpec, Finding, Order, Plan, Support
from fleet.providers.errors import ProviderError
from fleet.providers.identity import ClusterIdentity, normal_url
from fleet.providers.mswarm import actions
from fleet.providers.mswarm.client import JOB_GONE, MswarmClient
from fleet.providers.mswarm.jobs import JobReader, job_rows
from fleet.providers.mswarm.nodes import node_report, quota_reports
from fleet.providers.reports import JobReport, JobState, LogTail, NodeListing, QuotaListing, Report
from fleet.providers.settings import Setting


class MswarmAdapter(Adapter):
    kind = "mswarm"
    title = "mswarm"
    settings = (
        Setting(
            "url",
            "url",
            "Node address",
            "The node answers on loopback only: run gpudeck on its machine, or give the near end of a tunnel.",
            required=True,
            example="http://127.0.0.1:18083",
        ),
        Setting("node_id", "text", "Node id", "MSWARM_SELF_HOSTED_NODE_ID on the node.", required=True),
        Setting(
            "secret",
            "secret",
            "Signing secret",
            "MSWARM_SELF_HOSTED_INVOCATION_SIGNING_SECRET on the node.",
            required=True,
        ),
        Setting(
            "node_name",
            "text",
            "Machine name",
            "Its host name, by which GPU readings of the same site find it. Default: the node id.",
            pattern=r"[\w.-]{1,255}",
            example="gpu01",
        ),
        Setting("history_days", "integer", "History to import", "Days of ended jobs.", default=30, maximum=3650),
    )
    # Each feed makes the node probe its tools, which it should not do more than once in 10 seconds.
    default_interval = 20
    feeds = (
        FeedSpec("jobs"),
        FeedSpec("nodes", every=2, follows="jobs"),
        FeedSpec("quotas", every=4, essential=False, follows="jobs"),
    )
    support = Support(("jobs", "logs", "nodes", "quotas"), "the published contract only", ("stop", "rerun"))

    @cached_property
    def reader(self) -> JobReader:
        return JobReader(MswarmClient(self.config, self.deadline), self.facts, self.stored_jobs, self.deadline)

    def identity(self) -> ClusterIdentity:
        return ClusterIdentity.of([[normal_url(self.config["url"]), self.config["node_id"]]])

    def test_connection(self) -> list[Finding]:
        try:
            ops = self.reader.client.ops()
        except ProviderError as error:
            return [Finding("error", str(error))]
        findings = [
            Finding("ok", f"Connected to node {self.config['node_id']}. It lists {len(ops.queue.jobs):,} jobs.")
        ]
        if not ops.capabilities.accelerators.gpu.count:
            findings.append(
                Finding("warning", "The node reports no GPU. It has none, or its nvidia-smi failed or was slow.")
            )
        return findings

    def fetch(self, feed: str) -> Report:
        ops = self.downloads.once("ops", self.reader.client.ops)
        if feed == "jobs":
            return self.reader.list_jobs(ops)
        if feed == "quotas":
            tenants = {row.tenant_id for row in job_rows(ops).items if row.tenant_id}
            return QuotaListing(quotas=quota_reports(self.reader.node_name, ops, tenants))
        return NodeListing(nodes=[node_report(self.reader.node_name, ops, self.reader.gpus_held(ops))])

    def outcome(self, job: JobReport) -> list[JobReport]:
        return self.reader.outcome(job)

    def job_abilities(self, job: JobReport) -> dict[str, Ability]:
        return actions.job_abilities(job)

    def why_no_log(self, job: JobReport) -> str:
        return JOB_GONE if job.state is JobState.LOST else ""

    def read_log(self, job: JobReport, part: str, max_bytes: int) -> LogTail:
        return self.reader.read_log(job, part, max_bytes)

    def read_job(self, job: JobReport) -> JobReport | None:
        return self.reader.read_job(job.ref)

    def plan_job(self, order: Order, job: JobReport) -> Plan:
        return actions.plan_job(self.reader, order, job)

    def check_job(self, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
        return actions.check_job(self.reader, order, job, expect)
