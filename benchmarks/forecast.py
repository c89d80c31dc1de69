"""Replays a real log through the worker's model, and scores the forecast that each job got when it was submitted.

    .venv/bin/python -m benchmarks.forecast [LOG.swf[.gz]] [--csv OUT]

A forecast sees only the submissions up to its own, and the starts and ends before it. The whole machine is one pool,
and each pair of queue and partition is a class of service. The last 70% of the jobs are scored, if they ran.
"""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as in a worker; it is read when NumPy loads

import argparse
import csv
import sys
import time
from bisect import bisect_left, insort
from collections import defaultdict, deque
from contextlib import nullcontext
from pathlib import Path
from typing import IO

import numpy as np

from benchmarks.swf import BadLog, read_swf
from benchmarks.table import print_table
from jobs.queue.forecast.examples import Moment, observe
from jobs.queue.forecast.features import DAY, log_minutes
from jobs.queue.forecast.history import Replay
from jobs.queue.forecast.model import Forecast, Model, forecast, train
from jobs.queue.forecast.state import Floats, Jobs, Log

DEFAULT_LOG = Path(__file__).resolve().parents[2] / "shared" / "samples" / "traces" / "kth-sp2.swf.gz"
UNSCORED = 0.3
TARGET_ERROR, TARGET_HELD = 1.05, (0.87, 0.93)  # for the default log
BASELINE_DAYS = 14
# A worker trains every day. That would take an hour here, so the replay also waits for so many new jobs.
RETRAIN_JOBS, RETRAIN_SHARE = 600, 1 / 15


def replay(log: Log) -> Forecast:
    """For each job of a log that is in the order of submission."""
    jobs, past = log.jobs, Replay(log)
    p50, p90 = np.empty((2, len(jobs)))
    model: Model | None = None
    seen: dict[float, Moment] = {}
    trained_on = 0
    times, firsts = np.unique(jobs.eligible, return_index=True)
    for now, count in zip(times.tolist(), firsts.tolist(), strict=True):
        if _is_due(model, now, count, trained_on):
            model, trained_on = train(log, now, model, seen), count
        rows, description, new = seen[now] = observe(*past.at(now))
        # Until there is a model, a site shows its scheduler's estimate. A log has none, so our own plan stands in.
        made = forecast(model, description) if model else (description.by_habits, description.by_limits)
        p50[rows[:new]], p90[rows[:new]] = made[0][:new], np.maximum(*made)[:new]
    return Forecast(p50.round(), p90.round())


def _is_due(model: Model | None, now: float, jobs: int, trained_on: int) -> bool:
    if model is None:
        return jobs > 1.02 * trained_on
    enough = jobs - trained_on >= max(RETRAIN_JOBS, RETRAIN_SHARE * trained_on)
    return jobs >= 2 * trained_on or (enough and now - model.trained_at >= DAY)


def baseline(jobs: Jobs) -> Floats:
    """The median wait of the jobs that started in the last two weeks, among those within a power of two in size."""
    bands = np.ceil(np.log2(jobs.size)).tolist()
    starts, waits = jobs.start.tolist(), (jobs.start - jobs.eligible).tolist()
    coming = deque(row for row in jobs.start.argsort(kind="stable").tolist() if not np.isnan(starts[row]))
    counted: deque[int] = deque()
    by_band: dict[float, list[float]] = defaultdict(list)
    medians = []
    for now, band in zip(jobs.eligible.tolist(), bands, strict=True):
        while coming and starts[coming[0]] < now:
            counted.append(row := coming.popleft())
            insort(by_band[bands[row]], waits[row])
        while counted and starts[counted[0]] < now - BASELINE_DAYS * DAY:
            alike = by_band[bands[row := counted.popleft()]]
            del alike[bisect_left(alike, waits[row])]
        alike = by_band[band]
        medians.append(alike[len(alike) // 2] if alike else 0)
    return np.array(medians, float)


def print_scores(jobs: Jobs, made: Forecast, *, with_targets: bool) -> None:
    waits = jobs.start - jobs.eligible
    scored = ~np.isnan(waits) & (np.arange(len(jobs)) >= int(UNSCORED * len(jobs)))
    print(f"{len(jobs):,} jobs, of which {scored.sum():,} are scored\n")
    if not scored.any():
        return
    error, baseline_error = (
        float(np.abs(log_minutes(seconds) - log_minutes(waits))[scored].mean())
        for seconds in (made.p50, baseline(jobs))
    )
    median_held, bound_held = (float((waits <= seconds)[scored].mean()) for seconds in made)
    low, high = TARGET_HELD
    error_target = (f"{TARGET_ERROR}", error <= TARGET_ERROR) if with_targets else ("", None)
    print_table(
        ("Measured",),
        [
            ("Mean absolute error of log(1 + minutes)", f"{error:.3f}", *error_target),
            (f"The same for the median of {BASELINE_DAYS} days by size", f"{baseline_error:.3f}", "", None),
            (
                "Started by the nine-in-ten bound",
                f"{bound_held:.1%}",
                f"{low:.0%} to {high:.0%}",
                low <= bound_held <= high,
            ),
            ("Started by the median", f"{median_held:.1%}", "", None),
        ],
    )


def write_csv(file: IO[str], ids: list[int], made: Forecast) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(("job", "p50_seconds", "p90_seconds"))
    writer.writerows(zip(ids, *(map(int, seconds) for seconds in made), strict=True))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.forecast", description=__doc__.partition("\n")[0])
    parser.add_argument("log", nargs="?", type=Path, default=DEFAULT_LOG, help="in the Standard Workload Format")
    parser.add_argument("--csv", type=Path, metavar="OUT", help="where to write job,p50_seconds,p90_seconds")
    options = parser.parse_args(arguments)
    began = time.process_time()
    try:
        ids, log = read_swf(options.log)
    except BadLog as error:
        sys.exit(f"{options.log}: {error}")
    if options.csv and options.csv.exists() and options.csv.samefile(options.log):
        sys.exit(f"{options.csv}: That is the log itself. Give --csv another file.")
    try:
        # Opened first, so that a wrong path does not show only after minutes.
        with options.csv.open("w", newline="") if options.csv else nullcontext() as file:
            made = replay(log)
            if file:
                write_csv(file, ids, made)
    except OSError as error:
        sys.exit(f"{options.csv}: It cannot be written: {error.strerror}.")
    print_scores(log.jobs, made, with_targets=options.log.name == DEFAULT_LOG.name)
    print(f"\nThat took {time.process_time() - began:.0f} CPU s.", file=sys.stderr)


if __name__ == "__main__":
    main()
