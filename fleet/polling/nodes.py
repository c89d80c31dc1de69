"""Writing what changed about nodes, partitions and reservations."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec
from django.db.models import Manager

from fleet.db import as_json, chunks, fingerprint, save_all, storable
from fleet.models import ChangeCounter, Node, NodeEvent, Provider
from fleet.polling.stores import Poll, Writer
from fleet.providers.reports import NodeListing, NodeReport, NodeState
from fleet.providers.utils.text import clean, clean_details
from fleet.sites import link_site

RETIRED = "retired"
_IN_SERVICE = {NodeState.UP, NodeState.IDLE, NodeState.MIXED, NodeState.ALLOCATED}


def prepare_listing(poll: Poll, listing: NodeListing) -> Writer:
    def write() -> None:
        provider = poll.provider
        changed = store_nodes(provider, listing.nodes, poll.observed_at, poll.feed.name)
        if listing.complete:
            present = {clean(node.name) for node in listing.nodes} | listing.unreadable
            present.update(provider.nodes.exclude(feed=poll.feed.name).values_list("name", flat=True))
            changed |= retire_nodes(provider, poll.observed_at, keep=present)
        if poll.feed.name == "nodes":
            changed |= _replace(provider.partitions, listing.partitions)
            changed |= _replace(provider.reservations, listing.reservations)
        if changed:
            link_site(provider.site)
            ChangeCounter.bump("nodes")

    return write


def store_nodes(provider: Provider, reports: Sequence[NodeReport], observed_at: datetime, feed: str = "") -> bool:
    known = dict(provider.nodes.filter(retired_at=None).values_list("name", "fingerprint"))
    by_name = {clean(report.name): report for report in reports}
    changed = [name for name, report in by_name.items() if known.get(name) != fingerprint(report)]
    for names in chunks(changed):
        stored = {node.name: node for node in provider.nodes.filter(name__in=names)}
        nodes, events = [], []
        for name in names:
            node = stored.get(name) or Node(provider=provider, name=name, observed_at=observed_at)
            if node.observed_at > observed_at:
                continue
            before = _standing(node)
            _apply(node, by_name[name], observed_at)
            node.feed = feed or node.feed
            nodes.append(node)
            if _standing(node) != before:
                events.append(NodeEvent(node=node, at=observed_at, state=_standing(node)[0], reason=node.reason))
        save_all(Node, nodes)
        NodeEvent.objects.bulk_create(events)
    return bool(changed)


def _standing(node: Node) -> tuple[str, str]:
    """What its history records. Filling and emptying with jobs is not a change of standing."""
    if node.retired_at:
        return RETIRED, ""
    return "in service" if node.state in _IN_SERVICE else str(node.state), node.reason


def _apply(node: Node, report: NodeReport, observed_at: datetime) -> None:
    node.sort_name = re.sub(r"[0-9]+", lambda digits: digits[0].zfill(8), node.name.lower())[:255]
    node.state = report.state
    node.native_state = clean(report.native_state)
    node.reason = clean(report.reason, 1000)
    node.reason_by = clean(report.reason_by)
    node.reason_at = report.reason_at
    node.unavailable = clean(report.unavailable)
    node.partitions = [clean(name) for name in report.partitions]
    node.cpus_total, node.cpus_allocated = report.cpus_total, report.cpus_allocated
    node.mem_total_mib, node.mem_allocated_mib = report.mem_total_mib, report.mem_allocated_mib
    node.gpus = [{"index": gpu.index, "model": clean(gpu.model, 80), "state": gpu.state.value} for gpu in report.gpus]
    node.indexed, node.switched_off = report.indexed, report.switched_off
    node.kept = _cleaned(as_json(report.kept))
    node.count_gpus()
    if not report.gpus_counted:
        node.gpus_total = node.gpus_allocated = node.gpus_free = None
    node.scheduled = report.scheduled
    node.details, node.ref = clean_details(report.details), storable(report.ref)
    node.retired_at = None
    node.fingerprint = fingerprint(report)
    node.observed_at = observed_at


def retire_nodes(provider: Provider, at: datetime, keep: set[str]) -> bool:
    active = provider.nodes.filter(retired_at=None, observed_at__lte=at)
    gone = [pk for pk, name in active.values_list("pk", "name") if name not in keep]
    for ids in chunks(gone):
        Node.objects.filter(pk__in=ids).update(retired_at=at, observed_at=at)
        NodeEvent.objects.bulk_create(NodeEvent(node_id=pk, at=at, state=RETIRED) for pk in ids)
    return bool(gone)


def _replace(stored: "Manager[Any]", reports: Sequence[msgspec.Struct]) -> bool:
    """For small tables whose columns are the reports' fields."""
    wanted = [{name: _cleaned(value) for name, value in msgspec.structs.asdict(item).items()} for item in reports]
    if list(stored.order_by("pk").values(*(wanted[0] if wanted else ()))) == wanted:
        return False
    stored.all().delete()
    for row in wanted:
        stored.create(**row)
    return True


def _cleaned(value: Any) -> Any:
    if isinstance(value, list):
        return [_cleaned(item) for item in value]
    if isinstance(value, dict):
        return {clean(key): _cleaned(item) for key, item in value.items()}
    return clean(value) if isinstance(value, str) else value
