"""Sixty hours at a site, with an owner for each case. Release 0.1.0 watched the first fifty, and stored usage/.

To store them again, export that release (`git archive a047363`), copy this file to its tests/releases, and run
`python -m tests.releases.usage_story FOLDER` there. So `Site` may use only what both releases have.
"""

import gzip
import json
import os
import re
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, date, datetime, timedelta
from importlib import import_module
from pathlib import Path
from unittest import mock

from dashboard.cli.startup import start_django
from fleet.providers.registry import kinds
from fleet.providers.reports import Holding, JobKind, JobReport, JobState
from tests.releases.make import KEY
from tests.standins.kubernetes import Kubernetes
from tests.support import fake_slurm as fake
from tests.support import kube_objects as make
from tests.support.scripted import Script, scripted_kind

START, UPGRADE = datetime(2026, 3, 30, tzinfo=UTC), 50
DAYS = date(2026, 3, 1), date(2026, 4, 30)
SCRIPTED = {"cloud": "cloud", "hub": "hpc", "far-hub": "elsewhere", "desk": "desk", "smi": "hpc"}  # with their sites
FIGURES = "gpu_hours cost jobs requeued never_started untimed wait_p50_seconds used_gpu_hours energy_kwh"


def at(hour):
    return None if hour is None else START + timedelta(hours=hour)


def epoch(hour):
    return int(at(hour).timestamp())


def slurm_run(server, now, number, owner, start, end, *, queued=None, then="COMPLETED", live=(), past=(), **more):
    """Two GPUs of gpu01, unless `live` and `past` say otherwise."""
    queued, gpus = start if queued is None else queued, more.pop("gpus", 2)
    if now >= end:
        tres = {"allocated": [{"type": "gres", "name": "gpu", "count": gpus}]}
        times = {"submitted": epoch(queued), "start": epoch(start), "end": epoch(end)}
        server.history.append(fake.past_job(number, then, user=owner, tres=tres, **times) | dict(past))
        server.history[-1]["time"] |= more
    elif now >= queued and live is not None:
        state = "RUNNING" if now >= start else "PENDING"
        times = {"submit_time": epoch(queued), "start_time": epoch(start) * (now >= start), "end_time": 0}
        times = {name: fake.boxed(value) for name, value in times.items()}
        server.jobs.append(fake.job(number, state, gpus=gpus, limit=9000, user_name=owner, **times) | dict(live))


def on_slurm(server, now):
    def run(*arguments, **more):
        slurm_run(server, now, *arguments, **more)

    def suspension(since, until, start):
        if now < since:
            return {}
        switched = {"suspend_time": fake.boxed(epoch(since if now < until else until))}
        switched["pre_sus_time"] = fake.boxed(3600 * (since - start))
        return switched | ({"job_state": ["SUSPENDED"]} if now < until else {})

    server.nodes = [fake.node("gpu01"), fake.node("gpu02"), fake.node("gpu03")]
    server.nodes += [fake.node("swap", gres=f"gpu:{'a100' if now < 40 else 'h100'}:4")]
    server.nodes += [fake.node("mig", gres="gpu:1g.10gb:7", used="gpu:1g.10gb:0(IDX:N/A)")]
    run(1, "pruned", 1, 3, queued=0.5)
    run(2, "plain", 22, 26, queued=21)
    run(3, "swapped", 20, 32, live=None, past={"nodes": "swap"})
    sliced = {"allocated": [{"type": "gres", "name": name, "count": 1} for name in ("gpu", "gpu:1g.10gb")]}
    run(4, "sliced", 20, 27, live=None, past={"nodes": "mig", "tres": sliced})
    run(5, "held", 25 + 1 / 60, 27 + 1 / 60, queued=20, eligible=epoch(25))
    run(6, "requeued", 20, 22, then="REQUEUED", past={"restart_cnt": 0})
    run(6, "requeued", 24, 27, queued=22, live={"restart_cnt": 1}, past={"restart_cnt": 1})
    run(7, "suspended", 20, 30, live=suspension(22, 26, 20), suspended=4 * 3600)
    for number, owner, start, resized, end in ((8, "shrunk", 20, 22, 32), (9, "live-shrunk", 40, 45, 56)):
        live = fake.on_nodes(3 if now < resized else 1) | {"resize_time": fake.boxed(epoch(resized) * (now >= resized))}
        run(number, owner, start, resized, then="RESIZING", gpus=6, live=None, past={"nodes": "gpu[01-03]"})
        run(number, owner, resized if now >= end else start, end, live=live)
    run(10, "overlapping", 20, 22, then="RESIZING", gpus=6, live=None, past={"nodes": "gpu[01-03]"})
    run(10, "overlapping", 22, 32, live=None)
    run(11, "live", 45, 56, queued=44)
    run(12, "live-suspended", 40, 56, live=suspension(45, 52, 40), suspended=7 * 3600)
    run(13, "live-waiting", 52, 56, queued=45)
    tasks = {"array_job_id": fake.boxed(14), "array_task_id": fake.boxed(None), "array_task_string": "1-5"}
    run(14, "live-array", 99, 100, queued=45, live=tasks)
    run(15, "notebook", 20, 24, gpus=1, live={"account": "jupyterhub"}, past={"account": "jupyterhub"})
    run(16, "far-notebook", 20, 24, gpus=1)
    run(17, "live-notebook", 45, 56, gpus=1, live={"account": "jupyterhub"}, past={"account": "jupyterhub"})
    run(18, "live-far-notebook", 45, 56, gpus=1)
    if now >= 21:  # it has ended, but its record is dated a day ahead
        slurm_run(server, 45, 19, "misdated", 20, 45)


