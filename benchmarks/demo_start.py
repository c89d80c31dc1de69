"""How long `gpudeck up --demo` takes to show its fleet, and to have its whole history.

.venv/bin/python -m benchmarks.demo_start [RUNS [GPUS]]
"""

import os
import re
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx

from benchmarks.table import print_table
from dashboard.demo.simulation.hardware import DEFAULT_GPUS
from tests.support.demo import Demo
from tests.support.tools import wait_for

TARGET_SECONDS = 15
STAGES = ("The address is printed", "The wall shows every GPU", "The history is complete")


def cpu_seconds(pid):
    """Of the process and all below it, living or ended. Other load on the machine changes this less."""
    process = Path(f"/proc/{pid}")
    try:
        ticks = sum(map(int, (process / "stat").read_text().rpartition(")")[2].split()[11:15]))
        children = (process / f"task/{pid}/children").read_text().split()
    except OSError:
        return 0
    return ticks / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, children))


def shown_gpus(wall):
    """Those whose state the legend of its grid knows."""
    counts = re.findall(r"</i>([\d,]+) (?:free|in use|unavailable)</li>", wall)
    return sum(int(count.replace(",", "")) for count in counts)


def once(gpus):
    """For each stage, the seconds since the launch, and the CPU seconds so far."""
    with tempfile.TemporaryDirectory() as folder, closing(Demo(folder)) as demo, httpx.Client(trust_env=False) as web:

        def so_far():
            return time.monotonic() - began, cpu_seconds(demo.process.pid)

        def shows_fleet():
            time.sleep(0.15)  # drawing the wall competes with what is measured
            return shown_gpus(web.get(demo.url + demo.wall, timeout=60).text) == gpus

        began = time.monotonic()
        demo.up("--demo-gpus", str(gpus))
        stages = [so_far()]
        wait_for(shows_fleet, "the fleet", 600)
        stages.append(so_far())
        demo.wait_for_history()
        return [*stages, so_far()]


def main(runs=3, gpus=DEFAULT_GPUS):
    rows = []
    for name, stage in zip(STAGES, zip(*(once(gpus) for _ in range(runs)), strict=True), strict=True):
        wall, cpu = map(statistics.median, zip(*stage, strict=True))
        rows.append((name, f"{wall:.1f} s", f"{cpu:.1f} s", f"{TARGET_SECONDS} s", wall < TARGET_SECONDS))
    print_table(("Since the launch, median", "CPU of all its processes"), rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
