"""Adding each poll's readings to the running summary of the attempts that hold the GPUs.

A platform that measures jobs and hides its machines gets a machine of its own for each attempt.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
from django.db.models import Q, QuerySet, TextField
from django.db.models.functions import Cast
from django.utils import timezone

from fleet.batches import work_off
from fleet.db import CHUNK, chunks, rewrite, save_all
from fleet.gpus import by_index, open_faults
from fleet.metrics import history
from fleet.metrics.frames import Frames, machine_frame, mean
from fleet.metrics.health import SLOWDOWN_BITS
from fleet.models import ChangeCounter, Feed, Machine, Node, Provider, Series
from fleet.polling.engine import Poll, Writer
from fleet.polling.freshness import current_providers
from fleet.providers.reports import JobKind, JobMetrics, JobReading, JobState
from fleet.providers.utils.text import clean
from fleet.sites import mark_labelled
from jobs.efficiency.attribution import Holder, Link, Share, labelled_cards, shares
from jobs.filters import copies
from jobs.models import IDLE_BELOW, START_SLACK, Allocation, Attempt, GpuSummary, GpuUse, Job
from jobs.usage import ledger

Holders = dict[tuple[int, str], dict[int, Holder]]  # by provider and node, then by attempt
Labelled = dict[int, list[list[int | None]]]  # by node


_SUMMED = ("gpus", "read_until", "util", "idle_gpus", "idle_streak_seconds", "spark", "lapsed")
_summaries_decoder = msgspec.json.Decoder(list[GpuSummary])

NO_SITE = ""  # of an attempt's own machine, so that it is never taken for a node
SHORTEST_GAP = 180  # seconds between a platform's readings that never count as a gap


class Reading(msgspec.Struct, gc=False):
    node: str
    machine: int
    at: float
    share: Share
    sharing: int  # how many holders divide the card's power


def add_readings(poll: Poll, machines: Sequence[Machine], max_gap: float, **signal: Any) -> None:
    if not machines:
        return
    site, by_id = poll.provider.site, {machine.pk: machine for machine in machines}
    holders = _holders(_held(site, poll.feed))
    held = {attempt_id for here in holders.values() for attempt_id in here}
    readings, labelled = _readings(site, by_id, holders)
    relabelled = _changed_labels(site, by_id, labelled)

    def add_some(ids: Sequence[int]) -> None:
        own = {attempt_id: readings[attempt_id] for attempt_id in ids if attempt_id in readings}
        # As text, which msgspec decodes several times faster than the field would.
        texts, changed = (Cast("gpus", TextField()), Cast("spark", TextField())), []
        stored = GpuUse.objects.filter(attempt__id__among=ids).values_list("pk", "attempt_id", *texts)
        for pk, attempt_id, summaries, line in stored:
            before, its = _summaries_decoder.decode(summaries), own.pop(attempt_id, [])
            if its or any(summary.machine in by_id and summary.util is not None for summary in before):
                kept = _add_to_summaries(before, its, by_id, max_gap)
                changed.append((pk, kept, *_derived_columns(kept, msgspec.json.decode(line)), False))
        rewrite(GpuUse, _SUMMED, changed)
        new = [GpuUse(attempt_id=pk) for pk in Attempt.objects.filter(pk__in=own).values_list("pk", flat=True)]
        for use in new:
            sum_up(use, _add_to_summaries([], own[use.attempt_id], by_id, max_gap))
        save_all(GpuUse, new)

    poll.in_batches(_lately_read(site, but=held), lambda ids: _end_idleness(ids, by_id))
    poll.in_batches(relabelled, lambda ids: mark_labelled({pk: labelled.get(pk, []) for pk in ids}))
    poll.in_batches(sorted(held), add_some, first=CHUNK, light=True)
    poll.in_batches(ledger.to_meter(readings), ledger.meter)


def _lately_read(site: str, but: set[int]) -> list[int]:
    """The site's open attempts whose summaries still count. Later on, the gap in their readings shows."""
    now = timezone.now()
    read = GpuUse.objects.current().values_list("attempt_id", flat=True)
    begun = Attempt.objects.filter(ended_at=None, started_at__gt=now - START_SLACK).values_list("pk", flat=True)
    here = Attempt.objects.filter(ended_at=None, job__provider__site=site)
    others = chunks(sorted({*read, *begun} - but))  # few, as a rule, so a join of them all would be wasted
    return [pk for ids in others for pk in here.filter(pk__in=ids).values_list("pk", flat=True)]


