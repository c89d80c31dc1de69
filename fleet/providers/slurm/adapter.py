"""Slurm: its settings, its feeds, and the connection test."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

import jwt

from fleet.providers.base import Ability, Adapter, Batch, Ceiling, Evidence, FeedSpec, Order, Plan, Support
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.identity import ClusterIdentity
from fleet.providers.reports import Finding, JobReport, LogTail, NodeReport, QuotaReport, Report, ReservationReport
from fleet.providers.settings import Setting
from fleet.providers.slurm import (
    actions,
    charges,
    holds,
    identity,
    logs,
    nodes,
    priorities,
    projects,
    quotas,
    racks,
    reruns,
    reservations,
    shortening,
)
from fleet.providers.slurm.client import Cluster
from fleet.providers.slurm.client.job_list import LONGEST_POLL, MAX_JOBS
from fleet.providers.slurm.jobs import history, listing
from fleet.providers.slurm.schemas import epoch_time, number_at
from fleet.providers.slurm.submission import SlurmRules
from fleet.providers.utils.commands import SSH_HOST_PATTERN, SSH_OPTIONS


class SlurmAdapter(Adapter):
    kind = "slurm"
    title = "Slurm"
    settings = (
        Setting("url", "url", "slurmrestd address", example="http://slurm.example.org:6820"),
        Setting(
            "user",
            "text",
            "Slurm user",
            "The user that the token was made for. AdminLevel=Operator lets it act on jobs; Admin, on nodes too.",
            pattern=r"[!-~]{1,128}",
            example="gpudeck",
        ),
        Setting("token", "secret", "Token", "From: scontrol token username=USER lifespan=SECONDS"),
        Setting(
            "history_days",
            "integer",
            "History to import",
            "Days of ended jobs to read from accounting at first.",
            default=30,
            maximum=3650,
        ),
        MAX_JOBS,
        Setting(
            "rack_feature",
            "text",
            "Rack feature",
            "How the features that name racks begin. With rack-, a node with the feature rack-A1 is in rack A1. "
            "Without this, a node's rack is its leaf switch or block in Slurm's topology.",
            pattern=r"[^\s,]{1,64}",
            example="rack-",
            advanced=True,
        ),
        Setting("command_prefix", "command", "Command prefix", example='["sudo", "-u", "slurm"]', server_only=True),
        Setting("ssh", "text", "Login host", pattern=SSH_HOST_PATTERN, example="gpudeck@login1", server_only=True),
        SSH_OPTIONS,
        Setting("submit_as", "command", "Submit as", example='["sudo", "-n", "-u", "{owner}"]', server_only=True),
        Setting("read_logs_as", "command", "Read logs as", example='["sudo", "-n", "-u", "{owner}"]', server_only=True),
    )
    feeds = (
        FeedSpec("nodes"),
        FeedSpec("jobs", longest=LONGEST_POLL),
        FeedSpec("history", every=4, essential=False),
        FeedSpec("quotas", every=4, essential=False, follows="jobs", longest=LONGEST_POLL),
        FeedSpec("projects", every=4, essential=False, optional=True, follows="jobs"),
        FeedSpec("priorities", every=8, essential=False, optional=True),
        FeedSpec("topology", essential=False, optional=True, seconds=racks.SECONDS),
    )
    support = Support(
        shows=("jobs", "logs", "nodes", "quotas", "projects"),
        verified="the real server (22.05, 24.11, 26.05)",
        verbs=(
            *("stop", "stop_array", "extend", "shorten", *holds.VERBS, "rerun"),
            *("drain", "resume", *reservations.VERBS),
        ),
    )

    _listed_nothing = False

    @classmethod
    def feeds_for(cls, values: Mapping[str, Any]) -> tuple[FeedSpec, ...]:
        """slurmrestd has no route for the parts of priorities, nor for the topology."""
        if not _has_commands(values):
            return tuple(spec for spec in cls.feeds if spec.name not in ("priorities", "topology"))
        return tuple(spec for spec in cls.feeds if not (spec.name == "topology" and values.get("rack_feature")))

    @classmethod
    def settings_problems(cls, values: Mapping[str, Any]) -> dict[str, str]:
        has_commands = _has_commands(values)
        problems = {}
        if "url" in values:
            problems = {name: "slurmrestd needs this too." for name in ("user", "token") if name not in values}
        elif not has_commands:
            problems["url"] = "Give slurmrestd's address. Without slurmrestd, set command_prefix or ssh in a TOML file."
        for name in ("submit_as", "read_logs_as"):
            if name in values and not (has_commands and any("{owner}" in word for word in values[name])):
                problems[name] = "This needs command_prefix or ssh, and {owner} in one of its words."
        if "ssh_options" in values and "ssh" not in values:
            problems["ssh_options"] = "This needs ssh."
        return problems

    @cached_property
    def cluster(self) -> Cluster:
        return Cluster(self.config, self.facts, self.deadline)

    def identity(self) -> ClusterIdentity:
        return identity.cluster_identity(self.cluster)

    def learn_identity(self) -> None:
        identity.note_nodes(self.cluster, self.cluster.ask(lambda source: source.nodes()).items)

    def test_connection(self) -> list[Finding]:
        findings = _findings_of(_check_rest, self.cluster) if self.cluster.has_rest else []
        return findings + (_findings_of(_check_commands, self.cluster) if self.cluster.has_commands else [])

    def describe(self) -> str:
        routes = [f"API v0.0.{self.cluster.api}"] if self.cluster.api else []
        routes += ["commands"] if self.cluster.has_commands else []
        return ", ".join(filter(None, [self.facts.get("release"), " and ".join(routes)]))

    def accounts(self) -> dict[str, list[list[str]]]:
        found: dict[str, list[list[str]]] = {}
        for lineage, users in self.facts.get("members", {}).items():
            for user in users.split(","):
                found.setdefault(user, []).append(lineage.split(","))
        return found

    def submission_rules(self, quotas: Sequence[QuotaReport]) -> SlurmRules:
        return SlurmRules(self.facts, quotas)

    def token_expiry(self) -> datetime | None:
        if not self.cluster.has_rest:
            return None
        try:
            claims = jwt.decode(self.cluster.rest.token(), options={"verify_signature": False})
        except (jwt.PyJWTError, ProviderError):
            return None
        return epoch_time(number_at(claims, "exp"))

    def fetch(self, feed: str) -> Report:
        if feed == "history":
            return history.fetch_history(self.cluster)
        if feed == "quotas":
            return quotas.fetch_quotas(self.cluster, self.downloads)
        if feed == "projects":
            return projects.fetch_projects(self.cluster, self.downloads)
        if feed == "priorities":
            return priorities.fetch_priorities(self.cluster)
        if feed == "topology":
            return racks.fetch_topology(self.cluster)
        try:
            if feed != "jobs":
                return nodes.fetch_nodes(self.cluster)
            jobs, self._listed_nothing = listing.fetch_jobs(self.cluster, self.stored_jobs, self.downloads)
            return jobs
        except ProviderError as error:
            error.learned = {"commands": None}  # Slurm may have been upgraded
            raise

    def outcome(self, job: JobReport) -> list[JobReport]:
        # The controller lists all its jobs at one moment, so only an empty list can be wrong about one.
        if self._listed_nothing and (now := listing.read_job(self.cluster, job.native_id)):
            return [now]
        try:
            return history.outcome(self.cluster, job)
        except ProviderError as error:
            # NOT_OFFERED would answer for the other jobs too, before the controller was asked about them.
            if error.cause is Cause.NOT_FOUND or (error.cause is Cause.NOT_OFFERED and self._listed_nothing):
                return []
            raise

    def job_abilities(self, job: JobReport) -> dict[str, Ability]:
        others = actions.job_abilities(self.cluster, job) | holds.abilities(self.cluster, job)
        return others | {"shorten": shortening.ability(self.cluster, job)}

    def node_abilities(self, node: NodeReport) -> dict[str, Ability]:
        return actions.node_abilities(self.cluster, node)

    def quota_covers(self, quota: QuotaReport, job: JobReport) -> bool:
        return charges.quota_covers(self.facts.get("limits", {}), quota, job)

    def reservation_abilities(self) -> dict[str, Ability]:
        return reservations.abilities(self.cluster)

    def reservation_command(self, verb: str, reservation: ReservationReport) -> str:
        return reservations.command_line(verb, reservation)

    def why_no_log(self, job: JobReport) -> str:
        return logs.why_no_log(self.cluster, job)

    def read_log(self, job: JobReport, part: str, max_bytes: int) -> LogTail:
        return logs.read_log(self.cluster, job, part, max_bytes)

    def log_locations(self, job: JobReport) -> list[str]:
        return logs.log_locations(job)

    def failure_logs(self, job: JobReport, max_bytes: int) -> Iterator[LogTail]:
        return logs.failure_logs(self.cluster, job, max_bytes)

    def time_ceiling(self, job: JobReport) -> Ceiling | None:
        return actions.wall_ceiling(self.facts.get("limits", {}), job)

    def reservation_ceilings(self, job: JobReport, reservations: Sequence[ReservationReport]) -> list[Ceiling]:
        return actions.stored_reservation_ceilings(self.facts.get("limits", {}), job, reservations)

    def limit_after_rerun(self, job: JobReport) -> Ceiling | None:
        return actions.limit_after_requeue(self.facts.get("limits", {}), job) if actions.is_requeue(job) else None

    def read_job(self, job: JobReport) -> JobReport | None:
        return listing.read_job(self.cluster, job.native_id)

    def plan_job(self, order: Order, job: JobReport) -> Plan:
        if order.verb in holds.VERBS:
            return holds.plan(self.cluster, order, job)
        if order.verb == "shorten":
            return shortening.plan(self.cluster, order, job)
        return actions.plan_job(self.cluster, order, job)

    def check_job(self, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
        if order.verb in holds.VERBS:
            return holds.check(self.cluster, order, job, expect)
        if order.verb == "shorten":
            return shortening.check(self.cluster, job, expect)
        return actions.check_job(self.cluster, order, job, expect)

    def batch_rerun_ability(self, job: JobReport) -> Ability:
        return reruns.ability(self.cluster, job)

    def why_no_exclusion(self) -> str:
        return ""

    def plan_reruns(self, order: Order, jobs: Sequence[JobReport]) -> Batch:
        return reruns.plan(self.cluster, order, jobs)

    def check_reruns(self, order: Order, jobs: Sequence[JobReport], expect: Mapping[str, Any]) -> Evidence:
        return reruns.check(self.cluster, order, jobs, expect)

    def read_node(self, name: str) -> NodeReport | None:
        return next((node for node in nodes.fetch_nodes(self.cluster).nodes if node.name == name), None)

    def plan_node(self, order: Order, node: NodeReport) -> Plan:
        return actions.plan_node(self.cluster, order, node)

    def check_node(self, order: Order, name: str) -> Evidence:
        return actions.check_node(order, self.read_node(name))

    def plan_reservation(self, order: Order, wanted: ReservationReport) -> Plan:
        return reservations.plan(self.cluster, order, wanted)

    def check_reservation(self, order: Order, wanted: ReservationReport, expect: Mapping[str, Any]) -> Evidence:
        return reservations.check(self.cluster, order, wanted, expect)


def _has_commands(values: Mapping[str, Any]) -> bool:
    return "command_prefix" in values or "ssh" in values


# Test connection: what works, and the cause of what does not.


def _findings_of(check: Callable[[Cluster], list[Finding]], cluster: Cluster) -> list[Finding]:
    try:
        return check(cluster)
    except ProviderError as error:
        return [Finding("error", str(error))]


def _check_rest(cluster: Cluster) -> list[Finding]:
    version = cluster.rest.discover()
    listed = len(cluster.rest.nodes().items)
    release = cluster.facts.get("release", "")
    found = f"Connected to Slurm {release} through API v0.0.{version}. It lists {listed:,} nodes."
    findings = [Finding("ok", found), _check_rights(cluster)]
    lacking = [what for what, since in (("drain and resume", 39), ("rerun", 45)) if version < since]
    if lacking and not cluster.has_commands:
        advice = "Add command_prefix or ssh with 'gpudeck apply' to have them."
        findings.append(Finding("warning", f"This slurmrestd has no route for {', or for '.join(lacking)}. {advice}"))
    return findings


def _check_rights(cluster: Cluster) -> Finding:
    user = cluster.config["user"]
    try:
        level = cluster.rest.own_user().admin_level
    except ProviderError as error:
        why = "slurmrestd offers no accounting." if error.cause is Cause.NOT_OFFERED else str(error)
        return Finding("warning", f"The rights of {user} could not be checked, and history may be missing. {why}")
    if user == "root" or level == "ADMINISTRATOR":
        return Finding("ok", f"{user} may act on every job and node.")
    if level == "OPERATOR":
        return Finding("warning", f"Missing right: {user} may act on jobs, but draining needs AdminLevel=Admin.")
    return Finding(
        "warning",
        f"Missing right: {user} cannot stop or extend other people's jobs, nor see them where PrivateData is set. "
        f"Run: sacctmgr modify user {user} set AdminLevel=Operator (or Admin, to drain nodes too).",
    )


def _check_commands(cluster: Cluster) -> list[Finding]:
    cluster.commands.discover()
    cluster.commands.ping()
    listed = len(cluster.commands.nodes().items)
    where = f"on {cluster.config['ssh']}" if cluster.config.get("ssh") else "on this machine"
    return [Finding("ok", f"Slurm's commands work {where}. They list {listed:,} nodes.")]
