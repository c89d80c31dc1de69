"""Debian's Prometheus on the same targets."""

import contextlib
import json
import shutil
import signal
import tempfile
import time
from pathlib import Path

import httpx

from benchmarks import services
from benchmarks.cycle.targets import THEIR_INTERVAL, node_name

WARM_UP, CYCLES = 2, 4


def measure(port, nodes, pages):
    """Its CPU seconds for one round of the targets, and its peak memory. `pages` counts what it has fetched."""
    with _running(port, nodes) as (pid, address):
        cpu_before, pages_before = _after(WARM_UP * nodes, pid, pages)
        cpu_after, pages_after = _after((WARM_UP + CYCLES) * nodes, pid, pages)
        peak = services.peak_mb(pid)
        query = {"query": "sum(max_over_time(up[1m]))"}
        reply = httpx.get(f"http://{address}/api/v1/query", params=query, timeout=60, trust_env=False)
        if float(reply.json()["data"]["result"][0]["value"][1]) != nodes:
            raise RuntimeError("Prometheus did not read every target.")
    return (cpu_after - cpu_before) / (pages_after - pages_before) * nodes, peak


def _after(count, pid, pages):
    deadline = time.monotonic() + 20 * THEIR_INTERVAL
    while pages.value < count:
        if time.monotonic() > deadline:
            raise RuntimeError("Prometheus is not scraping the targets.")
        time.sleep(0.05)
    return services.cpu_seconds(pid), pages.value


@contextlib.contextmanager
def _running(port, nodes):
    if not shutil.which("prometheus"):
        raise SystemExit("This benchmark needs Debian's prometheus package.")
    targets = [
        {"targets": [f"127.0.0.1:{port}"], "labels": {"__metrics_path__": f"/{name}/dcgm/metrics", "instance": name}}
        for name in map(node_name, range(nodes))
    ]
    job = {"job_name": "gpus", "scrape_interval": f"{THEIR_INTERVAL}s", "static_configs": targets}
    address = f"127.0.0.1:{services.free_port()}"
    with tempfile.TemporaryDirectory(prefix="gpudeck-bench-") as folder:
        Path(folder, "config.yml").write_text(json.dumps({"scrape_configs": [job]}))
        options = ["--config.file=config.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
        with services.running(["prometheus", *options], signal.SIGKILL, cwd=folder) as process:
            yield process.pid, address
