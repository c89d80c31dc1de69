"""What a visitor should find, whatever the seed. A fleet too small for a story goes without it."""

from dashboard.demo.simulation.hardware import A100, H100, H200, L4, L40S, V100, Node, Pool
from dashboard.demo.simulation.past import Lane, Past
from dashboard.demo.simulation.people import RESEARCHER, Person
from dashboard.demo.simulation.scenario import DAY, HOUR, MINUTE
from dashboard.demo.simulation.work import NEVER, End, Job, Role, invent

FALLEN_OFF_THE_BUS, NVLINK_ERROR = 79, 74
MAINTENANCE_LASTS = 6 * HOUR


def stage(past: Past) -> list[Job]:
    """Rewrites the last hours of some lanes. Returns further jobs, which have no lane."""
    stories = _Stories(past)
    stories.training()
    stories.idle_holder()
    stories.service()
    stories.faults()
    return stories.servers()


def maintenance(past: Past, at: int) -> tuple[list[Node], int, int]:
    """The nodes and the times of the weekly window that is under way, or comes next."""
    first = (past.scenario.epoch // DAY + 3) * DAY + 7 * HOUR
    start = first + max(0, (at - first - MAINTENANCE_LASTS) // (7 * DAY) + 1) * 7 * DAY
    nodes = past.nodes[A100]
    return nodes[len(nodes) // 2 :], start, start + MAINTENANCE_LASTS


class _Stories:
    def __init__(self, past: Past) -> None:
        self.past, self.now, self.dice = past, past.scenario.epoch, past.scenario.dice("stories")
        self.taken: set[Lane] = set()

    def _lane(self, *pools: Pool) -> Lane | None:
        spare = [lane for lane in self.past.lanes if lane not in self.taken]
        for pool in pools:
            if fitting := [lane for lane in spare if lane.pool is pool and len(lane.slots) <= pool.per_node]:
                self.taken.add(lane := max(fitting, key=lambda lane: len(lane.slots)))
                return lane
        return None

    def _run(self, lane: Lane, person: Person, name: str, age: int, runtime: int, limit: int | None) -> Job:
        job = invent(self.dice, lane.pool, person, len(lane.slots), self.now - age - 40)
        job.name, job.runtime, job.limit, job.fate = name, runtime, limit, End.COMPLETED
        job.level, job.memory, job.working_gpus = 94, 0.88, job.gpus
        self.past.put_last(lane, job, self.now - age)
        return job

    def training(self) -> None:
        if lane := self._lane(H100, A100):
            self._run(lane, RESEARCHER, "llama-8b-sft", 11 * HOUR + 5 * MINUTE, 13 * HOUR + 1200, 720).role = Role.LATE
        if H200 in self.past.nodes and (lane := self._lane(H200)):
            self._run(lane, RESEARCHER, "reward-model-v4", 3 * HOUR, 9 * HOUR, 720).role = Role.STEADY

    def idle_holder(self) -> None:
        if lane := self._lane(A100, L40S):
            job = self._run(lane, self.past.people[1], "interactive-debug", 7 * HOUR, 2 * DAY, 1440)
            job.role, job.idle_after, job.memory = Role.IDLE, 35 * MINUTE, 0.2

    def service(self) -> None:
        if lane := self._lane(L40S):
            job = self._run(lane, self.past.people[0], "vllm-chat", 40 * HOUR, NEVER, None)
            job.role, job.level = Role.SERVICE, 48

    def faults(self) -> None:
        if node := self._take_out(H100, 3 * HOUR + 720, "XID 79 on GPU 5, vendor ticket open", End.NODE_FAIL):
            node.xids[5] = FALLEN_OFF_THE_BUS
        self._take_out(V100, 26 * HOUR, "Fan replacement", End.COMPLETED)
        self.past.nodes[A100][-1].xids[0] = NVLINK_ERROR  # nobody has acted on this one yet

    def _take_out(self, pool: Pool, ago: int, reason: str, end: End) -> Node | None:
        staged = {node for lane in self.taken for node, _ in lane.slots}
        lanes = [lane for lane in self.past.lanes if lane.pool is pool]
        staged |= {node for lane in lanes if len(lane.slots) > pool.per_node for node, _ in lane.slots}
        nodes = [node for node in self.past.nodes.get(pool, [])[1:] if node not in staged]
        if not nodes:
            return None
        node = nodes[len(nodes) // 2]
        node.drain(self.now - ago, reason, "root")
        for lane in (lane for lane in lanes if lane.slots[0][0] is node):
            job = self._run(lane, self.past.people[0], "moe-pretrain-large", ago + 2 * HOUR, 2 * HOUR, 720)
            job.ended, job.end, job.fate = job.due, end, end
        return node

    def servers(self) -> list[Job]:
        """One whose start failed, and one that is pulling its image."""
        failed = invent(self.dice, L4, self.past.people[3], 1, self.now - 14 * MINUTE)
        failed.name, failed.started, failed.startup = "custom-image", failed.submitted + 2, NEVER
        failed.ended, failed.end, failed.slots = failed.started + 300, End.FAILED, [(self.past.nodes[L4][0], 0)]
        slow = invent(self.dice, L4, RESEARCHER, 1, self.now - 20)
        slow.name, slow.startup, slow.runtime = "analysis", 170, 6 * HOUR
        if lane := self._lane(L4):
            lane.last, lane.until = None, self.now - HOUR
        return [failed, slow]
