"""Within a site a machine counts once, however many providers report it.

Providers give one machine different domains, or none, so names match up to their first dot. Where one provider tells
two machines apart only after it, names that begin like theirs match on as many parts as that takes.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from operator import itemgetter
from typing import NamedTuple

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from fleet import node_intervals
from fleet.db import chunks, save_all
from fleet.gpus import faulty_slots, open_faults
from fleet.models import ChangeCounter, Fault, Machine, Node
from fleet.providers.reports import NodeReading, host_name, machine_name, same_host

_NODE_COLUMNS = ("provider_id", "name", "scheduled")  # what is needed of each node


class Candidate(NamedTuple):
    """A stored machine that a name may refer to."""

    pk: int
    key: str
    gpus_at: datetime | None


class MachineNames:
    """Decides which names of a site mean the same machine."""

    def __init__(self, nodes: Iterable[tuple[int, str, bool]], readings: Sequence[NodeReading] = ()) -> None:
        # A machine's GPUs and its host can come under different names, so each is a list of its own.
        listed: list[tuple[object, str, bool]] = list(nodes)
        listed += [("gpus", reading.node, False) for reading in readings if reading.gpus]
        listed += [("host", reading.node, False) for reading in readings if reading.host]
        alike: dict[tuple[object, bool, str], set[str]] = defaultdict(set)
        if any("." in name for _, name, _ in listed):
            for source, name, scheduled in listed:
                alike[source, scheduled, machine_name(name)].add(host_name(name))
        self._parts: dict[str, int] = {}
        for (_, scheduled, short), hosts in alike.items():
            if len(hosts) > 1:
                # A scheduler lists each node once. Readings may call one by its short name and its long one.
                needed = _parts_to_tell_apart(hosts if scheduled else hosts - _shortened(hosts))
                self._parts[short] = max(needed, self._parts.get(short, 1))

    @classmethod
    def of_site(cls, site: str, readings: Sequence[NodeReading]) -> "MachineNames":
        nodes = Node.objects.filter(provider__site=site, retired_at=None).values_list(*_NODE_COLUMNS)
        return cls(nodes, readings)

    def key(self, name: str) -> str:
        """The same for all the names of one machine."""
        short = machine_name(name)
        return _first(host_name(name), self._parts[short]) if short in self._parts else short

    def grouped(self, machines: Iterable[Candidate]) -> dict[str, list[Candidate]]:
        found = defaultdict(list)
        for machine in machines:
            found[self.key(machine.key)].append(machine)
        return found


def choose(machines: Sequence[Candidate], names: Collection[str]) -> int | None:
    """The id of the machine with these names, among those of their key: several, once a namesake has left."""
    if len(machines) > 1:
        machines = [item for item in machines if any(same_host(item.key, host_name(name)) for name in names)]
        machines = sorted(machines, key=lambda item: item.gpus_at.timestamp() if item.gpus_at else 0)
    return machines[-1].pk if machines else None


def is_namesake(machine: Machine, reading: NodeReading) -> bool:
    """Whether the reading is of another machine: it has neither this one's name nor any of its cards."""
    if same_host(machine.key, host_name(reading.node)):
        return False
    stored, read = ({card.uuid for card in cards or () if card.uuid} for cards in (machine.cards, reading.gpus))
    return bool(stored and read) and stored.isdisjoint(read)


def machines_named(name: str) -> list[int]:
    """The ids of the machines that a person can mean, in any site."""
    host, short = host_name(name), machine_name(name)
    by_site: dict[str, dict[str, int]] = defaultdict(dict)
    namesakes = Machine.objects.filter(Q(key=short) | Q(key__startswith=f"{short}."))
    for site, pk, key in namesakes.values_list("site", "pk", "key"):
        by_site[site][key] = pk
    sites = [{host: found[host]} if host in found else found for found in by_site.values()]
    return [pk for found in sites for key, pk in found.items() if len(found) == 1 or same_host(key, host)]


def _first(host: str, parts: int) -> str:
    return ".".join(host.split(".")[:parts])


