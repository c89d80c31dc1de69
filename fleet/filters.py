"""The node, action and audit filters that the pages and the API share."""

from collections.abc import Sequence
from datetime import datetime

from django.db.models import Q, QuerySet
from django.db.models.functions import Lower

from fleet import catalog
from fleet.capacity import ReservedSlots, group_identical_nodes, reserved_gpus
from fleet.models import Action, AuditEntry, Fault, Node
from fleet.providers.reports import NodeState
from fleet.search import hosts_in

OUT_OF_SERVICE = (NodeState.DOWN, NodeState.DRAINED, NodeState.DRAINING, NodeState.UNKNOWN)
NODE_STATE_CHOICES = ("free", "problem", "faulty", *NodeState, "retired")


def filter_nodes(
    reserved_slots: Sequence[ReservedSlots] = (),
    *,
    q: str = "",
    state: str = "",
    provider: str = "",
    site: str = "",
    partition: str = "",
    model: str = "",
) -> QuerySet[Node]:
    nodes: QuerySet[Node] = Node.objects.filter(retired_at__isnull=state != "retired")
    nodes = nodes.filter(provider__name=provider) if provider else nodes.filter(duplicate=False)
    if site:
        nodes = nodes.filter(provider__site=site)
    if state == "free":
        nodes = nodes.filter(Q(gpus_free__gt=0) | Q(pk__in={gpus.node.pk for gpus in reserved_gpus(reserved_slots)}))
    elif state == "problem":
        nodes = nodes.filter(state__in=OUT_OF_SERVICE)
    elif state == "faulty":
        nodes = nodes.filter(machine__in=Fault.objects.filter(ended_at=None).values("machine_id"))
    elif state and state != "retired":
        nodes = nodes.filter(state=state)
    if q:
        listed = Q(lower_name__in=[name.lower() for name in hosts_in(q)])
        nodes = nodes.alias(lower_name=Lower("name")).filter(Q(name__icontains=q) | Q(reason__icontains=q) | listed)
    if partition or model:  # SQLite cannot look inside a JSON list
        known = catalog.current()
        matching = [
            pk
            for node, ids in group_identical_nodes(nodes)
            if (not partition or partition in node.partitions)
            and (not model or any(known.may_match(model, spelling) for spelling in node.gpu_models))
            for pk in ids
        ]
        nodes = nodes.filter(pk__in=matching)
    return nodes


def filter_actions(
    actions: QuerySet[Action], *, q: str = "", state: str = "", provider: str = "", verb: str = "", actor: str = ""
) -> QuerySet[Action]:
    exact = {"state": state, "provider__name": provider, "verb": verb, "actor": actor}
    actions = actions.filter(**{column: value for column, value in exact.items() if value})
    if q:
        actions = actions.filter(Q(target_label__icontains=q) | Q(actor__icontains=q) | Q(reason__icontains=q))
    return actions


def filter_audit(
    entries: QuerySet[AuditEntry],
    *,
    q: str = "",
    target_type: str = "",
    state: str = "",
    provider: str = "",
    verb: str = "",
    actor: str = "",
    source: str = "",
    since: datetime | str = "",
    until: datetime | str = "",
) -> QuerySet[AuditEntry]:
    wanted: dict[str, object] = {"target_type": target_type, "verb": verb, "actor": actor, "source": source}
    wanted |= {"action__state": state, "provider__name": provider, "at__gte": since, "at__lt": until}
    entries = entries.filter(**{column: value for column, value in wanted.items() if value})
    if q:
        searched = ("target_label", "actor", "verb", "reason", "changes")
        entries = entries.filter(Q.create([(f"{column}__icontains", q) for column in searched], Q.OR))
    return entries
