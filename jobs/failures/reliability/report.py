"""The report on a period, which the page, its files and the API all show. It names no person or job."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from heapq import nlargest
from operator import attrgetter
from statistics import fmean, median
from typing import Literal, NamedTuple, get_args

import msgspec
from django.db.models import F
from django.utils import timezone

from fleet import catalog
from fleet.cache import shared
from fleet.db import snapshot
from fleet.models import Node
from jobs.failures.kinds import Kind
from jobs.failures.models import TOPIC
from jobs.failures.outages import Outage
from jobs.failures.reliability.availability import NodeKey, NodeTime, Time, node_times
from jobs.failures.reliability.job_sizes import JobSize, job_sizes
from jobs.failures.reliability.losses import Losses, Lost, losses
from jobs.failures.reliability.scope import Scope
from jobs.usage.selections import Selection

Grouping = Literal["node", "rack", "model"]
GROUPINGS: tuple[str, ...] = get_args(Grouping)
LONGEST_OUTAGES = 10
LARGE_NODE_DAYS = 50_000


class Figures(msgspec.Struct, frozen=True, gc=False):
    """None is not known."""

    nodes: int
    availability_pct: float | None
    outages: int
    nodes_with_outages: int
    earlier_outages: int
    ongoing_outages: int
    repairs: int
    median_repair_hours: float | None
    mean_repair_hours: float | None
    up_hours: float
    down_hours: float
    planned_hours: float
    unknown_hours: float
    down_gpu_hours: float | None
    planned_gpu_hours: float
    unknown_gpu_hours: float
    lost_gpu_hours: float | None
    site_lost_gpu_hours: float | None


class Line(NamedTuple):
    key: str  # the name of a node, a rack or a model. It is empty for what has none
    figures: Figures
    site: str = ""
    provider: str = ""  # this and the rest are of a node
    node_id: int | None = None
    rack: str = ""
    models: Sequence[str] = ()


class Cause(NamedTuple):
    kind: str
    whose: str
    failures: int
    lost_gpu_hours: float

    @property
    def title(self) -> str:
        return Kind(self.kind).label


class NamedOutage(NamedTuple):
    outage: Outage
    provider: str
    node_id: int | None


@dataclass(frozen=True)
class Report:
    total: Figures
    lines: dict[str, list[Line]]  # by grouping
    causes: list[Cause]  # the costliest first
    job_sizes: list[JobSize]
    longest_outages: list[NamedOutage]
    unknown_size_hours: float  # that failed attempts ran on a number of GPUs that is not known
    jobs_since: datetime | None  # from when in the period jobs are still kept. None: at no time
    jobs_cut: bool  # that is after its start
    as_of: datetime


@dataclass
class _Sum:
    nodes: set[NodeKey] = field(default_factory=set)
    time: Time = field(default_factory=Time)
    lost: Lost = field(default_factory=Lost)

    def add(self, node: NodeKey, time: Time, lost: Lost) -> None:
        self.nodes.add(node)
        self.time.add(time)
        self.lost = self.lost.plus(lost)

    def figures(self, scope: Scope, jobs_kept: bool) -> Figures:
        time = self.time
        outages = {id(it): it for it in time.outages}.values()  # two spellings of a model can have one each
        begun = [it for it in outages if it.started_at >= scope.start]
        repairs = [hours for it in begun if (hours := it.repair_hours) is not None]
        seen = time.up + time.down + time.planned > 0
        return Figures(
            nodes=len(self.nodes),
            availability_pct=time.up / (time.up + time.down) * 100 if time.up + time.down else None,
            outages=len(begun),
            nodes_with_outages=len({(scope.providers[it.provider_id].site, it.node) for it in begun}),
            earlier_outages=len(outages) - len(begun),
            ongoing_outages=sum(it.ongoing for it in outages),
            repairs=len(repairs),
            median_repair_hours=median(repairs) if repairs else None,
            mean_repair_hours=fmean(repairs) if repairs else None,
            up_hours=time.up,
            down_hours=time.down,
            planned_hours=time.planned,
            unknown_hours=time.unknown,
            down_gpu_hours=time.down_gpus if time.down_gpus or (seen and not time.uncounted) else None,
            planned_gpu_hours=time.planned_gpus,
            unknown_gpu_hours=time.unknown_gpus,
            lost_gpu_hours=self.lost.gpu_hours if jobs_kept else None,
            site_lost_gpu_hours=self.lost.by_site if jobs_kept else None,
        )


def report(selection: Selection) -> Report:
    """Of the selection's names, only the provider applies.

    A large one takes seconds, so it is kept through polls: sorting or paging it must not cost that again.
    """
    node_days = _node_count() * ((min(selection.last, timezone.localdate()) - selection.first).days + 1)
    return (_for_a_minute if node_days > LARGE_NODE_DAYS else _until_a_change)(selection)


@shared("nodes")
def _node_count() -> int:
    return Node.objects.current().count()


def _add_up(selection: Selection) -> Report:
    with snapshot():
        scope = Scope.of(selection, timezone.now())
        of_jobs = scope.of_jobs()
        times, listed = node_times(scope), _listed(scope)
        lost, sizes = (losses(of_jobs), job_sizes(of_jobs)) if of_jobs else (Losses(), [])
    for key, provider_id in lost.provider_of.items():  # history can be older than the ledger of its nodes
        times.setdefault(key, NodeTime(provider_id))
    total, lines = _lines(scope, times, lost, listed, jobs_kept=of_jobs is not None)
    causes = [Cause(*key, lost.failures[key], lost.by_cause[key]) for key in {*lost.failures, *lost.by_cause}]
    outages = (outage for node in times.values() for outage in node.whole.outages)
    longest = []
    for outage in nlargest(LONGEST_OUTAGES, outages, attrgetter("hours", "started_at")):
        provider = scope.providers[outage.provider_id]
        longest.append(NamedOutage(outage, provider.name, listed.get((provider.site, outage.node), _UNLISTED).node_id))
    return Report(
        total=total,
        lines=lines,
        causes=sorted(causes, key=lambda it: (-it.lost_gpu_hours, -it.failures, it.kind, it.whose)),
        job_sizes=sizes,
        longest_outages=longest,
        unknown_size_hours=lost.unknown_size_hours,
        jobs_since=of_jobs.start if of_jobs else None,
        jobs_cut=of_jobs != scope,
        as_of=scope.now,
    )


_until_a_change = shared("nodes", "jobs", TOPIC)(_add_up)
_for_a_minute = shared()(_add_up)


class _Listed(NamedTuple):
    node_id: int | None
    rack: str


_UNLISTED = _Listed(None, "")


def _listed(scope: Scope) -> dict[NodeKey, _Listed]:
    """Where several providers list a node, the one that counts for it now comes last."""
    rows = Node.objects.filter(**scope.only).order_by(F("retired_at").asc(nulls_last=True), "-duplicate")
    found = {}
    for pk, provider_id, name, rack in rows.values_list("pk", "provider", "name", "reported_rack"):
        provider = scope.providers[provider_id]
        found[provider.site, name] = _Listed(pk, provider.rack_of(name, rack))
    return found


def _lines(
    scope: Scope, times: dict[NodeKey, NodeTime], lost: Losses, listed: dict[NodeKey, _Listed], *, jobs_kept: bool
) -> tuple[Figures, dict[str, list[Line]]]:
    known, whole, nodes = catalog.current(), _Sum(lost=lost.on_no_node), []
    racks, models = defaultdict[tuple[str, str], _Sum](_Sum), defaultdict[str, _Sum](_Sum)
    for key, node in times.items():
        (site, name), (node_id, rack) = key, listed.get(key, _UNLISTED)
        own = _Sum()
        for each in (own, whole, racks[site if rack else "", rack]):
            each.add(key, node.whole, lost.by_node[key])
        for spelling, time in node.by_model.items():
            models[known.model(spelling).name].add(key, time, Lost())
        names = sorted({known.model(spelling).name for spelling in node.by_model})
        provider = scope.providers[node.provider_id].name
        nodes.append(Line(name, own.figures(scope, jobs_kept), site, provider, node_id, rack, names))
    for spelling, amount in lost.by_model.items():
        each = models[known.model(spelling).name]
        each.lost = each.lost.plus(amount)
    if lost.on_no_node.gpu_hours:
        nodes.append(Line("", _Sum(lost=lost.on_no_node).figures(scope, jobs_kept)))
        racks["", ""].lost = racks["", ""].lost.plus(lost.on_no_node)
    return whole.figures(scope, jobs_kept), {
        "node": nodes,
        "rack": [Line(rack, each.figures(scope, jobs_kept), site) for (site, rack), each in racks.items()],
        "model": [Line(name, each.figures(scope, jobs_kept)) for name, each in models.items()],
    }