def _shortened(hosts: Iterable[str]) -> set[str]:
    return {_first(host, parts) for host in hosts for parts in range(1, host.count(".") + 1)}


def _parts_to_tell_apart(hosts: Collection[str]) -> int:
    parts = 1
    while len({_first(host, parts) for host in hosts}) < len(hosts):
        parts += 1
    return parts


def link_site(site: str, at: datetime | None = None) -> bool:
    """Ties nodes to their machines, and picks each machine's primary node. True if anything changed.

    The primary is a scheduler's if there is one, else that of the provider whose readings are in use. The others are
    marked as duplicates, from the time `at` of the poll that brought the change, or from now.
    """
    machines = list(Machine.objects.filter(site=site).values_list(*Candidate._fields, "gpus_provider"))
    readers = {pk: reader for pk, *_, reader in machines}
    nodes = Node.objects.filter(provider__site=site, retired_at=None)
    rows = list(nodes.values("pk", "provider_id", "name", "scheduled", "duplicate", "machine_id"))
    names = MachineNames(map(itemgetter(*_NODE_COLUMNS), rows))
    alike = names.grouped(Candidate(*machine[:-1]) for machine in machines)
    groups = defaultdict(list)
    for node in rows:
        groups[names.key(node["name"])].append(node)
    changed = False
    turned = defaultdict(list)
    for key, group in groups.items():
        machine_id = choose(alike[key], [node["name"] for node in group])
        reader = readers.get(machine_id)
        primary = min(
            group, key=lambda node: (not node["scheduled"], node["provider_id"] != reader, node["provider_id"])
        )
        for node in group:
            duplicate = node["provider_id"] != primary["provider_id"]
            if (duplicate, machine_id) != (node["duplicate"], node["machine_id"]):
                changed = True
                Node.objects.filter(pk=node["pk"]).update(duplicate=duplicate, machine_id=machine_id)
            if duplicate != node["duplicate"]:
                turned[node["provider_id"], duplicate].append(node["name"])
    node_intervals.mark_duplicates(turned, at or timezone.now())
    return _mark_faulty(nodes) or changed


def _mark_faulty(nodes: QuerySet[Node]) -> bool:
    """Also forgets the labels of readings that have gone stale."""
    with_faults = Fault.objects.filter(ended_at=None).values("machine_id")
    current = Machine.objects.filter(pk=OuterRef("machine"), gpus_until__gt=timezone.now())
    outdated = ~Q(labelled=[]) & ~Exists(current)
    ids = nodes.filter(Q(machine__in=with_faults) | ~Q(faulty=[]) | outdated).values_list("pk", flat=True)
    affected = list(Node.objects.filter(pk__among=set(ids)).select_related("machine"))  # few, so no join of them all
    faults = open_faults([node.machine_id for node in affected if node.machine_id])
    changed = []
    for node in affected:
        faulty = faulty_slots(node, node.machine, faults[node.machine.pk]) if node.machine else []
        labelled = node.labelled if node.machine and node.machine.gpus_current else []
        if (faulty, labelled) != (node.faulty, node.labelled):
            node.faulty, node.labelled = faulty, labelled
            node.count_gpus()
            changed.append(node)
    save_all(Node, changed)
    return bool(changed)


def mark_labelled(labelled: Mapping[int, list[list[int | None]]]) -> None:
    """Stores `Node.labelled` for the nodes with these ids."""
    for ids in chunks(list(labelled)):
        nodes = list(Node.objects.filter(pk__in=ids))
        for node in nodes:
            node.labelled = labelled[node.pk]
            if node.gpus_total is not None:
                node.count_gpus()
        save_all(Node, nodes)
    if labelled:
        ChangeCounter.bump("nodes")


def unmatched_nodes() -> QuerySet[Node]:
    """Machines with readings, in a site with a scheduler that does not know their names."""
    schedulers = Node.objects.current().filter(scheduled=True, provider__site=OuterRef("provider__site"))
    return Node.objects.current().filter(Exists(schedulers), scheduled=False)
