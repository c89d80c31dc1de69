"""The jobs and nodes, and how they change from one listing to the next."""

import random
import time
from collections import deque
from itertools import islice

import msgspec

from benchmarks.simulated_slurm.records import (
    GPUS_PER_NODE,
    MODELS,
    PEOPLE,
    Job,
    Node,
    boxed,
    job_template,
    node_template,
    past_job,
)

FIRST_ID, FIRST_PAST_ID, ARRAY_ID = 5_000_000, 20_000_000, 30_000_000
FULL = 0.9  # of the GPUs
_SIZES = (1,) * 30 + (2,) * 6 + (4, 4, 8, 16)


class Cluster:
    def __init__(self, jobs: int, nodes: int, churn: float, running: float, people: int = PEOPLE) -> None:
        self.churn, self.people = churn, people
        self.chance = random.Random(1)
        self.nodes = [Node(f"gpu{index + 1:04}", MODELS[index % len(MODELS)]) for index in range(nodes)]
        self.jobs: dict[int, Job] = {}
        self.accounting: deque[Job] = deque(maxlen=20_000)
        self.history: list[tuple[int, msgspec.Raw]] = []  # ends and records, which are made beforehand
        self.began = int(time.time())
        self.changed: set[int] = set()
        self.listings = 0
        self._size, self._next_id = jobs, FIRST_ID
        self._with_room = {model: [node for node in self.nodes if node.model == model] for model in MODELS}
        now, busy = int(time.time()), 0
        for _ in range(jobs):
            job = self._submit(now - 7200 - self.chance.randrange(7200))
            wanted = busy < FULL * nodes * GPUS_PER_NODE and len(self.jobs) <= jobs * running
            if wanted and self._start(job, now - self.chance.randrange(7200)):
                busy += job.gpus
        for job in self._some("RUNNING", self._step):  # so that the first change has some to forget
            self._end(job, "COMPLETED", now)
            self._submit(now)
        self.job_templates = {job.id: job_template(job) for job in self.jobs.values()}
        self.node_templates = {node.name: node_template(node) for node in self.nodes}

    @property
    def _step(self) -> int:
        return round(self._size * self.churn / 5)

    def advance(self) -> None:
        """In five equal parts: jobs are forgotten, end, start, get a new estimate of their start, and arrive."""
        now, step = int(time.time()), self._step
        self.listings += 1
        forgotten = sorted((job for job in self.jobs.values() if job.end), key=lambda job: job.end)[:step]
        ending, waiting = self._some("RUNNING", step), self._some("PENDING", 4 * step)
        for job in forgotten:
            del self.jobs[job.id], self.job_templates[job.id]
        for job in ending:
            self._end(job, "COMPLETED", now)
        started: list[Job] = []
        for job in waiting[step:]:
            if len(started) < step and self._start(job, now):
                started.append(job)
        for job in waiting[:step]:
            job.start = max(job.start, now) + self.chance.randrange(600, 7200)
        touched = [*ending, *started, *waiting[:step], *(self._submit(now) for _ in range(step))]
        self._render(touched)
        self.changed = {job.id for job in (*forgotten, *touched)}

    def cancel(self, job: Job) -> None:
        now = int(time.time())
        job.start = job.start if job.held else now
        self._end(job, "CANCELLED", now)
        self._render([job])

    def add_history(self, count: int) -> None:
        for number in range(count):
            end = self.began - 3600 - 72_000 * (count - number) // count
            job = self._small_job(FIRST_PAST_ID + number, number % PEOPLE, end - 60 - number % 7200, end)
            self.history.append((end, msgspec.Raw(msgspec.json.encode(past_job(job) | {"name": "past"}))))

    def set_array(self, tasks: int, *, ended: bool) -> None:
        end = int(time.time()) if ended else 0
        for task in range(tasks):
            job = self._small_job(ARRAY_ID + task, 0, self.began - 600, end)
            array = {"array_job_id": boxed(ARRAY_ID), "array_task_id": boxed(task)}
            self.job_templates[job.id] = job_template(job, name="array", job_resources={}, **array)

    def _small_job(self, number: int, person: int, start: int, end: int) -> Job:
        """It shares its GPU, so the nodes do not change."""
        node, state = self.nodes[number % len(self.nodes)], "COMPLETED" if end else "RUNNING"
        return Job(number, person, node.model, 1, 480, start - 60, state, "None", start, end, [(node, [0])])

    def _render(self, jobs: list[Job]) -> None:
        for job in jobs:
            self.job_templates[job.id] = job_template(job)
            self.node_templates.update({node.name: node_template(node) for node, _ in job.held})

    def _some(self, state: str, count: int) -> list[Job]:
        jobs = [job for job in self.jobs.values() if job.state == state]
        return self.chance.sample(jobs, min(count, len(jobs)))

    def _submit(self, at: int) -> Job:
        pick = self.chance.choice
        job = Job(self._next_id, pick(range(self.people)), pick(MODELS), pick(_SIZES), pick((480, 1440, 2880)), at)
        job.people = self.people
        job.reason = pick(("Priority", "Priority", "Priority", "Resources", "Dependency"))
        self.jobs[job.id] = job
        self._next_id += 1
        return job

    def _start(self, job: Job, at: int) -> bool:
        each, count = min(job.gpus, GPUS_PER_NODE), -(-job.gpus // GPUS_PER_NODE)
        pool = self._with_room[job.model]
        nodes = list(islice((node for node in pool if len(node.free) >= each), count))
        if len(nodes) < count:
            return False
        for node in nodes:
            job.held.append((node, node.free[:each]))
            del node.free[:each]
            if not node.free:
                pool.remove(node)
        job.state, job.reason, job.start = "RUNNING", "None", at
        return True

    def _end(self, job: Job, state: str, at: int) -> None:
        for node, slots in job.held:
            if not node.free:
                self._with_room[node.model].append(node)
            node.free = sorted(node.free + slots)
        job.state, job.reason, job.end = state, "None", at
        self.accounting.append(job)
