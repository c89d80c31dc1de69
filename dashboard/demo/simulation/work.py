"""One run of a job, and how such runs are made up."""

import hashlib
import math
import uuid
from dataclasses import dataclass, field, replace
from enum import StrEnum
from random import Random

from dashboard.demo.simulation.hardware import Node, Platform, Pool
from dashboard.demo.simulation.people import Person, job_name
from dashboard.demo.simulation.scenario import DAY, HOUR, MINUTE

LIMITS = (60, 120, 240, 480, 720, 1440, 2160)  # minutes
QUICK_LIMIT = 15
SERVER_NAMES = ("", "explore", "debug", "figures", "thesis", "course")
PROFILES = {1: "gpu-small", 2: "gpu-large"}  # the hub's, by GPUs
HUB_NAMESPACE = "jupyterhub"
NEVER = 3650 * DAY


class End(StrEnum):
    """In Slurm's words."""

    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"
    TIMEOUT = "TIMEOUT"
    CANCELLED = "CANCELLED"
    NODE_FAIL = "NODE_FAIL"
    REQUEUED = "REQUEUED"


class Role(StrEnum):
    ORDINARY = ""
    LATE = "a training run that will miss its deadline"
    STEADY = "a training run that will make it"
    IDLE = "holds GPUs that it does not use"
    SERVICE = "serves a model for ever"
    BACKLOG = "waits for ever"


@dataclass(eq=False, slots=True)
class Job:
    pool: Pool
    person: Person
    name: str
    gpus: int
    submitted: int
    limit: int | None  # minutes
    startup: int  # seconds from getting its GPUs to working
    runtime: int  # seconds of work, if nothing stops it
    fate: End
    level: float  # percent of use while it works
    memory: float  # share of a card's
    working_gpus: int
    idle_after: int = NEVER  # seconds of work
    role: Role = Role.ORDINARY
    id: int = 0
    restarts: int = 0
    not_before: int = 0
    waits_for: str = "None"  # Slurm's reason
    started: int = 0
    ended: int = 0
    end: End | None = None
    slots: list[tuple[Node, int]] = field(default_factory=list)
    # What a client of Kubernetes has written.
    object_name: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)

    @property
    def platform(self) -> Platform:
        return self.pool.platform

    @property
    def ready(self) -> int:
        return self.started + self.startup

    def is_working(self, at: int) -> bool:
        return bool(self.started) and self.ready <= at and not (self.ended and self.ended <= at)

    @property
    def deadline(self) -> int:
        """Kubernetes counts the wait too."""
        since = self.submitted if self.platform is Platform.KUBERNETES else self.started
        return since + (self.limit * MINUTE if self.limit else NEVER)

    @property
    def due(self) -> int:
        return min(self.ready + self.runtime, self.deadline)

    @property
    def natural_end(self) -> End:
        return self.fate if self.ready + self.runtime <= self.deadline else End.TIMEOUT

    @property
    def by_node(self) -> dict[Node, list[int]]:
        held: dict[Node, list[int]] = {}
        for node, index in self.slots:
            held.setdefault(node, []).append(index)
        return held

    @property
    def namespace(self) -> str:
        return HUB_NAMESPACE if self.platform is Platform.HUB else self.person.project

    @property
    def kubernetes_name(self) -> str:
        return self.object_name or f"{self.name}-{self.id:x}"

    @property
    def pod_name(self) -> str:
        if self.platform is Platform.HUB:
            return f"jupyter-{self.person.name}--{self.name}".rstrip("-")
        return f"{self.kubernetes_name}-{self.uid('pod')[:5]}"

    def uid(self, of: str) -> str:
        return stable_uuid(of, self.id, self.submitted)

    def again(self, at: int) -> "Job":
        """The same request, made anew."""
        unrun = replace(self, submitted=at, started=0, ended=0, end=None, slots=[], waits_for="None", restarts=0)
        return replace(unrun, id=0, not_before=0, object_name="", labels={}, annotations={})


def stable_uuid(*parts: object) -> str:
    return str(uuid.UUID(bytes=hashlib.blake2b(repr(parts).encode(), digest_size=16).digest(), version=4))


def usual_runtime(gpus: int) -> float:
    """The median. Shorter runs would be more jobs, and the time that the history takes goes by their number."""
    return 5.5 * HOUR * math.pow(gpus, 0.2)


def invent(dice: Random, pool: Pool, person: Person, gpus: int, at: int, *, quick: bool = False) -> Job:
    usual = usual_runtime(gpus)
    runtime = dice.randint(60, 420) if quick else int(min(30 * HOUR, usual * dice.lognormvariate(0, 0.8))) + 600
    name, level, memory = job_name(dice, person.project), dice.triangular(45, 99, 92), dice.uniform(0.3, 0.96)
    job = Job(pool, person, name, gpus, at, None, 0, runtime, End.COMPLETED, level, memory, working_gpus=gpus)
    if pool.platform is Platform.HUB:
        job.name, job.fate = dice.choice(SERVER_NAMES), End.CANCELLED
        job.startup, job.level = dice.randint(45, 110), dice.uniform(12, 60)
        return job
    job.startup = dice.randint(6, 30) if pool.platform is Platform.KUBERNETES else 0
    roomy = runtime * dice.uniform(1.4, 2.5) / MINUTE
    job.limit = QUICK_LIMIT if quick else next((limit for limit in LIMITS if limit >= roomy), LIMITS[-1])
    _choose_fate(dice, job, 0.25 if quick else 0.09)
    quirk = dice.random()
    if quirk < 0.05:
        job.level = dice.uniform(8, 22)  # starved of data
    elif quirk < 0.08:
        job.working_gpus = 1
    return job


def _choose_fate(dice: Random, job: Job, failing: float) -> None:
    luck = dice.random() - failing
    if luck < 0:
        job.fate = dice.choice((End.FAILED, End.FAILED, End.OUT_OF_MEMORY))
        job.runtime = max(40, int(job.runtime * dice.random() ** 2))
    elif luck < 0.04 and job.runtime > LIMITS[1] * MINUTE:
        job.limit = max(limit for limit in LIMITS if limit * MINUTE < job.runtime)
    elif luck < 0.1 and job.platform is Platform.SLURM:
        job.fate, job.runtime = End.CANCELLED, max(40, int(job.runtime * dice.random()))