def on_twins(server, now, name):
    for number, start, end in ((101, 1, 2), (102, 20, 21), (103, 21, 22), (104, 22, 32), (105, 45, 56)):
        slurm_run(server, now, number, name, start, end)


def on_kubernetes(server, now):
    def age(hour):
        return (make.NOW - at(hour)).total_seconds()

    def run(name, start):
        job = make.job(name, 2, age=age(start), user=name)
        job["metadata"]["uid"] = name
        job["spec"]["selector"]["matchLabels"] = job["spec"]["template"]["metadata"]["labels"] = {"job-name": name}
        server.jobs += [job] * (now >= start)
        return job

    def pod(job, suffix, start, gone, **more):
        made = make.pod_of(job, suffix, age=age(start), **more)
        made["metadata"]["uid"] = made["metadata"]["name"]
        server.pods += [made] * (start <= now < gone)
        return made

    server.jobs, server.pods, server.events = [], [], []
    # One loses its pod in sight of the polls, and one while there are none.
    for name, start, gone, failed in (("podless", 20, 22, 30), ("podless-unseen", 30, 33, 39)):
        pod(job := run(name, start), "a", start, gone)
        if now >= failed:
            job["status"]["conditions"] = [make.condition("Failed", age=age(failed), reason="DeadlineExceeded")]
    pod(job := run("live-preempted", 40), "a", 40, 45)
    job["spec"]["suspend"] = 45 <= now < 52
    plain, sliced, slices = run("live-pod", 45), run("live-sliced", 42), "nvidia.com/mig-1g.10gb"
    sliced["spec"]["template"]["spec"]["containers"] = [make.container({slices: "1"})]
    server.nodes[1:] = [make.node("gpu02", {slices: "7"}, {"gpu.product": "NVIDIA-A100-SXM4-80GB", "gpu.count": "1"})]
    pods = pod(job, "b", 52, 99), pod(plain, "a", 45, 99), pod(sliced, "a", 42, 99, node="gpu02")
    for its_job, its_pod in zip((job, plain, sliced), pods, strict=True):
        if now >= 56:
            make.finish(its_pod, 0, age(56))
            its_job["status"]["conditions"] = [make.condition("Complete", age=age(56))]


