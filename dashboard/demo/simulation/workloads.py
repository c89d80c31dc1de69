"""Invented people and projects, and the jobs that they submit."""

import hashlib
import math
import uuid
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto
from itertools import count, islice
from random import Random
from typing import NamedTuple

from dashboard.demo.simulation.hardware import DAY, HOUR, MEMORY_MIB_PER_GPU, MINUTE, Node, Platform, Pool

WORK = {
    "language": "llama-sft dpo-sweep tokenizer-ablation long-context reward-model eval-harness moe-pretrain",
    "vision": "vit-pretrain sam-finetune diffusion-xl clip-distill nerf-scenes video-mae depth-eval",
    "proteins": "alphafold-batch esm-embed docking-screen md-replica cryoem-refine binder-design",
    "climate": "weather-gnn downscale-era5 ocean-emulator ensemble-forecast nowcast-unet",
    "robotics": "ppo-grasp sim2real diffusion-policy world-model legged-locomotion",
    "speech": "whisper-finetune tts-vocoder asr-conformer diarize-eval codec-train",
}
PROJECTS = tuple(WORK)
DEPARTMENTS = {  # Slurm's accounts above the projects
    "computer-science": ("language", "vision", "speech"),
    "natural-sciences": ("proteins", "climate"),
    "engineering": ("robotics",),
}
DESCRIPTIONS = {
    "computer-science": "Department of Computer Science",
    "natural-sciences": "Faculty of Natural Sciences",
    "engineering": "School of Engineering",
    "language": "Language models and their evaluation",
    "vision": "Images, video and 3D scenes",
    "speech": "Speech recognition and synthesis",
    "proteins": "Protein structure and design",
    "climate": "Weather and ocean modelling",
    "robotics": "Learning to grasp and to walk",
}
_VARIANTS = ("v2", "v3", "base", "large", "lr3e-4", "bs256", "seed1", "seed2", "bf16", "final", "resume", "fold3")
_NAMES = (
    "chen tomas yuki priya emeka freya diego maya amara lukas noor sofia kwame ines arjun hana mateo zara "
    "oskar leila jonas mei tariq elena kofi anouk ravi signe omar lucia"
)

# The two who have accounts.
ADMIN = "admin"

LIMITS = (60, 120, 240, 480, 720, 1440, 2160)  # minutes
SHORT_LIMIT = 15
WALL_MINUTES = 3 * DAY // MINUTE  # of every partition
SERVER_NAMES = ("", "explore", "debug", "figures", "thesis", "course")
PROFILES = {1: "gpu-small", 2: "gpu-large"}  # the hub's, by GPUs
HUB_NAMESPACE = "jupyterhub"
TASK_LIMIT = "JobArrayTaskLimit"
NEVER = 3650 * DAY
SKEW = 1.5  # a few people submit most of the work


@dataclass(frozen=True)
class Person:
    name: str
    project: str


RESEARCHER = Person("maya", "language")
LEAD, LED_DEPARTMENT = Person("tomas", "vision"), "computer-science"
COORDINATORS = {LED_DEPARTMENT: LEAD.name, "climate": "priya"}  # in Slurm, by account


