"""Readings from platforms that measure jobs and hide their machines. Each attempt gets a machine of its own."""

from collections import defaultdict
from collections.abc import Sequence

from fleet.metrics import history
from fleet.metrics.columns import by_index, machine_frame
from fleet.metrics.frames import Frames
from fleet.models import ChangeCounter, Machine, Series
from fleet.polling.stores import Poll, Writer
from fleet.providers.readings import JobMetrics, JobReading
from fleet.providers.text import clean
from fleet.rows import chunks
from jobs.gpu_use.links import Holder, Link, Share
from jobs.gpu_use.summary import add_one, sum_up
from jobs.gpu_use.tally import Tally
from jobs.models import Attempt, GpuUse

NO_SITE = ""  # so that such a machine is never taken for a node
SHORTEST_GAP = 180


def own_series(attempt: Attempt) -> Series | None:
    return Series.objects.filter(machine__site=NO_SITE, machine__key=f"attempt-{attempt.pk}").first()


def prepare_readings(poll: Poll, metrics: JobMetrics) -> Writer:
    by_id = defaultdict(list)
    for reading in sorted(metrics.readings, key=lambda reading: reading.at):
        by_id[clean(reading.native_id)].append(reading)
    max_gap = max(SHORTEST_GAP, 2.5 * poll.feed.interval)

    def write() -> None:
        written = False
        for ids in chunks(list(by_id)):
            begun = Attempt.objects.filter(
                job__provider=poll.provider, job__native_id__in=ids, started_at__isnull=False
            )
            for attempt in begun.select_related("job"):
                written |= _store(attempt, by_id[attempt.job.native_id], max_gap)
        if written:
            ChangeCounter.bump("metrics")

    return write


def _store(attempt: Attempt, readings: Sequence[JobReading], max_gap: float) -> bool:
    assert attempt.started_at
    during = [item for item in readings if attempt.started_at <= item.at <= (attempt.ended_at or item.at)]
    if not during:
        return False
    machine, _ = Machine.objects.get_or_create(site=NO_SITE, key=f"attempt-{attempt.pk}", defaults={"name": "the job"})
    new = [item for item in during if machine.host_at is None or item.at > machine.host_at]
    if not new:
        return False
    machine.host_at = new[-1].at
    machine.save(update_fields=["host_at"])
    frames: Frames = {int(item.at.timestamp()): machine_frame(item.gpus, item.host) for item in new}
    history.record({Series.objects.get_or_create(machine=machine)[0]: frames})
    use = GpuUse.objects.filter(attempt=attempt).first() or GpuUse(attempt=attempt)
    tallies = {tally.index: tally for tally in use.tallies}
    holder = Holder(attempt.pk, set(), False, attempt.started_at)
    for item in new:
        for index, card in by_index(item.gpus).items():
            tally = tallies.setdefault(index, Tally(node=machine.name, index=index, machine=machine.pk))
            add_one(tally, Share(holder, index, card, None, Link.PLATFORM), 1, item.at.timestamp(), max_gap)
    if tallies:
        sum_up(use, list(tallies.values()))
        use.save()
    return True
