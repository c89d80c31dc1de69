"""The time before the epoch. Any stretch of it is worked out when asked for, so it costs neither memory nor start-up.

The GPUs are cut into lanes. A lane runs one job after another, and each block of its time has dice of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from dashboard.demo.simulation.hardware import Node, Platform, Pool, build_nodes, wanted
from dashboard.demo.simulation.people import cast, someone
from dashboard.demo.simulation.scenario import DAY, HISTORY_DAYS, HOUR, MINUTE, Scenario
from dashboard.demo.simulation.work import End, Job, invent, usual_runtime

BLOCK = 2 * DAY
SLOT = 20 * MINUTE  # a lane starts at most one job in this time, so the two together make an id
SLOTS = (HISTORY_DAYS + 8) * DAY // SLOT
LOWEST_ID = 100_000
PAUSE = 40 * MINUTE
FULLEST = 0.97


@dataclass(eq=False)
class Lane:
    number: int
    pool: Pool
    slots: list[tuple[Node, int]]
    until: int = 0  # the end of its newest block
    last: Job | None = None  # follows that block, and may still run at the epoch


class Past:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.people = cast(scenario.gpus)
        self.nodes = build_nodes(scenario.gpus)
        dice = scenario.dice("lanes")
        cuts = [(pool, slots) for pool, nodes in self.nodes.items() for slots in _cut(dice, pool, nodes)]
        self.lanes = [Lane(number, pool, slots) for number, (pool, slots) in enumerate(cuts)]
        self.first_new_id = LOWEST_ID + SLOTS * len(self.lanes)
        for lane in self.lanes:
            lane.until = scenario.epoch - dice.randint(2 * MINUTE, 90 * MINUTE)
            if dice.random() < min(FULLEST, wanted(lane.pool, scenario.epoch)):
                job = self._begin(dice, lane, scenario.epoch)
                age = max(job.startup + 1, int((job.due - job.started) * dice.uniform(0.02, 0.98)))
                job.submitted -= age
                self.put_last(lane, job, scenario.epoch - age)

    def put_last(self, lane: Lane, job: Job, started: int) -> None:
        lane.last, lane.until = self._place(job, lane, started), started - 5

    def on(self, lane: Lane, start: int, end: int) -> Iterator[Job]:
        """The lane's jobs that ran between the two times."""
        start = max(start, self.scenario.epoch - HISTORY_DAYS * DAY)
        blocks = range(max(0, (lane.until - end) // BLOCK), (lane.until - start) // BLOCK + 1)
        jobs = [job for block in reversed(blocks) for job in self._block(lane, block)]
        for job in [*jobs, lane.last] if lane.last else jobs:
            if job.started <= end and (job.ended or job.due) >= start:
                yield job

    def ended(self, start: int, end: int, platform: Platform | None = None) -> Iterator[Job]:
        """Those that ended from `start` to just before `end`."""
        end = min(end, self.scenario.epoch)
        for lane in self.lanes:
            if platform in (None, lane.pool.platform) and start < end:
                yield from (job for job in self.on(lane, start, end) if start <= job.ended < end)

    def find(self, job_id: int) -> Job | None:
        if not LOWEST_ID <= job_id < self.first_new_id:
            return None
        slot, number = divmod(self.first_new_id - 1 - job_id, len(self.lanes))
        latest = self.scenario.epoch - slot * SLOT
        return next((job for job in self.on(self.lanes[number], latest - SLOT, latest) if job.id == job_id), None)

    def _block(self, lane: Lane, block: int) -> Iterator[Job]:
        dice, end = self.scenario.dice("past", lane.number, block), lane.until - block * BLOCK
        at, usual_run = end - BLOCK + 5, 1.15 * usual_runtime(len(lane.slots))
        while at <= end - SLOT:
            # The odds of starting a job that keep a lane busy for this share of the time. Runs outlast the hour
            # in which they start, so they look ahead.
            busy = min(FULLEST, wanted(lane.pool, at + 2 * HOUR))
            if dice.random() > busy * PAUSE / (busy * PAUSE + (1 - busy) * usual_run):
                at += dice.randint(PAUSE // 2, 3 * PAUSE // 2)
                continue
            job = self._place(self._begin(dice, lane, at), lane, at)
            if job.due > end:
                job.runtime = end - job.ready
            job.ended, job.end = job.due, job.natural_end
            if job.platform is Platform.HUB:
                job.end = End.CANCELLED
            yield job
            at = max(job.ended + dice.randint(2, 90), at + SLOT)

    def _begin(self, dice: Random, lane: Lane, at: int) -> Job:
        job = invent(dice, lane.pool, someone(dice, self.people), len(lane.slots), at)
        crowding = max(0.0, wanted(lane.pool, at) - 0.8)
        wait = 1 + int(dice.expovariate(1) * (3 + crowding * 25 * MINUTE * job.gpus**0.5))
        job.submitted -= min(wait, (job.limit or 0) * MINUTE // 5 + 1)
        job.started = at
        return job

    def _place(self, job: Job, lane: Lane, started: int) -> Job:
        job.started, job.slots = started, lane.slots
        job.id = self.first_new_id - 1 - (self.scenario.epoch - started) // SLOT * len(self.lanes) - lane.number
        return job


def _cut(dice: Random, pool: Pool, nodes: list[Node]) -> Iterator[list[tuple[Node, int]]]:
    """The first lane is large, for a story's job. It leaves half of a pool's only node to others."""
    slots = [(node, index) for node in nodes for index in range(node.size)]
    position = 0
    while position < len(slots):
        node, index = slots[position]
        room = node.size - index if index else len(slots) - position
        size = dice.choice([size for size in pool.sizes if size <= room] or [room])
        if position == 0 and pool.platform is not Platform.HUB:
            size = node.size if len(nodes) > 1 else max(1, node.size // 2)
        yield slots[position : position + size]
        position += size