def _end_idleness(attempt_ids: Sequence[int], by_id: dict[int, Machine]) -> None:
    """While a job is not known to run, its readings are not added up. One that is not idle must end its idleness."""
    for use in GpuUse.objects.filter(attempt__in=attempt_ids):
        idle = [item for item in use.summaries if (item.idle_since or not item.was_busy) and item.machine in by_id]
        read = [(summary, _util_now(summary, by_id[summary.machine])) for summary in idle]
        if broken := [(summary, util) for summary, util in read if util is None or util >= IDLE_BELOW]:
            for summary, util in broken:
                summary.idle_since, summary.was_busy = None, summary.was_busy or util is not None
            sum_up(use, use.summaries)
            use.save(update_fields=_SUMMED)


def _util_now(summary: GpuSummary, machine: Machine) -> float | None:
    card = by_index(machine.cards).get(summary.index)
    return next((part for part in card.mig if part.id == summary.part), card).util_pct if card else None


def _held(site: str, storing: Feed) -> QuerySet[Allocation]:
    """Only running jobs that are known to be so: a suspended one is never idle, and a stale one may have ended."""
    current = current_providers(storing)
    repeated = copies(Job.objects.filter(state=JobState.RUNNING, provider__in=current))  # or each GPU would seem shared
    return Allocation.objects.exclude(attempt__job__in=repeated).filter(
        ended_at=None,
        gpus__gt=0,
        attempt__job__state=JobState.RUNNING,
        attempt__job__missing_since=None,
        attempt__job__provider__site=site,
        attempt__job__provider__in=current,
    )


def _holders(held: QuerySet[Allocation]) -> Holders:
    of_job = [f"attempt__job__{name}" for name in ("provider_id", "native_id", "label", "kind")]
    as_text = Cast("attempt__job__aliases", TextField())
    found: Holders = defaultdict(dict)
    for row in held.values_list("attempt_id", "node", "gpu_index", "gpus", "started_at", *of_job, as_text):
        attempt_id, node, index, gpus, since, provider_id, native_id, label, kind, aliases = row
        here = found[provider_id, node]
        if attempt_id not in here:
            names = {native_id, label, *msgspec.json.decode(aliases)}
            here[attempt_id] = Holder(attempt_id, names, kind == JobKind.PROCESS, since)
        holder = here[attempt_id]
        holder.gpus += gpus
        if index is not None:
            holder.indices.add(index)
    return found


def _readings(site: str, machines: dict[int, Machine], holders: Holders) -> tuple[dict[int, list[Reading]], Labelled]:
    """By attempt."""
    readings: dict[int, list[Reading]] = defaultdict(list)
    labelled: Labelled = {}
    if not holders:
        return readings, labelled
    faults = open_faults(Machine.objects.filter(site=site))
    nodes = Node.objects.filter(provider__in={provider_id for provider_id, _ in holders}, retired_at=None)
    for node in nodes.filter(machine__isnull=False).only("provider", "name", "machine", "scheduled", "indexed", "gpus"):
        machine, here = machines.get(node.machine_id or 0), holders.get((node.provider_id, node.name))
        if machine and machine.gpus_at and here:
            present = [holder for holder in here.values() if holder.since <= machine.gpus_at]
            found = list(shares(node, machine, faults.get(machine.pk, []), present))
            if cards := labelled_cards(node, machine, faults.get(machine.pk, []), found):
                labelled[node.pk] = cards
            at, sharing = machine.gpus_at.timestamp(), Counter([share.index for share in found])
            for share in found:
                readings[share.holder.attempt_id].append(
                    Reading(node.name, machine.pk, at, share, sharing[share.index])
                )
    return readings, labelled


def _changed_labels(site: str, machines: Container[int], labelled: Labelled) -> list[int]:
    nodes = Node.objects.filter(~Q(labelled=[]), provider__site=site)
    before = {pk: cards for pk, machine, cards in nodes.values_list("pk", "machine", "labelled") if machine in machines}
    return [pk for pk in {*before, *labelled} if before.get(pk) != labelled.get(pk)]


def _add_to_summaries(
    before: list[GpuSummary], readings: list[Reading], machines: Container[int], max_gap: float
) -> list[GpuSummary]:
    """A GPU that is not among the readings, though its machine was read, is no longer known to be idle."""
    summaries = {(summary.node, summary.index, summary.part): summary for summary in before}
    read = set()
    for reading in readings:
        share = reading.share
        key = (reading.node, share.index, share.part.id if share.part else None)
        if key not in summaries:
            summaries[key] = GpuSummary(node=key[0], index=key[1], part=key[2], machine=reading.machine)
            if any(summary.node == reading.node and summary.link == share.link for summary in before):
                summaries[key].joined_at = reading.at
        elif summaries[key].unlinked:
            summaries[key].come_back(reading.at)
        add_reading(summaries[key], share, reading.sharing, reading.at, max_gap)
        read.add(key)
    if len(read) < len(summaries):
        read_nodes = {reading.node for reading in readings}
        labelled = {reading.node for reading in readings if reading.share.link is Link.LABEL}
        for key in summaries.keys() - read:
            summary = summaries[key]
            if summary.node in labelled and summary.link == Link.INDEX:
                del summaries[key]  # a label that turns up later shows that an assumed GPU was someone else's
            elif summary.node in read_nodes or summary.machine in machines:
                summary.util = summary.idle_since = None
                summary.unlinked = True
    return list(summaries.values())


