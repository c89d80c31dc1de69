"""How long the terminal commands take from launch to their first request, against a server that refuses it.

.venv/bin/python -m benchmarks.command_start [RUNS]
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.table import print_table
from tests.support.loopback import LoopbackServer, send

TARGET_SECONDS = 0.5
LINES = ("free", "jobs", "stop 1", "extend 1 --by 5", "rerun 1", "report trainer_log.jsonl --job 1")


def once(line, folder):
    """Seconds to the request, and the CPU seconds of the whole run, which other load on the machine changes less."""
    arrivals = []

    def refuse(request):
        arrivals.append(time.monotonic())
        send(request, 403, {"detail": "No."})

    with closing(LoopbackServer(refuse)) as server:
        env = os.environ | {"GPUDECK_URL": server.url, "GPUDECK_TOKEN": "gpd_x"}
        command = [Path(sys.executable).with_name("gpudeck"), *line.split()]
        before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
        subprocess.run(command, env=env, cwd=folder, capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return arrivals[0] - began, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main(runs=9):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trainer_log.jsonl").write_text('{"current_steps": 1, "total_steps": 9, "loss": 1}\n')
        for line in LINES:
            wall, cpu = map(statistics.median, zip(*(once(line, folder) for _ in range(runs)), strict=True))
            rows.append(
                (line.split()[0], f"{wall:.2f} s", f"{cpu:.2f} s", f"{TARGET_SECONDS} s", wall < TARGET_SECONDS)
            )
    print_table(("To the first request, median", "CPU"), rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
