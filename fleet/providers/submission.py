"""What a provider would say to a job that is not submitted yet: who may ask for what, and how to ask."""

from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple


class GpuLimit(NamedTuple):
    """A quota, as it binds one more job."""

    title: str  # for the person who asks, as in "GPUs at once of account vision"
    most: float | None
    used: float | None = 0
    model: str = ""  # in lower case, where it counts only that one
    counts: Literal["gpus", "gpus_per_node", "gpu_minutes"] = "gpus"
    returns: bool = True  # what is used comes back as jobs end


class Access(NamedTuple):
    """One way for a person to run jobs in a partition. It does not name them, so that people can share answers."""

    project: str = ""  # the account or the namespace
    qos: str = ""  # only where a job must name it
    refusal: str = ""  # a sentence, if the partition takes no such job
    doubt: str = ""  # a sentence, if something that decides this is not known
    max_minutes: int | None = None
    max_minutes_of: str = ""  # whose limit that is, as in "QOS short"
    max_nodes: int | None = None
    needs_reservation: bool = False
    limits: tuple[GpuLimit, ...] = ()


class GpuRequest(NamedTuple):
    partition: str
    model: str  # as the provider spells it
    gpus: int
    one_node: bool
    gpus_per_node: int  # an even split that its nodes can take
    minutes: int | None
    reservation: str
    access: Access


class Snippet(NamedTuple):
    title: str  # as in "sbatch line"
    text: str


class SubmissionRules:
    """Answers from what polls have stored, with no call. Threads share one. This base knows nothing."""

    saves_gpus: ClassVar[bool] = False  # the scheduler keeps free GPUs for a waiting job until it has enough

    def access(self, user: str, partition: str, projects: Sequence[str]) -> list[Access]:
        """The usual way first, and none if nothing is known. `user` is empty for anyone.

        `projects` are those of their recent jobs, the latest first.
        """
        return []

    def snippet(self, request: GpuRequest) -> Snippet | None:
        """What to copy in order to ask for this."""
        return None
