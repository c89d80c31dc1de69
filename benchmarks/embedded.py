"""How soon `gpudeck up` is ready in embedded mode, and what it uses while nobody looks. Linux only.

    .venv/bin/python -m benchmarks.embedded [--gpus 160] [--site campus] [--seconds 60]

The fleet is the demo's: Slurm, Kubernetes, JupyterHub and exporters, with replies as bulky as real ones, polled at
the default intervals. Some server is nearly always starting, so its progress is polled every 2 s. `--site campus`
keeps only Slurm and its exporters. The simulator is not counted.

Ready means that /readyz shows beat and both workers alive. Memory is read after a visit to each main page, and after
the worker has learned to forecast each of Slurm's pools from 2,000 past jobs.
"""

import argparse
import compileall
import contextlib
import http.client
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import httpx

from benchmarks import services
from benchmarks.table import print_table
from dashboard.demo.simulation.hardware import Platform
from dashboard.demo.simulator import as_toml

GPUDECK = [sys.executable, "-m", "dashboard.cli.entry"]
PAGES = ("", "jobs/", "queue/", "servers/", "nodes/", "quotas/", "usage/", "alerts/", "actions/", "providers/")
PAST_JOBS = 2000
ADD_PAST = "from benchmarks.embedded import add_past; add_past()"
PASSWORD = "only-for-this-benchmark"
ROLES = {"web": "web server", "beat": "beat", "polls": "poll worker", "actions": "action worker"}


def wait_for(condition, what):
    deadline = time.monotonic() + services.START_WITHIN
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"Gave up waiting for {what}.")
        time.sleep(0.1)


def answers(port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as web:
        web.request("GET", "/readyz")
        return web.getresponse().status == 200
    return False


def family(pid, role="supervisor"):
    """The role of each process from this one down, by id."""
    words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    found = {pid: next((name for word, name in ROLES.items() if word in words), role)}
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in listing.read_text().split():
            found |= family(int(child), found[pid])
    return found


def pss_mb(pid):
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().partition("\nPss:")[2].split()[0]) * 1024 / 1e6


def by_role(processes, read):
    return {role: sum(read(pid) for pid in processes if processes[pid] == role) for role in processes.values()}


@contextlib.contextmanager
def up(port, environment):
    """Gives its process id, and the seconds and CPU seconds until it was ready."""
    began = time.monotonic()
    with services.running([*GPUDECK, "up", "--port", str(port)], env=environment) as process:
        wait_for(lambda: answers(port) or process.poll() is not None, "gpudeck up")
        if process.poll() is not None:
            raise SystemExit(f"gpudeck up ended with status {process.returncode}.")
        yield process.pid, (time.monotonic() - began, sum(map(services.cpu_seconds, family(process.pid))))


def add_providers(file, run, site=None):
    providers = tomllib.loads(file.read_text())["providers"]
    providers = {name: settings for name, settings in providers.items() if site in (None, settings["site"])}
    for settings in providers.values():
        del settings["interval"]  # the demo's are shorter, so that it looks alive
    file.write_text(as_toml(providers))
    run("apply", file)
    return len(providers)


def add_past():
    """The simulator keeps only a day. It runs in a process of its own, which shares no memory once it has ended."""
    import django

    django.setup()
    from django.utils import timezone

    from fleet.batches import in_batches
    from fleet.models import Provider
    from jobs.queue.models import StoredModel
    from jobs.queue.shared_pools import SharedPools
    from jobs.queue.snapshot import take_snapshot
    from jobs.sync.ingest import store_jobs
    from tests.jobs.queue.cluster import DAY, past_jobs

    now, provider = timezone.now(), Provider.objects.get(kind="slurm")
    pools = SharedPools(take_snapshot(provider)).all
    for seed, pool in enumerate(pools):
        where = {"partition": pool.key.partition, "gpu_model": pool.key.model}
        jobs = past_jobs(PAST_JOBS, pool.installed, now - 2 * DAY, sorted(pool.nodes), seed, **where)
        in_batches(jobs, lambda some: store_jobs(provider, some, now), provider.lock)
    models = StoredModel.objects.filter(provider=provider)
    models.update(due_at=now)
    wait_for(lambda: models.exclude(data=None).count() == len(pools), "the worker to learn")


