"""What a card or a host would read at any moment, past or present."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from dashboard.demo.simulation.hardware import Pool
from dashboard.demo.simulation.work import Job

CHECKPOINT_EVERY, CHECKPOINT_LASTS = 2700, 70
CHECKPOINT_USE = 0.2  # of the usual
WAVE = JITTER = 3  # percent
LOADING = 20  # seconds before the first step


class Card(NamedTuple):
    util_pct: int
    memory_mib: int
    temp_c: int
    power_w: int


class Host(NamedTuple):
    cpu_pct: float
    memory_pct: float
    disk_pct: float


def noise(first: int, second: int) -> float:
    """From -1 to 1, and always the same for the same two numbers."""
    return math.sin(first * 12.9898 + second * 78.233) * 43_758.5453 % 2 - 1


def read_card(pool: Pool, job: Job | None, rank: int, at: int) -> Card:
    """`rank`: which of the job's GPUs it is."""
    if job is None or not job.is_working(at):
        return Card(0, 0, 31, round(pool.watts * 0.11))
    use = use_at(job, rank, at - job.ready)
    return Card(use, memory_mib(job, rank), temperature(use, rank), power(pool, use))


def use_at(job: Job, rank: int, age: int) -> int:
    """`age`: seconds since the job was ready."""
    if rank >= job.working_gpus or not LOADING <= age < job.idle_after:
        return 0
    use = job.level + WAVE * math.sin(age / 700 + job.id) + JITTER * noise(job.id + rank, age % 100_000)
    if age % CHECKPOINT_EVERY > CHECKPOINT_EVERY - CHECKPOINT_LASTS:
        use *= CHECKPOINT_USE
    return 100 if use > 100 else 2 if use < 2 else round(use)


def usual_use(job: Job, rank: int) -> tuple[float, float]:
    """The mean and the peak of `use_at` while the job works, without the cost of reading it."""
    if rank >= job.working_gpus:
        return 0, 0
    saving = CHECKPOINT_LASTS / CHECKPOINT_EVERY
    return job.level * (1 - saving * (1 - CHECKPOINT_USE)), min(100, job.level + WAVE + JITTER)


def memory_mib(job: Job, rank: int) -> int:
    return round(job.pool.memory_mib * job.memory) if rank < job.working_gpus else 0


def temperature(use: float, rank: int) -> int:
    return round(33 + use * 0.4 + rank % 4)


def power(pool: Pool, use: float) -> int:
    return round(pool.watts * (0.12 + use * 0.0083))


def read_host(name: str, cards: Iterable[Card]) -> Host:
    uses = [card.util_pct for card in cards]
    return host_at(name, sum(uses) / len(uses))


def host_at(name: str, load: float) -> Host:
    """`load`: the mean use of its GPUs."""
    return Host(2 + load * 0.45, 5 + load * 0.4, 50 + 25 * noise(sum(name.encode()), 1))
