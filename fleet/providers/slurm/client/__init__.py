"""The connection to one cluster, through slurmrestd, Slurm's commands or both."""

import contextlib
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol, TypeVar

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records
from fleet.providers.slurm import schemas
from fleet.providers.slurm.client.commands import Commands
from fleet.providers.slurm.client.job_list import JobFilter
from fleet.providers.slurm.client.rest import Rest
from fleet.providers.utils.deadline import Deadline

T = TypeVar("T")


class Source(Protocol):
    """The questions that slurmrestd and Slurm's commands can both answer."""

    def learn_names(self) -> None:
        """Puts the host of the primary controller into the facts, and the cluster's name where it is given."""

    def jobs(self, keep: JobFilter, job_id: str = "") -> Records[schemas.Job]:
        """What `keep` returns of all jobs. With an id it is shown that job or all of that array, and perhaps others."""

    def job_resources(self, job_id: str) -> list[schemas.JobResources]: ...

    def nodes(self) -> Records[schemas.Node]: ...

    def partitions(self) -> list[schemas.Partition]: ...

    def reservations(self) -> list[schemas.Reservation]: ...

    def past_jobs(self, start: int, end: int) -> Records[schemas.PastJob]: ...

    def past_job(self, job_id: str) -> Records[schemas.PastJob]: ...

    def qos(self) -> list[schemas.Qos]: ...

    def associations(self) -> list[schemas.Association]: ...

    def accounts(self) -> list[schemas.Account]:
        """Those of every cluster, each with its own and its inherited coordinators."""


class Cluster:
    """Reads go to slurmrestd where it offers them, and otherwise to the commands."""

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

    def live_jobs(self, keep: JobFilter, job_id: str = "") -> Records[schemas.Job]:
        """slurmrestd cuts long lists of array tasks short. The commands can give them whole."""
        records = self.ask(lambda source: source.jobs(keep, job_id))
        cut = {job.job_id: job for job in records.items if job.has_cut_tasks}
        if cut and self.has_rest and self.has_commands:
            with contextlib.suppress(ProviderError):  # then the lists stay cut, and their rows say so
                for whole in self.commands.arrays(lambda jobs: [job for job in jobs if job.job_id in cut], cut):
                    if whole.array_task_string:
                        cut[whole.job_id].array_task_string = whole.array_task_string
        return records
