"""The questions that slurmrestd and Slurm's commands can both answer."""

from typing import Protocol

from fleet.providers.slurm import wire
from fleet.providers.slurm.replies import Records


class Source(Protocol):
    def jobs(self) -> Records[wire.Job]: ...

    def job(self, job_id: str) -> Records[wire.Job]:
        """That job, or with an array's id all of the array; perhaps other jobs too."""

    def nodes(self) -> Records[wire.Node]: ...

    def partitions(self) -> list[wire.Partition]: ...

    def reservations(self) -> list[wire.Reservation]: ...

    def past_jobs(self, start: int, end: int) -> Records[wire.PastJob]: ...

    def past_job(self, job_id: str) -> Records[wire.PastJob]: ...

    def qos(self) -> list[wire.Qos]: ...

    def associations(self) -> list[wire.Association]: ...
