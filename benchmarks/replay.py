"""Checks what-if's replay against logs: `python -m benchmarks.replay [LOG.swf[.gz]]`.

First, how closely the replay of a real log matches its waits. Then, whether the answers are right: the invented site of
`fair_share_log`, whose scheduler shares no code with ours, is really run on fleets of other sizes.
"""

import argparse
import copy
import math
import random
import sys
from functools import partial
from itertools import product
from operator import attrgetter
from pathlib import Path

import numpy as np

from benchmarks import fair_share_log
from benchmarks.forecast import DEFAULT_LOG
from benchmarks.swf import BadLog, read_swf
from benchmarks.table import print_table
from jobs.capacity.replay.results import LEAST_OVERLAP, Policy, Scope
from jobs.capacity.replay.scheduler import schedule
from jobs.capacity.replay.study import study
from jobs.capacity.replay.workload import Fleet, Supply, Workload
from jobs.queue.forecast.state import Jobs

SEEDS, JOBS, FACTORS = (11, 12, 13, 14), 80_000, (0.9, 1.25)
# The GPUs that one user may hold, and whether the waits for that are told apart.
SITES = {"No quota": (math.inf, True), "A quota": (170, True), "An unrecorded quota": (170, False)}


def workload_of(jobs: Jobs) -> Workload:
    ran, zeros = ~np.isnan(jobs.start), np.zeros(len(jobs), np.intp)
    return Workload(
        came=jobs.eligible,
        size=jobs.size,
        limit=np.where(np.isnan(jobs.limit), np.inf, jobs.limit),
        run=np.where(ran, jobs.end - jobs.start, 0),
        leaves=np.where(ran, np.inf, jobs.end),
        real_wait=np.where(ran, jobs.start, jobs.end) - jobs.eligible,
        quota_wait=zeros * 0.0,
        running=zeros > 0,
        user=jobs.user,
        request=zeros,
    )


def one_pool(jobs: Workload, gpus: float) -> Fleet:
    return Fleet([Supply(*np.array([[jobs.came[0]], [gpus], [gpus], [0]], float))], [(0,)])


def what_if(jobs: Workload, gpus: float, changed: float):
    return study(jobs, one_pool(jobs, gpus), one_pool(jobs, changed), Scope(jobs.came[0], jobs.came[-1] + 1))


def invented(seed, count):
    """The jobs of its large partition, and that partition's size."""
    jobs = fair_share_log.submissions(count, random.Random(seed))
    return [job for job in jobs if job.partition == 1], fair_share_log.PARTITIONS[1]


def really_run(submitted, gpus, quota, *, quota_recorded=True) -> Workload:
    """As the ledger would have it: a job that was cancelled shows no run time."""
    fair_share_log.schedule(jobs := [copy.copy(job) for job in submitted], gpus, quota)
    columns = attrgetter("size", "limit", "submit", "wait", "quota_wait", "run", "cancelled", "user")
    size, limit, submit, wait, quota_wait, run, cancelled, user = np.array(list(map(columns, jobs)), float).T
    start, end = np.where(cancelled, np.nan, submit + wait), submit + wait + run * (1 - cancelled)
    came = submit + np.minimum(quota_wait, wait) * quota_recorded
    found = workload_of(Jobs.of(size, limit=limit, eligible=came, start=start, end=end, user=user))
    return found[came.argsort(kind="stable")]


def mean_wait(jobs: Workload) -> float:
    return float(np.minimum(jobs.real_wait, jobs.came[-1] + 1 - jobs.came).mean())


def report_match(path: Path) -> None:
    log = read_swf(path).log
    if not log.capacity:
        raise BadLog("Its header has no MaxProcs.")
    jobs = workload_of(log.jobs[log.jobs.size <= log.capacity])
    result = what_if(jobs, log.capacity, log.capacity)
    if not (match := result.match):
        raise BadLog("It has too little history.")
    print(f"\n{path.name}: {len(jobs):,} jobs on {log.capacity:,}. The verdict is {result.verdict}.")
    print(f"The first jobs chose {match.policy.order} with {match.policy.slack:.0%} slack. {match.jobs:,} check it.\n")

    def row(title, real, replayed, target="", met=None):
        return title, f"{real:,.0f} s", f"{replayed:,.0f} s", f"{replayed / real - 1:+.1%}" if real else "", target, met

    rows = [
        row(
            f"{it.figure} wait{', all jobs' * it.whole_period}",
            it.real,
            it.replayed,
            "a third, or 5 min",
            it.reproduced,
        )
        for it in match.checks
    ]
    if match.overlap is not None:
        rows.append(("waiting at the right time", "", f"{match.overlap:.0%}", "", f"{LEAST_OVERLAP:.0%}", match.timely))
    rows += [
        row(f"mean wait, size {it.least_gpus}-{it.most_gpus or ''}", it.real.mean, it.replayed.mean)
        for it in match.sizes
    ]
    until = jobs.came[-1] + 1
    starts = schedule(jobs, one_pool(jobs, log.capacity), Policy(), until).start
    plain = np.fmin(starts, np.minimum(jobs.leaves, until)) - jobs.came
    rows.append(row("mean wait, all jobs, with no policy chosen", mean_wait(jobs), plain.mean()))
    print_table(("Happened", "Replayed", "Error"), rows)


def report_answers() -> None:
    print("\nThe change in the mean wait on another fleet: by the invented site's scheduler, and by what-if.\n")
    rows = []
    for (title, (quota, recorded)), seed in product(SITES.items(), SEEDS):
        submitted, gpus = invented(seed, JOBS)
        run = partial(really_run, submitted, quota=quota, quota_recorded=recorded)
        jobs = run(gpus)
        for changed in (round(gpus * factor) for factor in FACTORS):
            result, truth = what_if(jobs, gpus, changed), mean_wait(run(changed)) / mean_wait(jobs)
            said, held = f"None: {result.verdict}", None
            if result.answer and (mean := result.answer.mean):
                low, high = mean.low / mean.before, mean.high / mean.before
                said, held = f"{low - 1:+.0%} to {high - 1:+.0%}", low <= truth <= high
            rows.append((f"{title}, seed {seed}: {gpus} to {changed} GPUs", f"{truth - 1:+.0%}", said, "", held))
    print_table(("Really", "Answer"), rows)
    answered = [row[-1] for row in rows if row[-1] is not None]
    print(f"\n{len(answered)} of {len(rows)} are answered, and {sum(answered)} of those ranges hold the truth.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, nargs="?")
    path = parser.parse_args().log
    try:
        report_match(path or DEFAULT_LOG)
    except BadLog as error:
        sys.exit(f"{path or DEFAULT_LOG}: {error}")
    if not path:
        report_answers()


if __name__ == "__main__":
    main()
