from fleet.models.actions import Action, ActionPart, ActionState
from fleet.models.audit import AuditEntry
from fleet.models.counters import ChangeCounter
from fleet.models.nodes import (
    CardChange,
    Chunk,
    Condition,
    Fault,
    Machine,
    Node,
    NodeEvent,
    NodeInterval,
    Partition,
    Reservation,
    Series,
    Severity,
)
from fleet.models.projects import ProjectLead, ProjectSettings, ProjectSource, SignOnGroup
from fleet.models.providers import Feed, Identity, Provider
from fleet.models.quotas import Quota
from fleet.models.spellings import GpuSpelling

__all__ = [
    "Action",
    "ActionPart",
    "ActionState",
    "AuditEntry",
    "CardChange",
    "ChangeCounter",
    "Chunk",
    "Condition",
    "Fault",
    "Feed",
    "GpuSpelling",
    "Identity",
    "Machine",
    "Node",
    "NodeEvent",
    "NodeInterval",
    "Partition",
    "ProjectLead",
    "ProjectSettings",
    "ProjectSource",
    "Provider",
    "Quota",
    "Reservation",
    "Series",
    "Severity",
    "SignOnGroup",
]
