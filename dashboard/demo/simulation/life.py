"""The people who keep submitting work to a world."""

from dashboard.demo.simulation.hardware import A100, Platform, Pool, wanted
from dashboard.demo.simulation.people import Person, someone
from dashboard.demo.simulation.quotas import CAPPED
from dashboard.demo.simulation.scenario import DEFAULT_GPUS, MINUTE, Scenario
from dashboard.demo.simulation.work import Job, invent
from dashboard.demo.simulation.world import World

ROUND = 10  # seconds between looks at the queues
QUICK_JOB_ODDS = 0.14  # in one round and pool, so that something is always happening
MOST_QUICK_JOBS = 3  # waiting in one pool


class Life:
    def __init__(self, scenario: Scenario) -> None:
        self.world = world = World(scenario)
        self._dice = scenario.dice("life")
        self._sizes = {pool: sum(node.size for node in nodes) for pool, nodes in world.pools.items()}
        self._crowd = max(1, scenario.gpus // DEFAULT_GPUS)
        world.schedule()
        for pool in world.pools:
            if pool.demand > 1:
                self._top_up(pool, most=self._sizes[pool], at_least=1.3)
        capped = [person for person in world.past.people if person.project == CAPPED]
        self._submit(A100, capped[-1], world.pools[A100][0].size)
        world.schedule()
        # Those that could not start have been waiting for a while.
        for queue in world.queues.values():
            for job, wait in zip(
                reversed(queue), sorted(self._dice.randint(60, 50 * MINUTE) for _ in queue), strict=True
            ):
                job.submitted -= 0 if job.platform is Platform.HUB else wait

    def advance(self, to: float) -> None:
        world = self.world
        while world.now + 1 <= to:
            if world.now % ROUND == 0:
                for pool in world.pools:
                    self._top_up(pool, most=self._crowd)
                    self._try_something(pool)
            world.step()

    def _top_up(self, pool: Pool, most: int, at_least: float = 0) -> None:
        world = self.world
        asked = sum(len(node.holders) for node in world.pools[pool]) + sum(job.gpus for job in world.queues[pool])
        missing = max(at_least, wanted(pool, world.now)) * self._sizes[pool] - asked
        sizes = [size for size in pool.sizes if size <= max(1, self._sizes[pool] // 4)] or [min(pool.sizes)]
        for _ in range(most):
            if missing < 1:
                return
            missing -= self._submit(pool, someone(self._dice, world.past.people), self._dice.choice(sizes)).gpus

    def _try_something(self, pool: Pool) -> None:
        for _ in range(self._crowd if pool.demand < 1 else 0):
            if self._dice.random() < QUICK_JOB_ODDS and len(self.world.queues[pool]) < MOST_QUICK_JOBS * self._crowd:
                self._submit(pool, someone(self._dice, self.world.past.people), 1, quick=True)

    def _submit(self, pool: Pool, person: Person, gpus: int, *, quick: bool = False) -> Job:
        job = invent(self._dice, pool, person, gpus, self.world.now, quick=quick)
        before = self.world.servers.get((person.name, job.name)) if pool.platform is Platform.HUB else None
        # A server that is up is not started again, nor at once one that a visitor has just stopped.
        if before is None or 0 < before.ended < self.world.now - 10 * MINUTE:
            self.world.submit(job)
        return job
