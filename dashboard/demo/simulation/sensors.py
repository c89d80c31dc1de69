"""What a card or a host would read at any moment, past or present."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from dashboard.demo.simulation.hardware import Pool
from dashboard.demo.simulation.work import Job

CHECKPOINT_EVERY, CHECKPOINT_LASTS = 2700, 70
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
    age, use = at - job.ready, 0.0
    memory = round(pool.memory_mib * job.memory) if rank < job.working_gpus else 0
    if memory and LOADING <= age < job.idle_after:
        use = job.level + 3 * math.sin(age / 700 + job.id) + 3 * noise(job.id + rank, at % 100_000)
        saving = age % CHECKPOINT_EVERY > CHECKPOINT_EVERY - CHECKPOINT_LASTS
        use = min(100, max(2, use * 0.2 if saving else use))
    return Card(round(use), memory, round(33 + use * 0.4 + rank % 4), round(pool.watts * (0.12 + use * 0.0083)))


def read_host(name: str, cards: Iterable[Card]) -> Host:
    uses = [card.util_pct for card in cards]
    load = sum(uses) / len(uses)
    return Host(2 + load * 0.45, 5 + load * 0.4, 50 + 25 * noise(sum(name.encode()), 1))