def sum_up(use: GpuUse, kept: list[GpuSummary]) -> None:
    use.gpus, use.summaries, use.lapsed = msgspec.to_builtins(kept), kept, False
    use.read_until, use.util, use.idle_gpus, use.idle_streak_seconds, use.spark = _derived_columns(kept, use.spark)


def _derived_columns(
    kept: list[GpuSummary], line: dict[str, Any]
) -> tuple[datetime, float | None, int, float, dict[str, Any]]:
    """Those of `_SUMMED` from `read_until` to `spark`."""
    newest = max([summary.at for summary in kept])
    fresh = [summary for summary in kept if summary.until > newest]
    quiet = [summary for summary in fresh if summary.is_quiet]
    if now := [summary.util for summary in fresh if summary.util is not None]:
        line = history.advance_sparkline(line, datetime.fromtimestamp(newest, UTC), mean(now))
    until = datetime.fromtimestamp(min([summary.until for summary in quiet or fresh]), UTC)
    idle, streaks = sum([summary.is_idle for summary in quiet]), sum([summary.idle_for for summary in quiet])
    return until, mean(now) if now else None, idle, streaks, line


def add_reading(summary: GpuSummary, share: Share, sharing: int, at: float, max_gap: float) -> None:
    """A reading counts for the time since the one before it. After a gap it counts for none, and ends any idleness."""
    card, figures = share.card, share.part or share.card
    seconds = at - summary.at if 0 < at - summary.at <= max_gap else 0.0
    util = figures.util_pct
    if util is not None:
        idle = util < IDLE_BELOW
        summary.samples += 1
        summary.seconds += seconds
        summary.util_seconds += util * seconds
        summary.idle_seconds += seconds if idle else 0
        summary.was_busy |= not idle
        summary.throttled_seconds += seconds if not idle and (card.throttle or 0) & SLOWDOWN_BITS else 0
    unbroken = summary.idle_since if seconds else None
    summary.idle_since = (unbroken or at) if util is not None and util < IDLE_BELOW else None
    if card.power_w is not None:
        summary.energy_wh = (summary.energy_wh or 0) + card.power_w * seconds / 3600 / max(sharing, len(card.mig))
    if figures.mem_used_mib is not None:
        summary.peak_mem_mib = max(summary.peak_mem_mib or 0, figures.mem_used_mib)
    summary.at, summary.until, summary.util, summary.link = at, at + max_gap, util, share.link
    summary.mem_total_mib = figures.mem_total_mib or summary.mem_total_mib
    summary.shared |= sharing > 1 and share.part is None


def mark_lapsed() -> None:
    """Takes the summaries that are no longer current out of the index of recent ones."""
    stale = GpuUse.objects.filter(lapsed=False).exclude(read_until__gt=timezone.now())
    work_off(stale, lambda ids: stale.filter(pk__in=ids).update(lapsed=True), Provider.lock_all)


def own_series(attempt: Attempt) -> Series | None:
    return Series.objects.filter(machine__site=NO_SITE, machine__key=f"attempt-{attempt.pk}").first()


def prepare_readings(poll: Poll, metrics: JobMetrics) -> Writer:
    """Stores the readings that a platform makes of its own jobs."""
    by_id = defaultdict(list)
    for reading in sorted(metrics.readings, key=lambda reading: reading.at):
        by_id[clean(reading.native_id)].append(reading)
    max_gap = max(SHORTEST_GAP, 2.5 * poll.feed.interval)

    def store_some(ids: Sequence[str]) -> None:
        written = False
        begun = Attempt.objects.filter(job__provider=poll.provider, job__native_id__in=ids, started_at__isnull=False)
        for attempt in begun.select_related("job"):
            written |= _store_job_readings(attempt, by_id[attempt.job.native_id], max_gap)
        if written:
            ChangeCounter.bump("metrics")

    poll.in_batches(list(by_id), store_some, count=lambda ids: 0, first=10)  # each takes some twenty queries
    return lambda: None


def _store_job_readings(attempt: Attempt, readings: Sequence[JobReading], max_gap: float) -> bool:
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
    summaries = {summary.index: summary for summary in use.summaries}
    holder = Holder(attempt.pk, set(), False, attempt.started_at)
    for item in new:
        for index, card in by_index(item.gpus).items():
            summary = summaries.setdefault(index, GpuSummary(node=machine.name, index=index, machine=machine.pk))
            add_reading(summary, Share(holder, index, card, None, Link.PLATFORM), 1, item.at.timestamp(), max_gap)
    if summaries:
        sum_up(use, list(summaries.values()))
        use.save()
    return True
