"""Processes as a billing source: those on one card share it, unless a scheduler or a hub bills that card."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from itertools import pairwise

from django.db.models import Min, Q
from django.utils import timezone
from msgspec.structs import replace

from fleet.db import chunks
from fleet.models import Node, NodeInterval
from fleet.providers.reports import ENDED_STATES, HOLDING_STATES, Holding, JobKind, JobReport, Stint
from fleet.providers.utils.aliases import may_run_inside
from fleet.sites import MachineNames
from jobs.models import Allocation, Attempt
from jobs.usage import ledger
from jobs.usage.models import BILLED_PROCESS, UsageRun
from jobs.usage.periods import milliseconds
from jobs.usage.sightings import CLOCK_SKEW


def share_cards(site: str, reports: Sequence[JobReport], now: datetime) -> Sequence[JobReport]:
    """Divides each moment of a card equally among the processes that were on it. They pay nothing for a hub's card."""
    users, of_hub = defaultdict(list), _cards_of_servers(site, [it for it in reports if it.kind is JobKind.PROCESS])
    for report in reports:
        for item in report.holdings if report.kind is JobKind.PROCESS else ():
            if item.index is not None and (item.gpus or report.gpus) and item.cards is None:
                ended_at = report.ended_at or now if report.state in ENDED_STATES else None
                users[item].append((report.started_at, ended_at))

    def part_of(item: Holding, at: datetime | None) -> Holding:
        there = [
            (since or at or now) <= (at or since or now) and (not until or (at or now) < until)
            for since, until in users[item]
        ]
        return replace(item, gpus=1, cards=0 if item in of_hub else 1 / max(1, sum(there)))

    def shared(report: JobReport) -> JobReport:
        stints, began = [], report.started_at
        for item in report.holdings:
            edges = {
                at for times in users[item] for at in times if began and at and began <= at < (report.ended_at or now)
            }
            stints += [Stint(a, b, part_of(item, a)) for a, b in pairwise([*sorted(edges), report.ended_at]) if a]
        holdings = tuple(part_of(item, None) for item in report.holdings)
        return replace(report, holdings=holdings, stints=tuple(stints) or None if report.stints is None else ())

    return [shared(it) if users and it.holdings and all(map(users.get, it.holdings)) else it for it in reports]


def _cards_of_servers(site: str, processes: Sequence[JobReport]) -> set[Holding]:
    """The cards of the processes that were started inside a server which still runs, and which its hub bills."""
    live = Attempt.objects.filter(job__kind=JobKind.SERVER, job__state__in=HOLDING_STATES, ended_at=None)
    billed = live.filter(gpus__gt=0, covered=False).exclude(started_at=None)
    servers = billed.values_list("job__aliases", "job__provider__site", "queued_at")
    return {
        item
        for aliases, its_site, since in (servers if processes else ())
        for report in processes
        if not (since and report.started_at and report.started_at < since - CLOCK_SKEW)
        and may_run_inside(report.aliases, aliases, one_site=site == its_site)
        for item in report.holdings
    }


def cover_processes(site: str, *among: Q) -> None:
    """Of these runs of processes, those on a scheduler's machine are not billed for the time since it has had that."""
    billed = UsageRun.objects.filter(BILLED_PROCESS, provider__site=site).values_list("pk", flat=True)
    scheduled = Node.objects.filter(provider__site=site, scheduled=True, retired_at=None)
    if not (billed.exists() and (nodes := list(scheduled.values_list("provider", "name")))):
        return
    names = MachineNames.of_site(site, ())
    schedulers = {names.key(name): (provider, name) for provider, name in nodes}

    @cache
    def scheduled_since(provider: int, node: str) -> int:
        listed = NodeInterval.objects.filter(provider=provider, node=node).aggregate(at=Min("started_at"))
        used = Allocation.objects.filter(attempt__job__provider=provider, node=node).aggregate(at=Min("started_at"))
        return milliseconds(min(filter(None, (listed["at"], used["at"])), default=timezone.now()))

    held = Allocation.objects.values_list("attempt", "attempt__job__provider", "node", "attempt__ended_at")
    for ids in chunks([pk for some in among for pk in billed.filter(some)]):
        found = {}
        for pk, provider, node, until in held.filter(attempt__in=ids):
            there = schedulers.get(names.key(node), (provider, node))
            if there[0] != provider and (not until or milliseconds(until) > scheduled_since(*there)):
                found[pk] = scheduled_since(*there)
        ledger.cover(found)