def look_around(web):
    web.get("accounts/login/")
    token = next(value for name, value in web.cookies.items() if "csrf" in name)
    web.post("accounts/login/", data={"username": "admin", "password": PASSWORD, "csrfmiddlewaretoken": token})
    for page in PAGES:
        web.get(page).raise_for_status()


def all_fresh(web):
    return not any(item["stale"] or item["error"] for item in web.get("api/v1/providers").json()["items"])


def measure(folder, gpus, site, seconds):
    home, file, port = folder / "home", folder / "providers.toml", services.free_port()
    environment = services.environment(home)
    home.mkdir()
    (home / "started").touch()  # or a machine with a GPU would add itself

    def run(*arguments, stdin=""):
        command = [*GPUDECK, *arguments]
        return subprocess.run(command, env=environment, input=stdin, text=True, check=True, stdout=subprocess.PIPE)

    with services.running([*GPUDECK, "simulate", file, "--gpus", str(gpus), "--bulky"], env=environment):
        wait_for(lambda: file.exists() and file.stat().st_size, "the simulator")
        with up(port, environment) as (_, first_start):
            pass
        providers = add_providers(file, run, site)
        run("user", "add", "admin", "--role", "admin", "--password-stdin", stdin=PASSWORD)
        headers = {"Authorization": f"Bearer {run('token', 'add', 'admin').stdout.strip()}"}
        with contextlib.closing(sqlite3.connect(home / "gpudeck.sqlite3", isolation_level=None)) as database:
            database.execute("DELETE FROM ops_heartbeat")  # the first start's would pass for the next one's
        with (
            up(port, environment) as (pid, later_start),
            httpx.Client(base_url=f"http://127.0.0.1:{port}/", headers=headers, timeout=60, trust_env=False) as web,
        ):
            wait_for(lambda: all_fresh(web), "the first polls")
            if site in (None, Platform.SLURM.site):
                subprocess.run([sys.executable, "-c", ADD_PAST], env=environment, check=True)
            look_around(web)
            time.sleep(10)  # for the import of history to end
            processes = family(pid)
            before, began = by_role(processes, services.cpu_seconds), time.monotonic()
            time.sleep(seconds)
            after, took = by_role(processes, services.cpu_seconds), time.monotonic() - began
            memory = by_role(processes, pss_mb)
            gpus = sum(node["gpus_total"] or 0 for node in web.get("api/v1/nodes?limit=1000").json()["items"])
            if family(pid) != processes or not all_fresh(web):
                raise SystemExit("A process ended or a provider went stale, so the figures would mean nothing.")
    cpu = {role: 100 * (after[role] - before[role]) / took for role in after}
    print(f"{gpus} GPUs behind {providers} providers, on {os.cpu_count()} cores\n")
    print_table(
        ("Measured",),
        [
            ("Ready, in an empty home", "{:.1f} s ({:.1f} CPU s)".format(*first_start), "5 s", first_start[0] <= 5),
            ("Ready, at a later start", "{:.1f} s ({:.1f} CPU s)".format(*later_start), "5 s", later_start[0] <= 5),
            ("Memory (PSS)", f"{sum(memory.values()):.0f} MB", "400 MB", sum(memory.values()) <= 400),
            ("CPU while nobody looks", f"{sum(cpu.values()):.1f}% of a core", "under 3%", sum(cpu.values()) < 3),
            *((f"Of those, the {role}", f"{memory[role]:.0f} MB, {cpu[role]:.1f}%", "", None) for role in cpu),
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gpus", type=int, default=160)
    parser.add_argument("--site", choices=sorted({platform.site for platform in Platform}), help="default: all")
    parser.add_argument("--seconds", type=int, default=60, help="of idling; a minute holds every feed at least once")
    size = parser.parse_args()
    for package in ("dashboard", "fleet", "jobs"):  # as an installer does
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    with tempfile.TemporaryDirectory(prefix="gpudeck-bench-") as folder:
        measure(Path(folder), size.gpus, size.site, size.seconds)


if __name__ == "__main__":
    main()
