"""The simulated Slurm's reservations, priorities and estimated starts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dashboard.demo.simulation.hardware import DAY, MINUTE, Node
from dashboard.demo.simulation.workloads import NEVER, Job

WEIGHTS = {"age": 2000, "fair_share": 3000, "size": 1000}  # the most points that each part gives
OLDEST = DAY  # a longer wait adds nothing
FAVOUR = 10_000  # the site's own points, for a job that a visitor should see start
MAX_ESTIMATES = 100  # in one queue, as Slurm too plans only so far


@dataclass(eq=False)
class Reservation:
    name: str
    nodes: frozenset[Node]
    start: int
    end: int
    maintenance: bool = False
    users: str = ""  # with commas, as are the accounts
    accounts: str = ""

    def overlaps(self, start: int, end: int) -> bool:
        return self.start < end and start < self.end


def priority_parts(job: Job, now: int, fair_share: float, pool_gpus: int) -> dict[str, int]:
    waited = now - job.eligible if job.eligible else 0
    factors = {"age": max(0, waited) / OLDEST, "fair_share": fair_share, "size": job.gpus / pool_gpus}
    parts = {name: int(WEIGHTS[name] * min(1, factor)) for name, factor in factors.items()}
    return parts | {"site": FAVOUR if job.favoured else 0}


def in_the_way(reservations: Iterable[Reservation], job: Job, start: int) -> list[Reservation]:
    end = start + (job.limit * MINUTE if job.limit else NEVER)
    return [item for item in reservations if item.name != job.reservation and item.overlaps(start, end)]


def estimate_starts(
    queue: Sequence[Job], nodes: Iterable[Node], running: Iterable[Job], reservations: list[Reservation], now: int
) -> dict[int, int]:
    """By job id. Like Slurm, it takes every job to run to its limit, and so is mostly late."""
    deadlines = {slot: job.deadline for job in running for slot in job.slots}
    free_at = {node: sorted(deadlines.get((node, index), now) for index in range(node.size)) for node in nodes}
    found = {}
    for job in queue[:MAX_ESTIMATES]:
        each = min(job.gpus, job.pool.per_node)
        usable = [node for node in free_at if node.size >= each]
        # The set of usable nodes grows only when GPUs come free or a reservation ends.
        for start in sorted({free_at[node][each - 1] for node in usable} | {item.end for item in reservations}):
            closed = [item.nodes for item in in_the_way(reservations, job, start)]
            ready = [node for node in usable if free_at[node][each - 1] <= start]
            chosen = [node for node in ready if not any(node in nodes for nodes in closed)][: job.gpus // each]
            if len(chosen) * each == job.gpus:
                for node in chosen:
                    free_at[node] = sorted([start + (job.limit or 0) * MINUTE] * each + free_at[node][each:])
                if start > now:
                    found[job.id] = start
                break
    return found
