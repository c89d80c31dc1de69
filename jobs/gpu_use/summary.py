"""Adding each poll's readings to the running summary of the attempts that hold the GPUs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from fleet.freshness import current_providers
from fleet.metrics import spark
from fleet.metrics.frames import mean
from fleet.metrics.gpus import open_faults
from fleet.metrics.health import SLOWING
from fleet.models import Machine, Node
from fleet.providers.reports import JobKind, JobState
from fleet.rows import chunks, save_all
from jobs.gpu_use.links import Holder, Link, Share, shares
from jobs.gpu_use.tally import IDLE_BELOW, Tally
from jobs.models import Allocation, GpuUse

Reading = tuple[Node, Machine, Share, int]  # the last: how many holders divide the card's power


def add_readings(site: str, machines: Sequence[Machine], max_gap: float, **signal: Any) -> None:
    by_id = {machine.pk: machine for machine in machines}
    holders = _holders(site) if by_id else {}
    if not holders:
        return
    faults = open_faults(Machine.objects.filter(site=site))
    readings: dict[int, list[Reading]] = defaultdict(list)
    for node in Node.objects.filter(provider__site=site, retired_at=None, machine__isnull=False):
        machine, here = by_id.get(node.machine_id or 0), holders.get((node.provider_id, node.name))
        if machine and machine.gpus_at and here:
            present = [holder for holder in here.values() if holder.since <= machine.gpus_at]
            found = list(shares(node, machine, faults.get(machine.pk, []), present))
            sharing = Counter(share.index for share in found)
            for share in found:
                readings[share.holder.attempt_id].append((node, machine, share, sharing[share.index]))
    for ids in chunks(list(readings)):
        stored = {use.attempt_id: use for use in GpuUse.objects.filter(attempt__in=ids)}
        uses = [stored.get(attempt_id) or GpuUse(attempt_id=attempt_id) for attempt_id in ids]
        for use in uses:
            _add(use, readings[use.attempt_id], max_gap)
        save_all(GpuUse, uses)


def _holders(site: str) -> dict[tuple[int, str], dict[int, Holder]]:
    """Only running jobs that are known to be so: a suspended one is never idle, and a stale one may have ended."""
    held = Allocation.objects.filter(
        ended_at=None,
        gpus__gt=0,
        attempt__job__state=JobState.RUNNING,
        attempt__job__missing_since=None,
        attempt__job__provider__site=site,
        attempt__job__provider__in=current_providers(),
    )
    of_job = [f"attempt__job__{name}" for name in ("provider_id", "native_id", "label", "kind", "aliases")]
    found: dict[tuple[int, str], dict[int, Holder]] = defaultdict(dict)
    for row in held.values_list("attempt_id", "node", "gpu_index", "gpus", "started_at", *of_job):
        attempt_id, node, index, gpus, since, provider_id, native_id, label, kind, aliases = row
        new = Holder(attempt_id, {native_id, label, *aliases}, kind == JobKind.PROCESS, since)
        holder = found[provider_id, node].setdefault(attempt_id, new)
        holder.gpus += gpus
        holder.indices |= {index} - {None}
    return found


def _add(use: GpuUse, readings: list[Reading], max_gap: float) -> None:
    tallies = {(tally.node, tally.index, tally.part): tally for tally in use.tallies}
    read_nodes, read = {node.name for node, *_ in readings}, set()
    for node, machine, share, sharing in readings:
        assert machine.gpus_at
        key = (node.name, share.index, share.part.id if share.part else None)
        tally = tallies.setdefault(key, Tally(node=key[0], index=key[1], part=key[2], machine=machine.pk))
        add_one(tally, share, sharing, machine.gpus_at.timestamp(), max_gap)
        read.add(key)
    # A label that turns up later shows that an assumed GPU was someone else's.
    labelled = {node.name for node, _, share, _ in readings if share.link is Link.LABEL}
    kept = [
        tally for key, tally in tallies.items() if key in read or not (key[0] in labelled and tally.link == Link.INDEX)
    ]
    for key, tally in tallies.items():
        if key[0] in read_nodes and key not in read:
            tally.util = tally.idle_since = None
    sum_up(use, kept)


def sum_up(use: GpuUse, kept: list[Tally]) -> None:
    newest = max(tally.at for tally in kept)
    fresh = [tally for tally in kept if tally.until > newest]
    idle = [tally for tally in fresh if tally.is_idle]
    use.gpus, use.tallies = msgspec.to_builtins(kept), kept
    use.read_until = datetime.fromtimestamp(min(tally.until for tally in idle or fresh), UTC)
    use.idle_gpus, use.idle_streak_seconds = len(idle), sum(tally.idle_for for tally in idle)
    if now := [tally.util for tally in fresh if tally.util is not None]:
        use.spark = spark.advance(use.spark, datetime.fromtimestamp(newest, UTC), mean(now))


def add_one(tally: Tally, share: Share, sharing: int, at: float, max_gap: float) -> None:
    """A reading counts for the time since the one before it. After a gap it counts for none, and ends any idleness."""
    card, figures = share.card, share.part or share.card
    seconds = at - tally.at if 0 < at - tally.at <= max_gap else 0.0
    util = figures.util_pct
    if util is not None:
        idle = util < IDLE_BELOW
        tally.samples += 1
        tally.seconds += seconds
        tally.util_seconds += util * seconds
        tally.idle_seconds += seconds if idle else 0
        tally.was_busy |= not idle
        tally.throttled_seconds += seconds if not idle and (card.throttle or 0) & SLOWING else 0
    unbroken = tally.idle_since if seconds else None
    tally.idle_since = (unbroken or at) if util is not None and util < IDLE_BELOW else None
    if card.power_w is not None:
        tally.energy_wh = (tally.energy_wh or 0) + card.power_w * seconds / 3600 / max(sharing, len(card.mig))
    if figures.mem_used_mib is not None:
        tally.peak_mem_mib = max(tally.peak_mem_mib or 0, figures.mem_used_mib)
    tally.at, tally.until, tally.util, tally.link = at, at + max_gap, util, share.link
    tally.mem_total_mib = figures.mem_total_mib or tally.mem_total_mib
    tally.shared |= sharing > 1 and share.part is None
