"""What a node's own record says: its cards, and whether it takes pods."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from msgspec import field

from fleet.providers.kubernetes import wire
from fleet.providers.kubernetes.cards import Bank, banks_of, family_banks
from fleet.providers.kubernetes.quantities import Amounts, GpuResources, amounts


class Written(wire.Wire):
    spec: dict[str, Any] = field(name="f:spec", default={})


class Writer(wire.Wire):
    manager: str = ""
    time: str | None = None
    written: Written = field(name="fieldsV1", default_factory=Written)


class NodeMeta(wire.Meta, kw_only=True):
    managed_fields: list[Writer] = []


class Taint(wire.Wire):
    key: str
    effect: str
    value: str = ""

    def __str__(self) -> str:
        return f"{self.key}{self.value and f'={self.value}'}:{self.effect}"


class NodeSpec(wire.Wire):
    unschedulable: bool = False
    taints: list[Taint] = []


class NodeInfo(wire.Wire):
    kubelet_version: str = ""


class NodeStatus(wire.Status):
    capacity: wire.Quantities = None
    allocatable: wire.Quantities = None
    node_info: NodeInfo = field(default_factory=NodeInfo)


class Node(wire.Wire):
    metadata: NodeMeta
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)


@dataclass(frozen=True)
class Machine:
    node: Node
    capacity: dict[str, int]  # by GPU resource
    offered: dict[str, int]  # the healthy ones among them
    allocatable: Amounts
    banks: list[Bank]

    @property
    def name(self) -> str:
        return self.node.metadata.name

    @property
    def cordon(self) -> tuple[str, datetime | None]:
        """The program that cordoned it, and when. Only the server's record of who wrote which field has these."""
        writers = [item for item in self.node.metadata.managed_fields if "f:unschedulable" in item.written.spec]
        return (writers[0].manager, wire.moment(writers[0].time)) if writers else ("", None)

    def bank(self, resource: str) -> Bank | None:
        return next((bank for bank in self.banks if resource in bank.resources), None)


def read_machine(node: Node, gpus: GpuResources) -> Machine:
    labels, allocatable = node.metadata.labels, amounts(node.status.allocatable)
    capacity = gpus.among(allocatable | amounts(node.status.capacity))
    banks = banks_of(labels, capacity)
    if not banks and "nvidia.com/gpu" in gpus:  # its device plugin may be down
        banks = [bank for bank in family_banks(labels, "nvidia.com/gpu", {}) if bank.cards]
    return Machine(node, capacity, gpus.among(allocatable), allocatable, banks)
