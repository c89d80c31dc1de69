"""Which jobs were on a GPU when it had a fault, and the reverse."""

import math
from collections.abc import Sequence
from datetime import timedelta
from functools import cache

from django.db.models import Case, Max, Prefetch, Q, When

from fleet.metrics.history import Period
from fleet.models import Fault, Feed, Node, Severity
from jobs.efficiency.attribution import ALWAYS, gpu_periods
from jobs.models import Allocation, Attempt, Job

EXPORTER_LAG = 90  # seconds


def _detection_delay(node: Node) -> timedelta:
    """A fault is seen at the next reading, by which time the job that it killed has ended."""
    feeds = Feed.objects.filter(name="metrics", provider__site=node.provider.site, provider__archived_at=None)
    return timedelta(seconds=EXPORTER_LAG + feeds.aggregate(most=Max("interval", default=30))["most"])


def _holds(allocation: Allocation, node: Node, fault: Fault) -> bool | None:
    """By the readings' own link where there is one, else by the scheduler's index. None where neither can tell."""
    if allocation.gpus == 0:
        return False
    use = getattr(allocation.attempt, "gpu_use", None)
    linked = {summary.index for summary in use.summaries if summary.machine == fault.machine_id} if use else set()
    slots_are_slices = node.scheduled and node.machine is not None and any(card.mig for card in node.machine.cards)
    if linked:
        return fault.gpu_index in linked
    return None if slots_are_slices or allocation.gpu_index is None else allocation.gpu_index == fault.gpu_index


def _overlaps(allocation: Allocation, fault: Fault, delay: timedelta) -> bool:
    end = allocation.ended_at
    return allocation.started_at <= fault.seen_at and (end is None or fault.seen_at <= end + delay)


def _gpu_period(attempt: Attempt, node: Node, fault: Fault, delay: timedelta) -> Period:
    """When the fault's GPU was the attempt's, if ever, with room for readings that lag."""
    use = getattr(attempt, "gpu_use", None)
    summaries = [summary for summary in use.summaries if summary.node == node.name] if use else []
    start, end, gaps = gpu_periods(attempt.allocations.all(), summaries).get((node.name, fault.gpu_index), ALWAYS)
    lag = delay.total_seconds()
    return Period(start - lag, end + lag, tuple((left + lag, back - lag) for left, back in gaps))


def _was_hit(allocation: Allocation, node: Node, fault: Fault, delay: timedelta) -> bool:
    if not _overlaps(allocation, fault, delay) or _holds(allocation, node, fault) is False:
        return False
    seen = fault.seen_at.timestamp()
    return _gpu_period(allocation.attempt, node, fault, delay).touches(seen, seen)


def jobs_hit(node: Node, faults: Sequence[Fault]) -> dict[int, list[Job]]:
    if not faults:
        return {}
    then, delay = Q(), _detection_delay(node)
    for fault in faults:
        then |= Q(started_at__lte=fault.seen_at) & (Q(ended_at=None) | Q(ended_at__gte=fault.seen_at - delay))
    held = Allocation.objects.filter(then, node=node.name, attempt__job__provider=node.provider)
    here = Prefetch("attempt__allocations", Allocation.objects.filter(node=node.name))
    allocations = list(held.select_related("attempt__job", "attempt__gpu_use").prefetch_related(here))
    for allocation in allocations:
        allocation.attempt.job.provider = node.provider
    return {
        fault.pk: list(dict.fromkeys(item.attempt.job for item in allocations if _was_hit(item, node, fault, delay)))
        for fault in faults
    }


def faults_during(attempt: Attempt, nodes: Sequence[Node]) -> list[tuple[Node, Fault, bool | None]]:
    """Each fault on the attempt's nodes while it ran, or still open when it began, and whether the GPU was its own."""
    by_machine = {node.machine_id: node for node in nodes if node.machine_id}
    if attempt.started_at is None or not by_machine:
        return []
    faults = Fault.objects.filter(Q(ended_at=None) | Q(ended_at__gte=attempt.started_at), machine__in=list(by_machine))
    delay = cache(lambda: _detection_delay(nodes[0]))  # a running job without faults needs no query for it
    if attempt.ended_at:
        faults = faults.filter(seen_at__lte=attempt.ended_at + delay())
    found = []
    by_severity = Case(When(severity=Severity.FAULT, then=0), When(severity=Severity.WARNING, then=1), default=2)
    for fault in faults.order_by(by_severity, "-seen_at")[:20]:
        node = by_machine[fault.machine_id]
        here = [item for item in attempt.allocations.all() if item.node == node.name]
        until = fault.ended_at.timestamp() if fault.ended_at else math.inf
        meanwhile = _gpu_period(attempt, node, fault, delay()).touches(fault.seen_at.timestamp(), until)
        answers = {_holds(item, node, fault) for item in here if meanwhile}
        found.append((node, fault, True if True in answers else None if None in answers else False))
    return found
