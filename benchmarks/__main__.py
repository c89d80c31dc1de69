"""Runs the benchmarks behind docs/performance.md, one after the other: `python -m benchmarks [NAME...]`."""

import subprocess
import sys
import tempfile
import time

RUNS = {
    "pages": ["pages --size medium --save {saved}", "pages --size large --compare {saved}"],
    "projects": ["project_pages"],
    "calendar": ["calendar_page"],
    "sweep": ["sweep_page"],
    "usage": ["usage_report --size large"],
    "demand": ["demand --size large"],
    "capacity": ["capacity --size large"],
    "reliability": ["reliability_report --size large"],
    "load": ["load --size large", "load --size large --viewers 1000"],
    "poll": ["job_poll"],
    "largest": ["largest_poll"],
    "imports": ["large_polls", "large_polls --embedded"],
    "metrics": ["metrics_cycle"],
    "queue": ["queue_outlook"],
    "forecast": ["forecast"],
    "replay": ["replay", "replay_speed --size large", "replay_speed --size large --embedded"],
    "suspects": ["suspects", "suspects.review"],
    "medium": [
        "pages --size medium --embedded",
        "usage_report --size medium --embedded",
        "reliability_report --size medium --embedded",
    ],
    "embedded": ["embedded --site campus", "embedded"],
    "commands": ["command_start"],
    "demo": ["demo_start"],
}


def main(names):
    if unknown := [name for name in names if name not in RUNS]:
        sys.exit(f"There is no benchmark {unknown[0]}. There are: {', '.join(RUNS)}.")
    broken = []
    with tempfile.NamedTemporaryFile() as saved:
        for run in (run for name in names or RUNS for run in RUNS[name]):
            print(f"\n## {run.replace('{saved}', 'FILE')}\n", flush=True)
            module, *options = (word.format(saved=saved.name) for word in run.split())
            began = time.monotonic()
            if subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *options]).returncode:
                broken.append(module)
            print(f"\nThat took {time.monotonic() - began:.0f} s.", flush=True)
    if broken:
        sys.exit(f"These did not finish: {', '.join(broken)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
