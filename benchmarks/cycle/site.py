"""The scheduler's side of the site, and the check of what the cycles stored. Needs Django."""

import math
import random
from datetime import UTC, datetime

from django.db import transaction
from django.utils import timezone

from benchmarks.cycle.targets import GPUS, GPUS_PER_JOB, INTERVAL, card_of, job_on, node_name
from fleet import config
from fleet.metrics import history
from fleet.metrics.frames import GpuColumn, machine_frame
from fleet.models import Fault, Feed, Machine, Node, Provider, Series
from fleet.polling.engine import Poll, prepare_writer
from fleet.providers import reports
from fleet.providers.reports import GpuReading
from jobs.models import GpuUse

MODEL = "NVIDIA H100 80GB HBM3"


class Site:
    def __init__(self, nodes, port, start):
        """`start`: the epoch of cycle 0."""
        self.nodes, self.start, self.running = nodes, start, {}
        address = f"http://127.0.0.1:{port}"
        scheduler = {"url": address, "user": "gpudeck", "token": "unused", "interval": 3600}  # never asked
        targets = [f"{address}/gpu[0000-{nodes - 1:04}]/dcgm/metrics"]
        config.save_provider("hpc", config.adapter_for("slurm"), scheduler)
        config.save_provider("gpus", config.adapter_for("exporter"), {"targets": targets, "site": "hpc"})
        self.scheduler = Provider.objects.get(name="hpc")
        self.feed = Feed.objects.get(provider__name="gpus").pk
        gpus = tuple(reports.GpuReport(index, MODEL, reports.GpuState.ALLOCATED) for index in range(GPUS))
        state = reports.NodeState.ALLOCATED
        listed = [reports.NodeReport(name=node_name(number), state=state, gpus=gpus) for number in range(nodes)]
        self._store("nodes", reports.NodeListing(nodes=listed), 0)

    def _at(self, cycle):
        return datetime.fromtimestamp(self.start + cycle * INTERVAL, UTC)

    def _store(self, feed, report, cycle):
        provider = self.scheduler
        poll = Poll(provider, provider.feeds.get(name=feed), provider.offline_adapter(), self._at(cycle))
        write = prepare_writer(poll, report)
        with transaction.atomic():
            write()
        provider.feeds.update(succeeded_at=timezone.now())

    def schedule(self, cycle):
        """Stores the jobs that end and start at this cycle."""
        changed = []
        for number in range(self.nodes):
            for first in range(0, GPUS, GPUS_PER_JOB):
                job, since = job_on(number, first, cycle)
                before = self.running.get((number, first))
                if before and before.native_id == str(job):
                    continue
                if before:
                    before.state, before.ended_at = reports.JobState.SUCCEEDED, self._at(cycle)
                    changed.append(before)
                indices = range(first, first + GPUS_PER_JOB)
                self.running[number, first] = reports.JobReport(
                    native_id=str(job),
                    state=reports.JobState.RUNNING,
                    gpus=GPUS_PER_JOB,
                    holdings=tuple(reports.Holding(node_name(number), 1, index, MODEL) for index in indices),
                    submitted_at=self._at(since),
                    started_at=self._at(since),
                )
                changed.append(self.running[number, first])
        self._store("jobs", reports.JobListing(jobs=changed, complete=False), cycle)

    def add_past(self):
        """The hour so far, so that the chunks which the cycles add to are as full as they get."""
        chance = random.Random(1)
        cards = [card_of(0, 0, cycle) for cycle in range(1000)]
        readings = [GpuReading(util_pct=a, mem_used_mib=b, temp_c=c, power_w=d) for a, b, c, d in cards]
        frames = [machine_frame(chance.sample(readings, GPUS), None) for _ in range(1000)]
        times = range(self.start - self.start % 3600, self.start, INTERVAL)
        machines = Series.objects.filter(machine__isnull=False)
        history.record({series: {at: chance.choice(frames) for at in times} for series in machines})

    def problems(self, cycles):
        """What differs from the pages that were served, after that many cycles."""
        found = set()
        linked = Node.objects.current().filter(scheduled=True, machine__isnull=False).count()
        if (linked, Node.objects.current().count(), Fault.objects.count()) != (self.nodes, self.nodes, 0):
            found.add("nodes or faults")
        for machine in Machine.objects.select_related("series"):
            number = int(machine.key.removeprefix("gpu"))
            stored = [(card.util_pct, card.mem_used_mib, card.temp_c, card.power_w) for card in machine.cards]
            if stored != [card_of(number, index, cycles - 1) for index in range(GPUS)]:
                found.add("latest readings")
            series, end = machine.series, self.start + cycles * INTERVAL
            frames = history.read([series], history.RAW, self.start, end)[series.pk]
            stored = [[frames[at][GpuColumn.UTIL_PCT.of(index)] for index in range(GPUS)] for at in sorted(frames)]
            if stored != [[card_of(number, index, cycle)[0] for index in range(GPUS)] for cycle in range(cycles)]:
                found.add("history")
        uses = {use.attempt.job.native_id: use for use in GpuUse.objects.select_related("attempt__job")}
        for (number, first), job in self.running.items():
            measured = range(max(0, job_on(number, first, cycles - 1)[1]), cycles)
            summaries = uses[job.native_id].summaries if job.native_id in uses else []
            wanted = [(node_name(number), first + n, "label", len(measured)) for n in range(GPUS_PER_JOB)]
            if [
                (summary.node, summary.index, summary.link, summary.samples) for summary in summaries
            ] != wanted or not all(
                math.isclose(summary.peak_mem_mib, max(card_of(number, summary.index, cycle)[1] for cycle in measured))
                for summary in summaries
            ):
                found.add("job summaries")
        return sorted(found)
