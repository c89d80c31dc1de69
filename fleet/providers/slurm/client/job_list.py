"""The controller's list of jobs, which is too long to hold: its records are handed on as they arrive."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fleet.providers.errors import Cause, Oversized, ProviderError
from fleet.providers.settings import Setting
from fleet.providers.slurm import schemas
from fleet.providers.slurm.client.replies import ListReader
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.http import MAX_REPLY_BYTES

# It is shown each batch of records once, before the reply is known to be whole, and returns those to keep.
JobFilter = Callable[[list[schemas.Job]], list[schemas.Job]]

MAX_JOBS = Setting(
    "max_jobs",
    "integer",
    "Longest job list",
    "The most jobs to read from the controller. A poll can take 4 kB of memory for each.",
    default=200_000,
    minimum=1,
    maximum=2_000_000,
    keeps_facts=True,
    advanced=True,
)
BYTES_PER_JOB = 40 * 2**10  # on average. A running job's record lists every core of its nodes, often indented
LONGEST_POLL = 900  # seconds
# A list that keeps coming at 4 MiB a second is given the time for it.
EXTENSION_BYTES, EXTENSION_SECONDS = 128 * 2**20, 32

_SHORTEN = "To shorten the list, lower MinJobAge and MaxJobCount in slurm.conf."


class JobListReader(ListReader[schemas.Job]):
    """Its records are only those that `keep` returns."""

    def __init__(self, keep: JobFilter, config: Mapping[str, Any], deadline: Deadline) -> None:
        super().__init__("jobs", schemas.Job)
        self.max_bytes = _max_bytes(config)
        self._keep = keep
        self._max_jobs = _max_jobs(config)
        self._deadline = deadline
        self._since_extension = 0

    def consume(self, body: bytearray) -> None:
        before = len(body)
        super().consume(body)
        self._since_extension += before - len(body)
        if self._since_extension >= EXTENSION_BYTES:
            self._since_extension -= EXTENSION_BYTES
            self._deadline.extend(EXTENSION_SECONDS)

    def _add(self, records: list[schemas.Job]) -> None:
        self._count += len(records)
        if self._count + len(self._records.unreadable) > self._max_jobs:
            raise _refusal(f"has more than {self._max_jobs:,} jobs")
        self._records.items += self._keep(records) if records else ()


@contextmanager
def explain_length(config: Mapping[str, Any]) -> Iterator[None]:
    """Adds the remedy to the refusal of a list that is too long."""
    try:
        yield
    except Oversized as error:
        limit = f"{_max_bytes(config) / 2**30:.1f} GiB"
        if error.length is None:
            needed = 2 * _max_bytes(config) // BYTES_PER_JOB
            raise _refusal(f"is longer than the limit of {limit}", f", for example to {needed}") from None
        needed = math.ceil(1.1 * error.length / BYTES_PER_JOB / 1000) * 1000
        problem = f"is {error.length / 2**30:,.1f} GiB long, and the limit is {limit}"
        if needed > MAX_JOBS.maximum:
            raise ProviderError(Cause.TOO_LARGE, f"Slurm's list of jobs {problem}. {_SHORTEN}") from None
        raise _refusal(problem, f" to {needed}") from None


def _max_jobs(config: Mapping[str, Any]) -> int:
    return int(config.get(MAX_JOBS.name, MAX_JOBS.default))


def _max_bytes(config: Mapping[str, Any]) -> int:
    return max(MAX_REPLY_BYTES, _max_jobs(config) * BYTES_PER_JOB)


def _refusal(problem: str, how_far: str = "") -> ProviderError:
    return ProviderError(
        Cause.TOO_LARGE,
        f"Slurm's list of jobs {problem}. Raise the provider's max_jobs ({MAX_JOBS.label}){how_far}. {_SHORTEN}",
    )
