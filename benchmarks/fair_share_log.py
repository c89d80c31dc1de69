"""Writes the log of an invented site: `python -m benchmarks.fair_share_log OUT.swf [--jobs N] [--seed N]`.

It has what the public log lacks: fair-share order, a limit for each user, a scheduler that runs every half minute,
arrays, two partitions, two queues, cancelled jobs, missing fields, no header, and lines in the order of ending.
"""

import argparse
import heapq
import math
import random
from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path

PARTITIONS = {1: 512, 2: 96}
USERS = 120
CYCLE = 30
HALF_LIFE = 3 * 86400
LOAD = 0.8


@dataclass
class Job:
    id: int
    submit: int
    size: int
    limit: int
    run: int
    user: int
    queue: int
    partition: int
    patience: float
    wait: int = -1
    cancelled: bool = False
    quota_wait: int = 0  # the part of its wait in which its user was at the limit


def submissions(count, rng):
    habits = [
        (rng.choice([1, 1, 1, 2, 4, 8, 16, 32]), rng.choice([1, 4, 12, 24, 48]) * 3600, rng.uniform(-4.5, -1))
        for _ in range(USERS)
    ]
    weights = [1 / (user + 3) for user in range(USERS)]
    jobs, now = [], 0.0
    while len(jobs) < count:
        user = rng.choices(range(USERS), weights)[0]
        size, limit, share = habits[user]
        size, limit = max(int(size * rng.choice([0.5, 1, 1, 2])), 1), rng.choice([limit, limit, limit, 1800])
        partition, queue = 1 + (size <= 8 and rng.random() < 0.3), 1 + (rng.random() < 0.1)
        tasks = min(int(rng.paretovariate(0.8) * 4), 2000) if size <= 2 and rng.random() < 0.08 else 1
        share += rng.gauss(0, 0.7) - (tasks > 100)
        for _ in range(min(tasks, count - len(jobs))):
            run = rng.randint(1, 60) if rng.random() < 0.12 else int(limit * math.exp(share + rng.gauss(0, 0.5)))
            patience = rng.expovariate(1 / 7200) if rng.random() < 0.05 else math.inf
            run = max(min(run, limit), 1)
            jobs.append(Job(len(jobs) + 1, int(now), size, limit, run, user + 1, queue, partition, patience))
        now += rng.expovariate(1 / 1000)
    # Stretch time to the load that is wanted, and crowd each day's jobs into its working hours.
    stretch = sum(job.size * job.run for job in jobs if job.partition == 1) / (PARTITIONS[1] * LOAD * now)
    for job in jobs:
        time = job.submit * stretch
        job.submit = int(time + 0.7 * 86400 / math.tau * math.sin(math.tau * time / 86400))
    return jobs


def schedule(jobs, capacity, quota):
    """Light users first. The first job that does not fit has its GPUs kept, and others may fill the gap."""
    coming, lines, running = deque(jobs), defaultdict(deque), []
    usage, held, free, now = defaultdict(float), defaultdict(int), capacity, 0
    at_limit = []
    while coming or lines:
        later = min(coming[0].submit if coming else math.inf, running[0][0] if running else math.inf)
        before, now = now, max(math.ceil(later / CYCLE) * CYCLE, now + CYCLE)
        while at_limit:
            at_limit.pop().quota_wait += now - before
        while running and running[0][0] <= now:
            _, _, size, user = heapq.heappop(running)
            free, held[user] = free + size, held[user] - size
        while coming and coming[0].submit <= now:
            job = coming.popleft()
            lines[job.queue, job.user].append(job)
        kept_from = math.inf
        for key in sorted(lines, key=lambda key: (-key[0], usage[key[1]])):
            line = lines[key]
            while line:
                job = line[0]
                if job.submit + job.patience < now:
                    job.wait, job.cancelled = int(job.patience), True
                elif held[job.user] and held[job.user] + job.size > quota:
                    at_limit += line
                    break
                elif job.size <= free and now + job.limit <= kept_from:
                    job.wait, free = now - job.submit, free - job.size
                    held[job.user] += job.size
                    # Later use counts for more, as if earlier use had decayed. It wraps, to stay finite.
                    usage[job.user] += job.size * job.run * 2 ** (now / HALF_LIFE % 900)
                    heapq.heappush(running, (now + job.run, now + job.limit, job.size, job.user))
                else:
                    if kept_from == math.inf:
                        kept_from = _when_free(job.size - free, running)
                    break
                line.popleft()
            if not line:
                del lines[key]


def _when_free(missing, running):
    for _, deadline, size, _ in sorted(running, key=lambda job: job[1]):
        if (missing := missing - size) <= 0:
            return deadline
    raise AssertionError("No job is larger than its partition.")


def log_text(count, seed=1):
    jobs = submissions(count, random.Random(seed))
    for partition, capacity in PARTITIONS.items():
        schedule([job for job in jobs if job.partition == partition], capacity, capacity // 3)
    lines = []
    for job in sorted(jobs, key=lambda job: job.submit + job.wait + job.run):
        run, given, status = (-1, -1, 5) if job.cancelled else (job.run, job.size, 1)
        limit = -1 if job.user % 17 == 0 else job.limit
        fields = (job.id, job.submit, job.wait, run, given, -1, -1, job.size, limit, -1, status, job.user)
        lines.append(" ".join(map(str, (*fields, -1, -1, job.queue, job.partition, -1, -1))) + "\n")
    return "".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--jobs", type=int, default=60_000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    options.out.write_text(log_text(options.jobs, options.seed))
