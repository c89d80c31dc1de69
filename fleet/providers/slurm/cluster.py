"""One cluster, reached through slurmrestd, Slurm's commands or both. Reads prefer slurmrestd."""

import contextlib
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import JobReport, NodeListing
from fleet.providers.slurm import waits, wire
from fleet.providers.slurm.cli import Commands
from fleet.providers.slurm.jobs import live_report
from fleet.providers.slurm.nodes import node_listing
from fleet.providers.slurm.replies import Records
from fleet.providers.slurm.rest import Rest
from fleet.providers.slurm.source import Source
from fleet.providers.utils.deadline import Deadline

T = TypeVar("T")


class Cluster:
    def __init__(self, config: Mapping[str, Any], facts: dict[str, Any], deadline: Deadline) -> None:
        self.config = config
        self.facts = facts
        self.deadline = deadline
        self.has_rest = bool(config.get("url"))
        self.has_commands = config.get("command_prefix") is not None or bool(config.get("ssh"))

    @cached_property
    def rest(self) -> Rest:
        return Rest(self.config, self.facts, self.deadline)

    @cached_property
    def commands(self) -> Commands:
        return Commands(self.config, self.facts, self.deadline)

    @property
    def api(self) -> int:
        """The REST version last found, or 0. Makes no call."""
        return self.facts.get("api", 0) if self.has_rest else 0

    def ask(self, question: Callable[[Source], T]) -> T:
        if self.has_rest:
            try:
                return question(self.rest)
            except ProviderError as error:
                if error.cause is not Cause.NOT_OFFERED or not self.has_commands:
                    raise
        return question(self.commands)

    def ask_if_offered(self, question: Callable[[Source], list[T]]) -> list[T] | None:
        try:
            return self.ask(question)
        except ProviderError as error:
            if error.cause is not Cause.NOT_OFFERED:
                raise
            return None

    def node_listing(self) -> NodeListing:
        nodes = self.ask(lambda source: source.nodes())
        partitions = self.ask_if_offered(lambda source: source.partitions())
        reservations = self.ask_if_offered(lambda source: source.reservations())
        listing = node_listing(nodes, partitions or [], reservations or [])
        for what, found in (("partitions", partitions), ("reservations", reservations)):
            if found is None:
                listing.notices.append(f"slurmrestd does not list {what} here.")
        return listing

    def live_jobs(self, question: Callable[[Source], Records[wire.Job]]) -> Records[wire.Job]:
        """slurmrestd cuts long lists of array tasks short. The commands can give them whole."""
        records = self.ask(question)
        cut = {job.job_id: job for job in records.items if "..." in (job.array_task_string or "")}
        if cut and self.has_rest and self.has_commands:
            with contextlib.suppress(ProviderError):  # then those rows stay as they are, and say so
                for whole in question(self.commands).items:
                    if whole.job_id in cut and whole.array_task_string:
                        cut[whole.job_id].array_task_string = whole.array_task_string
        return records

    def report(self, job: wire.Job) -> JobReport:
        return live_report(job, waits.waits_on(self.facts, job))

    def family(self, job_id: str) -> list[JobReport]:
        """The controller's record of a job; with an array's id, the records of all its tasks."""
        try:
            records = self.live_jobs(lambda source: source.job(job_id))
        except ProviderError as error:
            if error.cause is Cause.NOT_FOUND:
                return []
            raise
        reports = records.convert(self.report, lambda job: job.job_id)
        if job_id in records.unreadable:
            raise ProviderError(Cause.BAD_REPLY, f"Slurm's record of job {job_id} cannot be read.")
        return [report for report in reports if job_id in (report.native_id, report.group)]

    def job(self, job_id: str) -> JobReport | None:
        return next((report for report in self.family(job_id) if report.native_id == job_id), None)
