"""The present: a scheduler that moves second by second, and forgets what is long over."""

from collections import deque

from dashboard.demo.simulation import stories
from dashboard.demo.simulation.hardware import A100, Node, Platform, Pool
from dashboard.demo.simulation.past import Past
from dashboard.demo.simulation.quotas import Quotas
from dashboard.demo.simulation.scenario import DAY, HOUR, MINUTE, Scenario
from dashboard.demo.simulation.work import NEVER, QUICK_LIMIT, End, Job, Role, invent

LISTED_FOR = 2 * HOUR  # after its end
ACCOUNTED_FOR = DAY
BACKFILL_FOR = 2 * HOUR  # once the first in a queue has waited this long, GPUs are saved up for it
PATIENCE = 12 * HOUR
SPAWN_TIMEOUT = 10 * MINUTE
REQUEUE_DELAY = 15
STORY_PAUSE = 20 * MINUTE
_RECURRING = (Role.LATE, Role.STEADY, Role.IDLE, Role.SERVICE)


class World:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.now, self.past = scenario, scenario.epoch, Past(scenario)
        staged = stories.stage(self.past)
        self.pools = self.past.nodes
        self.nodes = {node.name: node for nodes in self.pools.values() for node in nodes}
        self.jobs: dict[int, Job] = {}  # live or lately ended
        self.running: dict[int, Job] = {}
        self.queues: dict[Pool, list[Job]] = {pool: [] for pool in self.pools}
        self.servers: dict[tuple[str, str], Job] = {}  # the last run of each, by person and name
        self.accounting: deque[Job] = deque()  # runs that have ended since the epoch
        self._next_id = self.past.first_new_id
        self._next_end = 0
        self._changed: set[Pool] = set()
        self._stories: dict[Role, Job] = {}
        self._take_over(staged)
        on_slurm = [job for job in self.running.values() if job.platform is Platform.SLURM]
        self.quotas = Quotas(sum(node.size for node in self.nodes_of(Platform.SLURM)), on_slurm)

    def _take_over(self, staged: list[Job]) -> None:
        for job in self.past.ended(self.now - LISTED_FOR, self.now):
            if job.platform is not Platform.HUB:
                self.jobs[job.id] = job
        for lane in self.past.lanes:
            if lane.last and not lane.last.ended:
                job = lane.last.again(lane.last.submitted)  # a copy, so that actions leave the past alone
                job.id, job.started, job.slots = lane.last.id, lane.last.started, lane.slots
                if job.platform is Platform.HUB and (job.person.name, job.name) in self.servers:
                    job.name = f"notebook-{lane.number}"
                self._register(job)
                self._hold(job)
        for job in staged:
            if job.ended:
                self._register(job)
            else:
                self.submit(job)
        dice = self.scenario.dice("backlog")
        for number in range(self.scenario.backlog):
            job = invent(dice, A100, dice.choice(self.past.people), 1, self.now - self.scenario.backlog + number)
            job.role, job.waits_for = Role.BACKLOG, "JobHeldUser"
            self._register(job)

    def nodes_of(self, *platforms: Platform) -> list[Node]:
        return [node for node in self.nodes.values() if node.pool.platform in platforms]

    def jobs_of(self, *platforms: Platform) -> list[Job]:
        return [job for job in self.jobs.values() if job.pool.platform in platforms]

    def submit(self, job: Job, *, first: bool = False) -> None:
        self._register(job)
        queue = self.queues[job.pool]
        queue.insert(0 if first else len(queue), job)
        self._changed.add(job.pool)

    def finish(self, job: Job, end: End) -> None:
        job.ended, job.end = self.now, end
        if self.running.pop(job.id, None):
            for node, index in job.slots:
                del node.holders[index]
            self._charge(job, -job.gpus)
        elif job.role is not Role.BACKLOG:
            self.queues[job.pool].remove(job)
        self.accounting.append(job)
        self._changed.add(job.pool)

    def set_limit(self, job: Job, minutes: int) -> None:
        job.limit, self._next_end = minutes, 0

    def requeue(self, job: Job) -> None:
        if not job.ended:
            self.finish(job, End.REQUEUED)
        again = job.again(max(self.now, job.submitted + 1))
        again.id, again.restarts, again.not_before = job.id, job.restarts + 1, self.now + REQUEUE_DELAY
        again.waits_for = "BeginTime"
        self.submit(again, first=True)

    def step(self) -> None:
        """One second."""
        self.now += 1
        if self.now >= self._next_end:
            for job in [job for job in self.running.values() if job.due <= self.now]:
                self.finish(job, job.natural_end)
            self._next_end = min((job.due for job in self.running.values()), default=self.now + NEVER)
        if self.now % MINUTE == 0:
            self.quotas.pass_time(MINUTE)
            self._tidy()
        if self.now % REQUEUE_DELAY == 0:  # for what time alone, or a resumed node, lets start
            self._changed.update(self.pools)
        self.schedule()

    def schedule(self) -> None:
        for pool in self.pools if self._changed else ():
            if pool in self._changed and self.queues[pool]:
                self._schedule(pool)
        self._changed.clear()

    def _schedule(self, pool: Pool) -> None:
        if any(job.not_before > self.now for job in self.queues[pool]):
            return  # a requeued job gets its GPUs back, so that a visitor sees it start again
        first: Job | None = None  # of those that wait only for GPUs
        roomy = [node for node in self.pools[pool] if len(node.holders) < node.size and not node.drained_at]
        for job in list(self.queues[pool]):
            held_back = self.quotas.blocks(job) if pool.platform is Platform.SLURM else ""
            if held_back:
                job.waits_for = held_back
                continue
            may_pass = not first or self.now - first.submitted < BACKFILL_FOR or job.limit == QUICK_LIMIT
            if may_pass and (slots := self._room_for(job, roomy)):
                self.queues[pool].remove(job)
                job.started, job.slots, job.waits_for = self.now, slots, "None"
                self._hold(job)
                self._charge(job, job.gpus)
            else:
                job.waits_for, first = "Priority" if first else "Resources", first or job

    def _room_for(self, job: Job, nodes: list[Node]) -> list[tuple[Node, int]]:
        each = min(job.gpus, job.pool.per_node)
        serviced, start, _ = stories.maintenance(self.past, self.now)
        closed = set(serviced) if job.pool is A100 and self.now + (job.limit or 0) * MINUTE > start else set()
        fitting = [node for node in nodes if node.size - len(node.holders) >= each and node not in closed]
        fitting.sort(key=lambda node: node.size - len(node.holders))
        slots = [(node, index) for node in fitting[: job.gpus // each] for index in node.free[:each]]
        return slots if len(slots) == job.gpus else []

    def _register(self, job: Job) -> None:
        if not job.id:
            job.id, self._next_id = self._next_id, self._next_id + 1
        self.jobs[job.id] = job
        if job.platform is Platform.HUB:
            self.servers[job.person.name, job.name] = job
        if job.role in _RECURRING:
            self._stories[job.role] = job

    def _hold(self, job: Job) -> None:
        self.running[job.id] = job
        self._next_end = min(self._next_end, job.due)
        for node, index in job.slots:
            node.holders[index] = job.id

    def _charge(self, job: Job, gpus: int) -> None:
        if job.platform is Platform.SLURM:
            self.quotas.held[job.person.project] += gpus

    def _tidy(self) -> None:
        for job in [job for queue in self.queues.values() for job in queue]:
            if job.platform is Platform.KUBERNETES and job.deadline <= self.now:
                self.finish(job, End.TIMEOUT)
            elif job.platform is Platform.HUB and self.now - job.submitted > SPAWN_TIMEOUT:
                self.finish(job, End.FAILED)
            elif job.platform is Platform.SLURM and self.now - job.submitted > PATIENCE:
                self.finish(job, End.CANCELLED)
        for job in [job for job in self.jobs.values() if 0 < job.ended < self.now - LISTED_FOR]:
            del self.jobs[job.id]
        while self.accounting and self.accounting[0].ended < self.now - ACCOUNTED_FOR:
            self.accounting.popleft()
        for job in list(self._stories.values()):
            if 0 < job.ended < self.now - STORY_PAUSE:
                self.submit(job.again(self.now), first=True)
