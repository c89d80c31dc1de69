"""Processes as a billing source: those on one card share it, and none is billed on a machine that a scheduler has."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise

from django.db.models import Q
from msgspec.structs import replace

from fleet.db import chunks
from fleet.models import Node
from fleet.providers.reports import ENDED_STATES, JobKind, JobReport, Stint
from fleet.providers.utils.text import clean
from fleet.sites import MachineNames
from jobs.models import Allocation
from jobs.sync.batch import Batch
from jobs.usage import ledger
from jobs.usage.models import UsageRun
from jobs.usage.periods import milliseconds


def share_cards(reports: Sequence[JobReport], now: datetime) -> list[JobReport]:
    """Divides each moment of a card equally among the processes that were on it."""
    users = defaultdict(list)
    for report in reports:
        for item in report.holdings if report.kind is JobKind.PROCESS else ():
            ended_at = report.ended_at or now if report.state in ENDED_STATES else None
            users[item.node, item.index] += [(report.started_at, ended_at)] if item.index is not None else []

    def shared(report: JobReport) -> JobReport:
        stints, holdings = [], []
        for item in report.holdings:
            others = users[item.node, item.index] or [(report.started_at, report.ended_at)]
            holdings.append(replace(item, cards=(item.gpus or 1) / max(1, sum(end is None for _, end in others))))
            edges = sorted({at for times in others for at in times if at and at >= (report.started_at or now)})
            for start, end in pairwise([*edges, None]) if report.started_at else ():
                if start and not (report.ended_at and start >= report.ended_at):
                    count = sum(
                        (since or start) <= start and (until is None or start < until) for since, until in others
                    )
                    stints.append(Stint(start, end, replace(item, cards=(item.gpus or 1) / max(1, count))))
        return replace(report, holdings=tuple(holdings), stints=tuple(stints) or None)

    return (
        [shared(it) if it.kind is JobKind.PROCESS and it.holdings else it for it in reports] if users else list(reports)
    )


def start_after_earlier_users(batch: Batch, listed_at: datetime) -> None:
    """A new process can be older than its hold on a card. It is not billed for time that was billed to others there."""
    for record in batch.records:
        for place, seen in enumerate(record.sightings if record.job.kind == JobKind.PROCESS else ()):
            if seen.attempt.pk or not (seen.report and seen.report.stints):
                continue
            stints = []
            for stint in seen.report.stints:
                card = {"node": clean(stint.holding.node), "gpu_index": stint.holding.index}
                held = Allocation.objects.filter(attempt__job__provider=batch.provider, **card)
                others = (
                    held.filter(Q(ended_at=None) | Q(ended_at__gt=stint.start))
                    if stint.start < listed_at
                    else held.none()
                )
                start = max(
                    [
                        stint.start,
                        *(min(end or listed_at, listed_at) for end in others.values_list("ended_at", flat=True)),
                    ]
                )
                stints.append(Stint(start, stint.end and max(start, stint.end), stint.holding))
            record.sightings[place] = seen._replace(report=replace(seen.report, stints=tuple(stints)))


def cover_processes(site: str, since: datetime) -> None:
    """Of the processes that have run since then, those on a scheduler's machines only add names to its jobs."""
    billed = UsageRun.objects.filter(kind="process", covered=False, provider__site=site).values_list("pk", flat=True)
    scheduled = Node.objects.filter(provider__site=site, scheduled=True, retired_at=None)
    if not (billed.exists() and (nodes := list(scheduled.values_list("provider", "name")))):
        return
    names = MachineNames.of_site(site, ())
    schedulers = {names.key(name): provider for provider, name in nodes}
    for ids in chunks([*billed.filter(until=None), *billed.filter(until__gt=milliseconds(since))]):
        held = Allocation.objects.filter(attempt__in=ids).values_list("attempt", "attempt__job__provider", "node")
        ledger.cover(pk for pk, provider, node in held if schedulers.get(names.key(node), provider) != provider)