def on_scripts(scripts, now):
    def run(provider, name, owner, start, end, until=99, **more):
        """It is listed as ended from its end `until` then."""
        if start <= now < until:
            state, times = JobState.SUCCEEDED if now >= end else JobState.RUNNING, {"submitted_at": at(start)}
            times |= {"started_at": at(start), "ended_at": at(end) if now >= end else None}
            report = JobReport(native_id=name, owner=owner, state=state, **{"gpus": 1} | times | more)
            scripts[provider].jobs.append(report)

    def process(provider, pid, owner, start, end, node, index=0):
        holdings = (Holding(node, 1, index, "a100"),)
        run(provider, f"{node}:{pid}", owner, start, end, kind=JobKind.PROCESS, holdings=holdings, gpu_model="a100")

    run("cloud", "c1", "paid", 22, 26, gpu_model="H100", cost=10 if now >= 26 else 1, currency="USD")
    run("cloud", "c2", "pruned-paid", 1, 3, 4, gpu_model="H100", cost=5, currency="USD")
    run("cloud", "c3", "imported-again", 1, 3, 4 if now < 45 else 99, gpu_model="h100")
    run("cloud", "c4", "live-paid", 45, 56, gpu_model="H100", cost=min(now, 56) - 45, currency="USD")
    run("cloud", "c5", "live-resized", 40, 56, gpu_model="h100", gpus=1 if now < 45 else 3)
    run("cloud", "c6", "live-grown", 40, 56, gpu_model="h100", gpus=1 if now < UPGRADE else 3)
    run("cloud", "c9", "live-unseen", 40, 56, gpu_model="h100")
    away = scripts["cloud"].outcomes = [scripts["cloud"].jobs.pop()] if UPGRADE <= now < 52 else []
    for report in away:
        report.listed = False
    run("cloud", "c7", "no-gpu", 20, 22, gpus=0)
    run("cloud", "c8", "unknown-size", 20, 22, gpus=None)
    run("hub", "gap/", "outage", 31, 41, kind=JobKind.SERVER)  # it stopped and started between 32 and 40
    for hub, owner, number, start, end in (
        ("hub", "notebook", "15", 20, 24),
        ("far-hub", "far-notebook", "16", 20, 24),
        ("hub", "live-notebook", "17", 45, 56),
        ("far-hub", "live-far-notebook", "18", 45, 56),
    ):
        run(hub, f"{owner}/", owner, start, end, 30 if end < 30 else 99, **server(number, "speech"))
    run("hub", "notebook/", "notebook", 30, 32, **server("none", "robotics"))
    for pid in range(4):
        process("desk", pid, "sharing", 20, 22, "desk01")
    process("desk", 5, "live-sharing", 40, 56, "desk01", 1)
    process("desk", 6, "live-sharing", 45, 56, "desk01", 1)
    process("smi", 7, "inside", 22, 26, "gpu01")
    process("smi", 8, "beside", 10, 12, "gpu02")
    process("smi", 9, "live-inside", 45, 56, "gpu01")


def server(runs_as, project):
    return {"kind": JobKind.SERVER, "runs_as": (runs_as,), "project": project}


class Site:
    def __init__(self, stack):
        self.now = 0
        self.servers = {
            name: stack.enter_context(closing(fake.FakeSlurm())) for name in ("hpc", "twice", "again", "moved")
        }
        self.servers["k8s"] = stack.enter_context(closing(Kubernetes()))
        self.other = stack.enter_context(closing(fake.FakeSlurm()))  # where the cluster "moved" goes
        self.scripts = {name: Script() for name in SCRIPTED}
        by_interval = dict(enumerate(self.scripts.values(), 100))
        for patch in (
            mock.patch.dict(kinds(), scripted=scripted_kind(by_interval)),
            mock.patch("django.utils.timezone.now", lambda: at(self.now)),
            mock.patch("time.time", lambda: epoch(self.now)),
        ):
            stack.enter_context(patch)
        clock = type("Clock", (datetime,), {"now": lambda zone: at(self.now), "fromisoformat": datetime.fromisoformat})
        for name, module in list(sys.modules.items()):
            if name.startswith("fleet.providers.kubernetes") and getattr(module, "datetime", None) is datetime:
                stack.enter_context(mock.patch.object(module, "datetime", clock))

    def go_to(self, hour):
        self.now = hour
        for item in (*self.servers.values(), *self.scripts.values()):
            item.jobs, item.history = [], []
        on_slurm(self.servers["hpc"], hour)
        for name in ("twice", "again", "moved"):
            on_twins(self.servers[name], hour, name)
        on_kubernetes(self.servers["k8s"], hour)
        on_scripts(self.scripts, hour)

    def poll(self, *hours):
        from fleet.models import Feed
        from fleet.polling import engine

        for hour in hours:
            self.go_to(hour)
            for name in ("nodes", "jobs", "history"):
                for feed in Feed.objects.filter(name=name, provider__archived_at=None):
                    engine.poll(feed.pk, force=True)
            assert list(Feed.objects.filter(failures__gt=0).values_list("provider__name", "name", "error")) == []


