"""The time and the peak memory of polling a Slurm cluster in which every job is running.

    .venv/bin/python -m benchmarks.largest_poll [--jobs 150000]

One worker makes the first poll over slurmrestd, and then one of the jobs and the quotas together. Another starts afresh
and polls twice through scontrol. They store in PostgreSQL. The simulated Slurm needs 12 kB of memory for each job.
"""

import argparse
import os
import tempfile
import time

from benchmarks import services
from benchmarks.job_poll import another_process, poll, start_worker
from benchmarks.simulated_slurm import SimulatedSlurm
from benchmarks.table import print_table

MOST_MB = 1000


def running_jobs():
    from django.db import connection

    from jobs.models import Job

    count = Job.objects.filter(state="running").count()
    connection.close()
    return count


def measure(jobs):
    with (
        services.postgres(max_wal_size="4GB") as postgres,
        SimulatedSlurm(jobs + jobs // 30, nodes=jobs // 3, running=1) as slurm,  # some end before each listing
        tempfile.TemporaryDirectory(prefix="gpudeck-bench-") as home,
    ):
        for settings, polls in (
            (slurm.settings, {"First poll ever": ["jobs"], "Next poll, with the quotas": ["jobs", "quotas"]}),
            (slurm.command_settings, {"After a restart, with scontrol": ["jobs"], "Next poll with scontrol": ["jobs"]}),
        ):
            with another_process(start_worker, (services.environment(home, postgres.url), settings)) as worker:
                pid = worker.submit(os.getpid).result()
                for name, feeds in polls.items():
                    began, before = time.monotonic(), slurm.requests().get("GET slurm/jobs", 0)
                    cpu = worker.submit(poll, *feeds).result()
                    seconds, mb = time.monotonic() - began, services.peak_mb(pid)
                    lists, running = slurm.requests()["GET slurm/jobs"] - before, worker.submit(running_jobs).result()
                    figures = f"{running:,}", f"{lists}", f"{seconds:.0f} s", f"{cpu:.1f} s", f"{mb:.0f} MB"
                    yield name, *figures, f"{MOST_MB:,} MB, one list", mb < MOST_MB and lists == 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", type=int, default=150_000)
    jobs = parser.parse_args().jobs
    if not 1_000 <= jobs <= 200_000:
        parser.error("give from 1,000 to 200,000 jobs.")
    print_table(("Running jobs", "Lists read", "Time", "CPU", "Peak memory so far"), list(measure(jobs)))


if __name__ == "__main__":
    main()
