from fleet.models.actions import Action, ActionState
from fleet.models.counters import ChangeCounter
from fleet.models.nodes import Node, NodeEvent, Partition, Reservation
from fleet.models.providers import Feed, Identity, Provider

__all__ = [
    "Action",
    "ActionState",
    "ChangeCounter",
    "Feed",
    "Identity",
    "Node",
    "NodeEvent",
    "Partition",
    "Provider",
    "Reservation",
]