@contextmanager
def site():
    with ExitStack() as stack:
        yield Site(stack)


def figures(reports, selection, *more):
    groupings = ("owner", "project", "provider", "model", "day", "month")
    lines = reports.report(selection(*DAYS), *groupings).lines
    found = {
        by: {line.key: {name: getattr(line, name) for name in (*FIGURES.split(), *more)} for line in lines[by]}
        for by in groupings
    }
    return json.loads(json.dumps(found), parse_float=lambda text: round(float(text), 3))


def watch_with_release_0_1_0(site):
    from fleet.models import Provider
    from jobs.models import Attempt, GpuUse, Job
    from jobs.usage import ledger
    from jobs.usage.models import Price
    from tests.releases.sample import _provider
    from tests.support.readings import card, store_readings

    def add(name, server):
        _provider(name, "slurm", site.servers[server].settings(history_days=5))

    def readings(owner, hours):
        summary = {"node": "", "index": 0, "machine": 0, "seconds": 3600 * hours, "util_seconds": 180_000 * hours}
        GpuUse.objects.create(
            attempt=Attempt.objects.get(job__owner=owner), gpus=[summary | {"energy_wh": 300 * hours}]
        )

    for name in ("hpc", "twice", "again", "moved"):
        add(name, name)
    add("twice-2", "twice")
    _provider("k8s", "kubernetes", site.servers["k8s"].settings(same_usernames=True, history_days=3650))
    for interval, (name, where) in enumerate(SCRIPTED.items(), 100):
        _provider(name, "scripted", {"interval": interval, "site": where})
    cards = {"gpu01": [card(0)], "gpu02": [card(0)]}
    store_readings(Provider.objects.get(name="smi"), cards, at(0))
    for model, price in (("a100", 2), ("h100", 6), ("1g.10gb", 0.5), ("NVIDIA-A100-SXM4-80GB MIG", 0.5)):
        Price.objects.create(model=model, per_hour=price, currency="EUR")
    # A poll comes just before each change too, as with the usual interval.
    just = 1 / 3600
    site.poll(0, 1, 2, 3, 4, 10, 12, 20, 21, 22 - just, 22, 24, 25, 26 - just, 26, 27, 30)
    for name in ("again", "moved"):
        import_module("fleet.configuration").set_archived(Provider.objects.get(name=name), True)
    site.servers["moved"] = site.other
    site.poll(31, 32)
    add("again-2", "again")
    add("moved-2", "moved")
    site.poll(40)
    with mock.patch("django.conf.settings.RETENTION_DAYS", 1.3):
        import_module("dashboard.retention").prune()
    site.poll(41, 45 - just, 45, UPGRADE - just, UPGRADE)
    readings("paid", 4)
    readings("live-paid", 5)
    later = Attempt.objects.get(job__owner="overlapping")  # as data from before that release can have it
    later.pk, later.queued_at, later.started_at = None, at(22), at(22)
    later.save()
    ledger.record([later.job_id])
    assert not Job.objects.filter(owner__startswith="pruned").exists()


def store(home, folder):
    os.environ["GPUDECK_HOME"] = str(home)
    (home / "encryption.key").write_text(KEY)
    start_django()
    from django.db import connection

    from dashboard.ops.backup.save import save

    with site() as it:
        watch_with_release_0_1_0(it)
        found = figures(import_module("jobs.usage.report"), import_module("jobs.usage.selection").Selection)
        save(folder / "gpudeck.backup", with_key=True)
    (folder / "gpudeck.backup").chmod(0o644)
    connection.cursor().execute("VACUUM INTO %s", [str(home / "stored")])
    (folder / "gpudeck.sqlite3.gz").write_bytes(gzip.compress((home / "stored").read_bytes(), mtime=0))
    text = re.sub(r'("[^"]*": \{"gpu_hours")', r"\n \1", json.dumps(found))  # a line for each line
    (folder / "reports.json").write_text(text.replace(" \n", "\n") + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        store(Path(scratch), Path(sys.argv[1]))
