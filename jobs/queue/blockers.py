"""What holds each waiting job, by name, and its place in the queue."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct

from fleet.providers.reports import WaitCause
from jobs.queue.snapshot import Snapshot


class BlockerKind(StrEnum):
    HELD = "held"
    DEPENDENCY = "dependency"
    BEGIN_TIME = "begin_time"
    ARRAY_LIMIT = "array_limit"
    QUOTA = "quota"
    RESERVATION = "reservation"
    NODES = "nodes"
    PRIORITY = "priority"
    RESOURCES = "resources"
    REQUEST = "request"
    OTHER = "other"
    UNKNOWN = "unknown"


_OUT_OF_LINE = {BlockerKind.HELD, BlockerKind.DEPENDENCY, BlockerKind.BEGIN_TIME, BlockerKind.REQUEST}


class Blocker(Struct, omit_defaults=True, gc=False):
    kind: BlockerKind
    name: str = ""  # of the reservation, the quota's key, the job's label, or whose hold it is
    maintenance: bool = False  # the reservation is for that
    never: bool = False  # it cannot start as it is
    not_before: datetime | None = None  # a time that is certain, such as the end of the reservation in its way
    place: int | None = None  # 1 for the first of those that compete for its GPUs; None if it is not in line
    ahead_gpus: int = 0  # asked for by those before it

    @property
    def in_line(self) -> bool:
        """Whether it competes for GPUs. If not, it gets no forecast."""
        return not self.never and self.kind not in _OUT_OF_LINE


def find_blockers(snapshot: Snapshot) -> dict[int, Blocker]:
    """By job id, for every queued job."""
    return {job.pk: Blocker(BlockerKind(WaitCause(job.wait.cause)), never=job.wait.never) for job in snapshot.queued}
