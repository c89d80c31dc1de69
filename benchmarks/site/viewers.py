"""People and walls with a page open, and the marked changes that they watch for."""

import asyncio
import gzip
import re
import time
from datetime import timedelta
from functools import lru_cache
from typing import NamedTuple

from benchmarks.simulated_slurm.records import PEOPLE

EVERY = 1.5  # seconds, as in the browser
TIMEOUT = 15
WALL_EVERY, OPERATOR_EVERY = 10, 7
# Each view with the marks that it shows: on a job, on a GPU model, or in a node's reason.
VIEWS = (
    ("/", "job model"),
    ("/jobs/", "job"),
    ("/jobs/?mine=1", "job"),
    ("/", "job model"),
    ("/jobs/?state=running", "job"),
    ("/nodes/", "model"),
    ("/jobs/{job}/", "job"),
    ("/", "job model"),
    ("/jobs/", "job"),
    ("/nodes/{node}/", "reason"),
    ("/find/", "model"),
)
PERSONAL = ("/", "/jobs/?mine=1")


class Sample(NamedTuple):
    began: float
    ms: float
    status: int  # 0 for no answer


class Viewer:
    """One kept connection, spoken by hand: the client shares the cores with what it measures."""

    def __init__(self, path, marks, cookie="", *, owner=None, job=None, node=None):
        """A wall has no cookie."""
        self.path, self.marks, self.cookie = path, marks.split(), cookie
        self.owner, self.job, self.node = owner, job, node
        self.samples, self.arrivals = [], {}  # by the number of a change: when the page first showed all of it

    async def watch(self, port, delay):
        await asyncio.sleep(delay)
        link, version, opened = None, "", time.monotonic()
        while True:
            began = time.monotonic()
            try:
                async with asyncio.timeout(TIMEOUT):
                    link = link or await asyncio.open_connection("127.0.0.1", port)
                    status, version = await self._ask(*link, version)
            except (OSError, EOFError):
                link, status = link and link[1].close(), 0
            now = time.monotonic()
            self.samples.append(Sample(began, 1000 * (now - began), status))
            # A page's timer skips its turns while a request is under way. A wall's starts after each reply.
            await asyncio.sleep(EVERY - (now - opened) % EVERY if self.cookie else EVERY)

    async def _ask(self, reader, writer, version):
        name = "Live" if self.cookie else "Wall"
        lines = [f"GET {self.path} HTTP/1.1", "Host: 127.0.0.1", "Accept-Encoding: gzip", f"Cookie: {self.cookie}"]
        if version:
            lines += [f"X-{name}-Version: {version}", *["HX-Request: true"] * bool(self.cookie)]
        writer.write("\r\n".join([*lines, "", ""]).encode())
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        length = re.search(r"content-length: (\d+)", head)
        body = await reader.readexactly(int(length[1])) if length else b""
        if body:
            shown = _marks_in(body)
            for number in range(len(self.arrivals), min((shown.get(mark, -1) for mark in self.marks), default=-1) + 1):
                self.arrivals[number] = time.monotonic()
        told = re.search(r"-version: (\S+)", head) or re.search(r'data-version="([^"]+)"', body.decode(errors="ignore"))
        return int(head[9:12]), told[1] if told else version


@lru_cache(maxsize=32)
def _marks_in(body):
    html = gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body
    found = sorted((int(number), kind.decode()) for kind, number in re.findall(rb"mark(job|model|reason)(\d+)", html))
    return {kind: number for number, kind in found}


def crowd(size):
    """The first 400 have about 50 live jobs each, and the rest none. Each job's or node's page is of another."""
    from benchmarks.site.seeding import signed_in
    from dashboard.wall.models import Display
    from fleet.models import Node
    from jobs.models import Job

    jobs = iter(Job.objects.filter(state="running").order_by("pk").values_list("pk", flat=True))
    nodes = iter(Node.objects.current().order_by("pk").values_list("pk", flat=True))
    for number in range(size):
        if number % WALL_EVERY == 0:
            yield Viewer(Display.add(f"wall {number}"), "model")
            continue
        view, marks = VIEWS[number % len(VIEWS)]
        name = f"user{number:03}"
        if view in PERSONAL and number >= PEOPLE:
            marks = marks.replace("job", "")
        watched = {"job": next(jobs) if "{job}" in view else None, "node": next(nodes) if "{node}" in view else None}
        cookie = signed_in(name, "researcher" if number % OPERATOR_EVERY else "operator")
        yield Viewer(view.format(**watched), marks, cookie, owner=name if view in PERSONAL else None, **watched)


def commit_change(number, viewers):
    """Changes something on every open page, in one transaction, as a poll would. Returns when it was committed."""
    from django.db import transaction
    from django.utils import timezone

    from fleet.models import ChangeCounter, Node, Provider
    from jobs.models import Job

    newest = dict(Job.objects.filter(state="running").order_by("started_at", "pk").values_list("owner", "pk"))
    for viewer in viewers:
        viewer.job = newest.get(viewer.owner, viewer.job)
    model, now = f"markmodel{number}", timezone.now()
    slots = {"gpus": [{"index": index, "model": model, "state": "free"} for index in range(8)], "observed_at": now}
    extra = {"sort_name": "0", "state": "idle", "gpus_total": 8, "gpus_free": 8, "gpus_allocated": 0, **slots}
    with transaction.atomic():
        scheduler = Provider.objects.get(name="hpc")
        scheduler.lock()
        jobs = Job.objects.filter(pk__in=[viewer.job for viewer in viewers])
        jobs.update(name=f"markjob{number}", observed_at=now, submitted_at=now + timedelta(days=1))  # to lead lists
        Node.objects.filter(pk__in=[viewer.node for viewer in viewers]).update(reason=f"markreason{number}")
        Node.objects.update_or_create(provider=scheduler, name="0-marked", defaults=extra)
        ChangeCounter.bump("jobs")
        ChangeCounter.bump("nodes")
    return time.monotonic()


def overwritten(number, viewers):
    """Those whose one marked job or node a poll has written since, so that the change may never reach them."""
    from fleet.models import Node
    from jobs.models import Job

    jobs = set(Job.objects.filter(name=f"markjob{number}", ended_at=None).values_list("pk", flat=True))
    nodes = set(Node.objects.filter(reason=f"markreason{number}").values_list("pk", flat=True))
    return {viewer for viewer in viewers if viewer.job not in {None, *jobs} or viewer.node not in {None, *nodes}}
