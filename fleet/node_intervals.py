"""The ledger of nodes: which GPUs each had, in what condition, from when to when.

An open interval is not rewritten while polls confirm it. Its feed's last good poll is its last sighting.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from datetime import UTC, datetime, timedelta
from operator import attrgetter
from typing import Any

from django.db.models import Q
from django.dispatch import Signal

from fleet import catalog
from fleet.db import chunks, save_all
from fleet.models import Condition, Feed, Node, NodeInterval, Provider
from fleet.providers.reports import NodeState, machine_name

KEPT = timedelta(days=3653)  # ten years

# Sent inside the transaction, once the site is linked, with the `provider` and the `names` of the nodes that have just
# got their first GPU models.
nodes_added = Signal()
# Sent inside the transaction, with the `provider_id` and the time `since` which its intervals have just changed.
history_changed = Signal()

_CONDITIONS: dict[str, Condition] = {
    NodeState.RESERVED: Condition.RESERVED,
    NodeState.MAINTENANCE: Condition.DRAINED,
    NodeState.DRAINING: Condition.DRAINED,
    NodeState.DRAINED: Condition.DRAINED,
    NodeState.DOWN: Condition.DOWN,
    NodeState.UNKNOWN: Condition.UNKNOWN,
}
_NOT_SEEN = {"condition": Condition.UNKNOWN, "reason": "", "planned": False, "observed": False}
_facts = attrgetter("model", "slots", "condition", "reason", "planned", "partitions", "feed", "observed")


def node_models(provider_id: int, names: Iterable[str]) -> Callable[[str, datetime], set[str]]:
    """Gives a function for the spellings of the models that one of these nodes had at a moment.

    Before its first interval those are the earliest known, and while it had none the last known.
    """
    found: dict[str, dict[datetime, set[str]]] = defaultdict(lambda: defaultdict(set))
    rows = NodeInterval.objects.filter(provider=provider_id).exclude(model="")
    for some in chunks(list(set(names))):
        for name, since, model in rows.filter(node__in=some).values_list("node", "models_since", "model").distinct():
            found[name][since].add(model)
    changes = {name: sorted(by_time) for name, by_time in found.items()}

    def models_at(name: str, moment: datetime) -> set[str]:
        times = changes.get(name)
        return set(found[name][times[max(0, bisect_right(times, moment) - 1)]]) if times else set()

    return models_at


def record(provider: Provider, nodes: Sequence[Node], at: datetime, planned: Collection[str]) -> list[str]:
    """Takes one chunk of nodes as they were just seen. Returns the names of those that got their first models.

    `planned` names those whose provider says that their drain is no outage.
    """
    current: dict[str, list[NodeInterval]] = defaultdict(list)
    for interval in provider.node_intervals.filter(ended_at=None, node__in=[node.name for node in nodes]):
        current[interval.node].append(interval)
    closed, opened, refitted = [], [], []
    for node in nodes:
        old, new = current[node.name], _intervals_of(node, planned=node.name in planned)
        if sorted(map(_facts, old)) == sorted(map(_facts, new)):
            continue
        start = at
        if old and not old[0].observed and node.reason_at and new[0].condition != Condition.IN_SERVICE:
            start = min(node.reason_at, at)  # the provider knows when in the gap it began
        start = max([start, *(interval.started_at for interval in old)])
        same_models = {interval.model for interval in old} == {interval.model for interval in new}
        for interval in old:
            interval.ended_at = start
        for interval in new:
            interval.started_at, interval.models_since = start, old[0].models_since if same_models else start
        closed += old
        opened += new
        if not same_models and any(node.gpu_models):
            refitted.append(node.name)
    earlier = provider.node_intervals.filter(node__in=refitted).exclude(model="")
    had_models = set(earlier.values_list("node", flat=True).distinct())
    if opened:
        models = catalog.current()
        for interval in opened:
            interval.gpus = interval.slots and interval.slots * models.model(interval.model).share
    _save(closed, opened)
    return [name for name in refitted if name not in had_models]


def _intervals_of(node: Node, *, planned: bool) -> list[NodeInterval]:
    slots = Counter(gpu["model"] for gpu in node.gpus) or {"": node.gpus_total}
    return [
        NodeInterval(
            provider_id=node.provider_id,
            node=node.name,
            feed=node.feed or "metrics",  # a node that is made from readings has no feed of its own
            model=model,
            slots=count,
            condition=_CONDITIONS.get(node.state, Condition.IN_SERVICE),
            reason=node.reason,
            planned=planned or node.state == NodeState.MAINTENANCE,
            partitions=sorted(node.partitions),
            duplicate=node.duplicate,
        )
        for model, count in slots.items()
    ]


def begin_poll(feed: Feed, at: datetime, listed: Collection[str], *, whole: bool = True) -> None:
    """Notes what the feed has not seen since its last good poll, which `feed` must still hold.

    `whole` is false if nodes that are not `listed` may exist even so.
    """
    if not feed.succeeded_at:
        _lose_sight(feed, datetime.min.replace(tzinfo=UTC), but=())  # what a first poll stored before it died
    elif not feed.follows(at):
        _lose_sight(feed, feed.succeeded_at, but=())
        _fill_archived_time(feed, listed)
    elif not whole:
        _lose_sight(feed, feed.succeeded_at, but=listed)


def note_gaps(provider_id: int, at: datetime) -> None:
    """Call it before changing intervals between polls, so that none runs on through a gap."""
    for feed in Feed.objects.filter(provider=provider_id):
        if feed.succeeded_at and not feed.follows(at):
            _lose_sight(feed, feed.succeeded_at, but=())


def _lose_sight(feed: Feed, last_seen: datetime, but: Collection[str]) -> None:
    rows = NodeInterval.objects.filter(provider=feed.provider_id, feed=feed.name, ended_at=None, observed=True)
    for names in chunks(list(set(rows.values_list("node", flat=True)).difference(but))):
        _split(list(rows.filter(node__in=names)), last_seen, **_NOT_SEEN)
        # Their next report must count as a change, even if it is the same as the last.
        Node.objects.filter(provider=feed.provider_id, name__in=names).update(fingerprint=0)


def _fill_archived_time(feed: Feed, listed: Collection[str]) -> None:
    """Nodes that no poll saw leave, and that are back, were there in some condition meanwhile."""
    provider = feed.provider
    nodes = [node for node in provider.nodes.filter(retired_at__gt=feed.succeeded_at) if node.name in listed]
    if not nodes:
        return
    others = NodeInterval.objects.filter(provider__site=provider.site, duplicate=False).exclude(provider=provider)
    others = others.filter(Q(ended_at=None) | Q(ended_at__gt=nodes[0].retired_at))
    taken_over = set(map(machine_name, others.values_list("node", flat=True).distinct()))
    for node in nodes:
        last = provider.node_intervals.filter(node=node.name, feed=feed.name, ended_at=node.retired_at)
        duplicate = machine_name(node.name) in taken_over
        by_model = {interval.model: interval for interval in last.order_by("pk")}
        _save([], [_next(item, node.retired_at, duplicate=duplicate, **_NOT_SEEN) for item in by_model.values()])


def close(provider: Provider, names: Sequence[str], at: datetime) -> None:
    """For one chunk of nodes that have left."""
    note_gaps(provider.pk, at)
    closed = list(provider.node_intervals.filter(ended_at=None, node__in=names))
    for interval in closed:
        interval.ended_at = max(at, interval.started_at)
    _save(closed, [])


def mark_duplicates(changes: Mapping[tuple[int, bool], Sequence[str]], at: datetime) -> None:
    """Takes the names of nodes by their provider's id and by whether they are duplicates from now on."""
    for (provider_id, duplicate), names in changes.items():
        note_gaps(provider_id, at)
        for some in chunks(names):
            rows = NodeInterval.objects.filter(provider=provider_id, node__in=some, ended_at=None)
            rows.filter(started_at__gte=at).update(duplicate=duplicate)
            _split(list(rows.exclude(duplicate=duplicate)), at, duplicate=duplicate)


def _split(intervals: Sequence[NodeInterval], at: datetime, **changes: Any) -> None:
    for interval in intervals:
        interval.ended_at = max(at, interval.started_at)
    _save(intervals, [_next(interval, interval.ended_at, **changes) for interval in intervals])


def _next(interval: NodeInterval, start: datetime | None, **changes: Any) -> NodeInterval:
    following = copy(interval)
    vars(following).update(changes, id=None, started_at=start, ended_at=None)
    return following


def _save(closed: Sequence[NodeInterval], opened: Sequence[NodeInterval]) -> None:
    """A gap that turns out to have no length is dropped. A single sighting is kept."""
    empty = {item.pk for item in closed if item.ended_at == item.started_at and not item.observed}
    if empty:
        NodeInterval.objects.filter(pk__in=empty).delete()
    save_all(NodeInterval, [*(item for item in closed if item.pk not in empty), *opened])
    if changes := [*(item.ended_at for item in closed if item.ended_at), *(item.started_at for item in opened)]:
        history_changed.send(NodeInterval, provider_id=(closed or opened)[0].provider_id, since=min(changes))