def make_people(gpus: int) -> list[Person]:
    names = (f"{name}{lap if lap > 1 else ''}" for lap in count(1) for name in _NAMES.split())
    return [
        RESEARCHER if name == RESEARCHER.name else Person(name, PROJECTS[position % len(PROJECTS)])
        for position, name in enumerate(islice(names, max(8, gpus // 11)))
    ]


def pick_person(rng: Random, people: list[Person]) -> Person:
    return people[int(len(people) * rng.random() ** SKEW)]


def shares_of_work(people: list[Person]) -> dict[Person, float]:
    """How often `pick_person` picks each."""
    below = [(position / len(people)) ** (1 / SKEW) for position in range(len(people) + 1)]
    return {person: below[at + 1] - below[at] for at, person in enumerate(people)}


def share_of_work(project: str, people: list[Person]) -> float:
    return sum(share for person, share in shares_of_work(people).items() if person.project == project)


def job_name(rng: Random, project: str) -> str:
    stem = rng.choice(WORK[project].split())
    return f"{stem}-{rng.choice(_VARIANTS)}" if rng.random() < 0.7 else stem


class End(StrEnum):
    """In Slurm's words."""

    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"
    TIMEOUT = "TIMEOUT"
    CANCELLED = "CANCELLED"
    NODE_FAIL = "NODE_FAIL"
    REQUEUED = "REQUEUED"


class Mishap(Enum):
    """What the log of a job that exits with an error ends in."""

    GPU_MEMORY = auto()
    ONE_RANK = auto()  # runs out of GPU memory, and the others echo
    AFTER_A_WARNING = auto()  # a bug, in a job that had lived through a lack of memory
    BUG = auto()
    NAN = auto()
    MODULE = auto()
    FILE = auto()
    DRIVER = auto()
    QUOTA = auto()
    NETWORK = auto()
    ECC = auto()
    GPU_LOST = auto()
    IMAGE = auto()
    SILENT = auto()


AT_THE_START = (Mishap.MODULE, Mishap.FILE, Mishap.DRIVER, Mishap.IMAGE)
_USUAL_MISHAPS = {Mishap.BUG: 26, Mishap.GPU_MEMORY: 24, Mishap.NAN: 10, Mishap.FILE: 10, Mishap.MODULE: 9}
_USUAL_MISHAPS |= {Mishap.SILENT: 9, Mishap.QUOTA: 5, Mishap.DRIVER: 3}


class Blow(NamedTuple):
    """What a node does to one run. The same job would not meet it elsewhere."""

    after: int  # seconds of work
    end: End
    mishap: Mishap = Mishap.SILENT
    node: str = ""  # that failed


class Role(StrEnum):
    ORDINARY = ""
    LATE = "a training run that will miss its deadline"
    STEADY = "a training run that will make it"
    IDLE = "holds GPUs that it does not use"
    FORGOTTEN = "has never used its GPUs, and reclaim will stop it"
    SERVICE = "serves a model for ever"
    BACKLOG = "waits for ever"
    TOO_LONG = "would run into the maintenance, and starts once it is shortened"
    STUCK = "waits for a person or for another job"
    STAGED = "is an example of a failure, or a task of a sweep"


@dataclass(eq=False)
class Sweep:
    """A Slurm array, or an indexed Kubernetes Job."""

    id: int
    at_once: int  # 0: any number
    tasks: dict[int, "Job"]  # the latest run of each
    skipped: dict[int, "Job"] = field(default_factory=dict)  # those that a rerun on Kubernetes leaves out


@dataclass(eq=False, slots=True)
class Job:
    """One run of a job."""

    pool: Pool
    person: Person
    name: str
    gpus: int
    submitted: int
    limit: int | None  # minutes
    startup: int  # seconds from getting its GPUs to working
    runtime: int  # seconds of work, if nothing stops it
    outcome: End
    level: float  # percent of use while it works
    memory: float  # share of a card's
    working_gpus: int
    idle_after: int = NEVER  # seconds of work
    role: Role = Role.ORDINARY
    mishap: Mishap = Mishap.GPU_MEMORY  # if its outcome is an error
    blow: Blow | None = None
    sweep: Sweep | None = None
    task: int = 0
    excluded: frozenset[str] = frozenset()  # the names of nodes
    id: int = 0
    restarts: int = 0
    not_before: int = 0
    waits_for: str = "None"  # Slurm's reason
    held: str = ""  # Slurm's reason for the hold, or the program that suspended a Kubernetes Job
    held_by_requeue: bool = False
    after: "Job | None" = None  # it depends on that one's success
    freed: int = 0  # when a hold or a dependency last let go of it
    reservation: str = ""
    favoured: bool = False
    priority: dict[str, int] = field(default_factory=dict)  # its parts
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

    @property
    def eligible(self) -> int:
        """Since when only the queue holds it back, or 0."""
        return 0 if self.held or self.after else max(self.submitted, self.not_before, self.freed)

    @property
    def points(self) -> int:
        """Slurm holds a job by giving it none."""
        return 0 if self.held else max(1, sum(self.priority.values()))

    def is_working(self, at: int) -> bool:
        return bool(self.started) and self.ready <= at and not (self.ended and self.ended <= at)

    @property
    def deadline(self) -> int:
        """Kubernetes counts the wait too."""
        since = max(self.submitted, self.freed) if self.platform is Platform.KUBERNETES else self.started
        return since + (self.limit * MINUTE if self.limit else NEVER)

    @property
    def due(self) -> int:
        return min(self.ready + (self.blow.after if self.blow else self.runtime), self.deadline)

    @property
    def natural_end(self) -> End:
        if self.blow:
            return self.blow.end
        return self.outcome if self.ready + self.runtime <= self.deadline else End.TIMEOUT

    @property
    def failure(self) -> Mishap | None:
        return (self.blow.mishap if self.blow else self.mishap) if self.end is End.FAILED else None

    @property
    def exit_code(self) -> int:
        return 3 if self.failure is Mishap.SILENT else int(self.end is End.FAILED)

    @property
    def mem_mib(self) -> int:
        return self.gpus * MEMORY_MIB_PER_GPU // 2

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
        return self.object_name or f"{self.name}-{self.sweep.id if self.sweep else self.id:x}"

    @property
    def pod_name(self) -> str:
        if self.platform is Platform.HUB:
            return f"jupyter-{self.person.name}--{self.name}".rstrip("-")
        index = f"-{self.task}" if self.sweep else ""
        return f"{self.kubernetes_name}{index}-{self.uid('pod')[:5]}"

    @property
    def output_path(self) -> str:
        return f"/home/{self.person.name}/slurm-{self.id}.out"

    def uid(self, of: str) -> str:
        return stable_uuid(of, self.sweep.id if self.sweep and of == "job" else self.id, self.submitted)

    def again(self, at: int) -> "Job":
        """The same request, made anew."""
        fresh = replace(self, submitted=at, started=0, ended=0, end=None, slots=[], waits_for="None", restarts=0)
        fresh = replace(
            fresh, held="", held_by_requeue=False, blow=None, after=None, freed=0, favoured=False, priority={}
        )
        return replace(fresh, id=0, not_before=0, object_name="", labels={}, annotations={})


def stable_uuid(*parts: object) -> str:
    return str(uuid.UUID(bytes=hashlib.blake2b(repr(parts).encode(), digest_size=16).digest(), version=4))


def usual_runtime(gpus: int) -> float:
    """The median. Shorter runs would be more jobs, and the time that the history takes goes by their number."""
    return 5.5 * HOUR * math.pow(gpus, 0.2)


def random_job(rng: Random, pool: Pool, person: Person, gpus: int, at: int, *, short: bool = False) -> Job:
    usual = usual_runtime(gpus)
    runtime = rng.randint(60, 420) if short else int(min(30 * HOUR, usual * rng.lognormvariate(0, 0.8))) + 600
    name, level, memory = job_name(rng, person.project), rng.triangular(45, 99, 92), rng.uniform(0.3, 0.96)
    job = Job(pool, person, name, gpus, at, None, 0, runtime, End.COMPLETED, level, memory, working_gpus=gpus)
    if pool.platform is Platform.HUB:
        job.name, job.outcome = rng.choice(SERVER_NAMES), End.CANCELLED
        job.startup, job.level = rng.randint(45, 110), rng.uniform(12, 60)
        return job
    job.startup = rng.randint(6, 30) if pool.platform is Platform.KUBERNETES else 0
    generous = runtime * rng.uniform(1.4, 2.5) / MINUTE
    job.limit = SHORT_LIMIT if short else next((limit for limit in LIMITS if limit >= generous), LIMITS[-1])
    _choose_outcome(rng, job, 0.25 if short else 0.09)
    roll = rng.random()
    if roll < 0.05:
        job.level = rng.uniform(8, 22)  # starved of data
    elif roll < 0.08:
        job.working_gpus = 1
    return job


def _choose_outcome(rng: Random, job: Job, failing: float) -> None:
    roll = rng.random() - failing
    if roll < 0:
        job.outcome = rng.choice((End.FAILED, End.FAILED, End.OUT_OF_MEMORY))
        job.runtime = max(40, int(job.runtime * rng.random() ** 2))
        if job.outcome is End.FAILED:
            _choose_mishap(Random(roll), job)
    elif roll < 0.04 and job.runtime > LIMITS[1] * MINUTE:
        job.limit = max(limit for limit in LIMITS if limit * MINUTE < job.runtime)
    elif roll < 0.1 and job.platform is Platform.SLURM:
        job.outcome, job.runtime = End.CANCELLED, max(40, int(job.runtime * rng.random()))


def _choose_mishap(rng: Random, job: Job) -> None:
    weights = _USUAL_MISHAPS | {Mishap.NETWORK: 8 * job.gpus * (job.gpus >= 8)}
    [job.mishap] = rng.choices(list(weights), list(weights.values()))
    if job.mishap in AT_THE_START:
        job.runtime = rng.randint(8, 40)
    elif job.mishap is Mishap.GPU_MEMORY:
        job.memory = 0.97
