"""Small worlds whose whole course is drawn in advance, so that what was held in every second is known.

A world writes down its truth as it is drawn, and `show` puts its state at any moment on the stand-ins. It knows how
providers behave and nothing of gpudeck. Times are epoch seconds. Each workload has an owner of its own, so an error in
one cannot make up for an error in another.

No world does what no observer could know. Each says what it leaves out.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count, pairwise
from typing import NamedTuple

from fleet.providers.reports import Holding, JobKind, JobReport, JobState
from tests.standins.jupyterhub import Server
from tests.support import fake_slurm as fake
from tests.support import kube_objects as make

ZERO = int(make.NOW.replace(hour=23, minute=0, second=0).timestamp()) - 5 * 86_400  # worlds last over a midnight
MIN_JOB_AGE = 300


def moment(at):
    return datetime.fromtimestamp(at, UTC)


class Hold(NamedTuple):
    run: object  # what is there without a break: a run of a job, a pod or a process
    owner: str
    start: int
    end: int
    gpus: float
    suspended: bool = False

    def within(self, start, end):
        return max(0, min(end, self.end) - max(start, self.start))


class World:
    history = False  # the provider can tell afterwards all that was held
    dates_starts = True
    feeds = ("jobs",)

    def __init__(self, chance):
        self.chance, self.holds, self.moments, self.servers = chance, [], {ZERO}, []

    def later(self, at, least=1):
        """The time of a next event: a moment, some polls or some hours later."""
        at += least + self.chance.randrange(self.chance.choice([4, 60, 300, 1500, 7200]))
        self.moments.add(at)
        return at

    def truth(self, now):
        """GPU-seconds by owner."""
        found = Counter()
        for hold in self.holds:
            found[hold.owner] += 0 if hold.suspended else hold.gpus * hold.within(0, now)
        return found

    def most(self, now):
        """What each owner can be billed."""
        return self.truth(now)


@dataclass(eq=False)
class SlurmRun:
    queued: int
    eligible: int
    start: int | None  # None if it is cancelled while it waits
    end: int
    state: str
    sizes: list = field(default_factory=list)  # since when it has had how many nodes, of two GPUs each
    pauses: list = field(default_factory=list)

    def paused(self, start, end):
        return sum(max(0, min(b, end) - max(a, start)) for a, b in self.pauses)

    @property
    def dated_end(self):
        """Slurm ends a suspended job at its suspension."""
        return self.pauses[-1][0] if self.pauses and self.pauses[-1][1] == self.end else self.end


@dataclass(eq=False)
class SlurmJob:
    id: int
    owner: str
    name: str
    runs: list
    array: int = 0
    task: int | None = None


class Slurm(World):
    """Holds, requeues, shrinks, suspensions, arrays and reused ids.

    No job is resized while it is suspended, since Slurm's own record of that is wrong.
    """

    def __init__(self, chance, server, *, accounting=True, hub=False):
        super().__init__(chance)
        self.server, self.history, self.jobs, self.ids = server, accounting, [], count(1)
        self.feeds = ("jobs", "jobs", "history") if accounting else ("jobs",)
        self.lag = chance.choice([0, 5, 600])
        self.old = chance.random() < 0.5  # no restart count in accounting, and a later part has its run's start
        server.accounting, server.nodes = accounting, [fake.node(f"gpu0{number}") for number in (1, 2, 3)]
        if hub:
            self.add_servers()
            return
        for number in range(5):
            job = self.add_job(next(self.ids), f"user{number}", self.later(ZERO))
            if chance.random() < 0.3:
                self.add_job(job.id, job.owner + chance.choice(["", "b"]), self.later(job.runs[-1].end, MIN_JOB_AGE))
        array, queued = next(self.ids), self.later(ZERO)
        start = queued
        for task, job_id in enumerate([next(self.ids), next(self.ids), array]):  # the last task gets the array's id
            run = self.add_run("arrays", queued, queued, start := self.later(start), "COMPLETED")
            self.jobs.append(SlurmJob(job_id, "arrays", "sweep", [run], array, task))

    def add_job(self, job_id, owner, at):
        runs, chance = [], self.chance
        for state in [*["REQUEUED"] * chance.choice([0, 0, 1, 2]), chance.choice(["COMPLETED", "FAILED", "CANCELLED"])]:
            eligible = self.later(at) if chance.random() < 0.3 else at
            if state == "CANCELLED" and chance.random() < 0.3:
                runs.append(SlurmRun(at, eligible, None, self.later(eligible), state))
            else:
                runs.append(self.add_run(owner, at, eligible, self.later(eligible, 1 if runs else 0), state))
            at = runs[-1].end
        self.jobs.append(SlurmJob(job_id, owner, f"train-{chance.randrange(2)}", runs))
        return self.jobs[-1]

    def add_run(self, owner, queued, eligible, at, state, *, changes=4):
        nodes, suspended = self.chance.randint(1, 3) if changes else 1, False
        run = SlurmRun(queued, eligible, at, at, state, [(at, nodes)])
        for left in reversed(range(1 + self.chance.randint(0, changes))):
            run.end = self.later(at)
            self.holds.append(Hold(run, owner, at, run.end, 2 * nodes, suspended))
            run.pauses += [(at, run.end)] * suspended
            at = run.end
            if left and nodes > 1 and not suspended and self.chance.random() < 0.6:
                run.sizes.append((at, nodes := self.chance.randrange(1, nodes)))
            else:
                suspended = not suspended and (left > 1 or state == "CANCELLED")
        return run

    def add_servers(self):
        for owner in ("alice", "bob", "carol"):
            at = ZERO
            for _ in range(3):
                at = self.later(at)
                run = self.add_run(owner, at, at, self.later(at), "CANCELLED", changes=0)
                self.jobs.append(SlurmJob(next(self.ids), owner, "spawner-jupyterhub", [run]))
                self.servers.append(HubRun(owner, at, run.start, run.end, {"job_id": str(self.jobs[-1].id)}))
                at = run.end

    def show(self, now):
        shown = [job for job in self.jobs if job.runs[0].queued <= now < job.runs[-1].end + MIN_JOB_AGE]
        waiting = [job for job in shown if job.array and now < job.runs[0].start]
        self.server.jobs = [self._listed(job, now) for job in shown if job not in waiting[:-1]]
        for record in self.server.jobs if waiting else ():
            if record["job_id"] == waiting[-1].id:
                record.update(array_task_id=fake.boxed(None), array_task_string=f"{waiting[0].task}-{waiting[-1].task}")
        self.server.history = [record for job in self.jobs for record in self._accounted(job, now - self.lag)]
        self.chance.shuffle(self.server.history)

    def _listed(self, job, now):
        restarts, run = [item for item in enumerate(job.runs) if item[1].queued <= now][-1]
        times = {"submit_time": run.queued, "eligible_time": run.eligible if run.eligible <= now else 0}
        more = {"user_name": job.owner, "name": job.name, "restart_cnt": restarts, "limit": 9000}
        more |= {"array_job_id": fake.boxed(job.array), "array_task_id": fake.boxed(job.task)}
        if now < (run.start or run.end):
            state, more["state_reason"] = "PENDING", "JobHeldUser" if now < run.eligible else "Resources"
        elif run.start is None:
            state, more["nodes"] = run.state, ""
            times |= {"start_time": run.end, "end_time": run.end}
        else:
            resized, nodes = [size for size in run.sizes if size[0] <= now][-1]
            switches = [at for pause in run.pauses for at in pause if at <= now and at != run.end]
            state = run.state if run.end <= now else "SUSPENDED" if len(switches) % 2 else "RUNNING"
            switched = max(switches, default=0)
            times |= {"start_time": run.start, "resize_time": resized * (resized > run.start), "suspend_time": switched}
            times["pre_sus_time"] = switched and switched - run.start - run.paused(0, switched)
            times["end_time"] = run.dated_end if run.end <= now else run.start + 9000 * 60
            more |= fake.on_nodes(nodes) | ({"gres_detail": []} if run.end <= now else {})
        return fake.job(job.id, state, **more | {name: fake.boxed(at) for name, at in times.items()})

    def _accounted(self, job, now):
        for restarts, run in enumerate(job.runs):
            more = {
                "user": job.owner,
                "name": job.name,
                "array": {"job_id": job.array, "task_id": fake.boxed(job.task)},
            }
            more |= {} if self.old else {"restart_cnt": restarts}
            if now < (run.start or run.end) or run.start is None:
                state, end = (run.state, run.end) if run.end <= now else ("PENDING", 0)
                if run.queued <= now and not job.array:
                    yield fake.past_job(job.id, state, submitted=run.queued, start=0, end=end, nodes="", **more)
                continue
            for (start, nodes), (end, goes_on) in pairwise([*run.sizes, (run.end, 0)]):
                live = "SUSPENDED" if any(a <= now < b for a, b in run.pauses) else "RUNNING"
                state = live if now < end else "RESIZING" if goes_on else run.state
                end = 0 if now < end else end if goes_on else run.dated_end
                times = {"submitted": run.queued, "eligible": run.eligible} if start == run.start else {}
                times = {"submitted": start, "start": run.start if self.old else start, "end": end} | times
                tres = {"allocated": [{"type": "gres", "name": "gpu", "count": 2 * nodes}]}
                held = {"nodes": f"gpu[01-{nodes:02}]", "tres": tres, "suspended": run.paused(start, end)}
                if start <= now:
                    yield fake.past_job(job.id, state, **times, **held, **more)


@dataclass(eq=False)
class Pod:
    name: str
    owner: str
    gpus: int
    created: int
    placed: int
    end: int
    deleted: float
    code: int = 0
    more: dict = field(default_factory=dict)


class Kubernetes(World):
    """Bare pods, and Jobs whose pods follow or overlap one another. With `history`, nothing is ever deleted."""

    def __init__(self, chance, server, *, history=False, hub=False):
        super().__init__(chance)
        self.server, self.history, self.pods, self.jobs = server, history, [], []
        server.events, server.resourcequotas = [], []
        if hub:
            self.add_servers()
            return
        for number in range(3):
            self.add_pod(f"shell-{number}", f"user{number}", chance.randint(1, 2), self.later(ZERO))
        for owner in ("user3", "user4", "user5", "user6"):
            at, gpus, parallelism, pods = self.later(ZERO), chance.randint(1, 2), chance.choice([1, 1, 2]), []
            for lane in range(parallelism):
                created = at
                for left in reversed(range(chance.randint(1, 3))):
                    pods.append(self.add_pod(f"{owner}-{lane}-{left}", owner, gpus, created, code=int(left > 0)))
                    created = self.later(pods[-1].end, 0)
            end = self.later(max(pod.end for pod in pods))
            deleted = math.inf if history else self.later(end)
            for pod in pods:
                pod.deleted = min(pod.deleted, deleted)
            job = make.job(owner, gpus, age=_age(at), user=owner, parallelism=parallelism, completions=parallelism)
            self.jobs.append((job, pods, at, end, deleted))

    def add_pod(self, name, owner, gpus, created, *, kept=True, **more):
        end = self.later(placed := self.later(created, 0))
        deleted = math.inf if self.history else self.later(end) if kept and self.chance.random() < 0.5 else end
        self.pods.append(pod := Pod(name, owner, gpus, created, placed, end, deleted, **more))
        self.holds.append(Hold(pod, owner, placed, end, gpus))
        return pod

    def add_servers(self):
        for owner in ("alice", "bob", "carol"):
            at, name, named = ZERO, f"jupyter-{owner}", self.chance.random() < 0.5
            more = {"annotations": {"hub.jupyter.org/username": owner}, "namespace": "hub"}
            for _ in range(3):
                pod = self.add_pod(name, owner, 2, at := self.later(at), kept=False, more=more)
                state = {"namespace": "hub", "pod_name": name} if named else {}
                self.servers.append(HubRun(owner, at, pod.placed, pod.end, state))
                at = pod.end

    def show(self, now):
        self.server.jobs, self.server.pods = [], []
        jobs = {pod: job for job, pods, *_ in self.jobs for pod in pods}
        for job, pods, created, end, deleted in self.jobs:
            outcome = "Complete" if all(pod.deleted > pod.end for pod in pods) else "Failed"
            job["status"]["conditions"] = [make.condition(outcome, age=_age(end))] * (end <= now)
            self.server.jobs += [job] * (created <= now < deleted)
        for number, pod in enumerate(self.pods):
            if pod.created <= now < pod.deleted:
                more = {"uid": f"pod-{number}", "creationTimestamp": make.stamp(_age(pod.created)), **pod.more}
                more |= {"node": "gpu01" if pod.placed <= now else None, "age": _age(pod.placed)}
                if pod in jobs:
                    shown = make.pod_of(jobs[pod], pod.name, **more)
                else:
                    shown = make.pod(pod.name, {make.GPU: str(pod.gpus)}, labels={"owner": pod.owner}, **more)
                self.server.pods.append(make.finish(shown, pod.code, _age(pod.end)) if pod.end <= now else shown)


def _age(at):
    return int(make.NOW.timestamp()) - at


class HubRun(NamedTuple):
    owner: str
    asked: int
    ready: int
    end: int
    state: dict


def show_hub(hub, runs, now):
    """It learns at once that a server has gone. While a real one has not, nobody who asks only the hub can know.

    A server's pod or job is made in the second of its request.
    """
    hub.users = {}
    for run in runs:
        if run.asked <= now:
            server = Server({"gpus": 2}, last_activity=moment(min(now, run.end)).isoformat())
            if now < run.end:
                server.started, server.state = moment(run.asked).isoformat(), run.state
                server.ready, server.pending = run.ready <= now, None if run.ready <= now else "spawn"
            hub.users[run.owner] = {"": server}


class Hub(World):
    """Its servers wait for GPUs of its own, or of a scheduler that is not connected."""

    def __init__(self, chance):
        super().__init__(chance)
        for owner in ("alice", "bob", "carol"):
            end = ZERO
            for _ in range(3):
                end = self.later(ready := self.later(asked := self.later(end), 0))
                self.servers.append(HubRun(owner, asked, ready, end, chance.choice([{}, {"pid": 7}, {"job_id": "7"}])))
                self.holds.append(Hold(object(), owner, ready, end, 2))

    def show(self, now):
        """`show_hub` does it."""


class Processes(World):
    """They come and go on two cards, and those on one have equal parts of it.

    With `dates_holds`, the provider says when each took its card. Otherwise it says only when each was started.
    """

    def __init__(self, chance, script, *, dates_holds):
        super().__init__(chance)
        self.script, self.processes, self.born, self.stints = script, [], {}, None if dates_holds else ()
        for pid in range(5):
            end = ZERO
            for turn in range(chance.randint(1, 2)):
                born = self.later(end)
                end = self.later(self.later(start := born if dates_holds else self.later(born, 0)))
                self.processes.append((pid, owner := f"user{pid}-{turn}", chance.randrange(2), start, end))
                self.born[owner] = moment(born)
        for a, b in pairwise(sorted(self.moments)):
            there = [(owner, card) for _, owner, card, start, end in self.processes if start <= a < end]
            users = Counter(card for _, card in there)
            self.holds += [Hold(owner, owner, a, b, 1 / users[card]) for owner, card in there]

    def most(self, now):
        """A neighbour that came and went between two polls leaves no trace, so only the cards' total can be known."""
        return Counter({owner: max(0, min(now, end) - start) for _, owner, _, start, end in self.processes})

    def show(self, now):
        self.script.jobs = [
            JobReport(
                native_id=f"box:{pid}",
                kind=JobKind.PROCESS,
                state=JobState.RUNNING,
                owner=owner,
                gpus=1,
                holdings=(Holding("box", 1, card, "a100"),),
                submitted_at=self.born[owner],
                started_at=self.born[owner],
                stints=self.stints,
                restarts=0,
            )
            for pid, owner, card, start, end in self.processes
            if start <= now < end
        ]


class Platform(World):
    """It lists what runs now and gives no times. A service stops, starts again under its id, shrinks and grows.

    Its changes are further apart than two normal polls, since a stop and a start between those leave no trace.
    """

    dates_starts = False

    def __init__(self, chance, script):
        super().__init__(chance)
        self.script = script
        for owner in ("user0", "user1", "user2", "user3"):
            at, run = self.later(ZERO), object()
            for _ in range(5):
                gpus, end = chance.choice([0, 0, 1, 2, 4]), self.later(at, 400)
                self.holds += [Hold(run, owner, at, end, gpus)] * bool(gpus)
                at, run = end, run if gpus else object()

    def show(self, now):
        self.script.jobs = [
            JobReport(native_id=hold.owner, state=JobState.RUNNING, owner=hold.owner, gpus=hold.gpus, gpu_model="a100")
            for hold in self.holds
            if hold.start <= now < hold.end
        ]
