"""What the list is made of. Facts about one subject, such as a node, make one concern."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from dashboard.alerts.checks.findings import Detail
from dashboard.alerts.models import Severity
from fleet.db import fingerprint

_URGENCY: dict[str, int] = {Severity.CRITICAL: 0, Severity.WARNING: 1, Severity.NOTICE: 2}


class Readers(Enum):
    EVERYONE = auto()
    OWNERS = auto()  # and operators
    OPERATORS = auto()


class Step(NamedTuple):
    label: str
    path: str
    dialog: bool = False


class Caption(NamedTuple):
    """For a wall."""

    title: str
    about: str = ""


class OpenAlert(NamedTuple):
    pk: int
    acknowledged_by: str
    silenced_until: datetime | None
    job: tuple[int, str, str] | None  # its provider, owner and project, by which a researcher may handle it

    def is_silenced(self, now: datetime) -> bool:
        return self.silenced_until is not None and self.silenced_until > now


@dataclass(frozen=True, kw_only=True, slots=True)
class Fact:
    subject: str
    part: int | None = None  # the GPUs of a subject's parts, such as a sweep's jobs, add up
    kind: str
    severity: str
    title: str
    detail: Detail
    about: str = ""  # what a wall with names shows of the detail
    anonymous: Caption  # names no person, project or job, and holds no free text
    path: str
    step: str  # the label of the way to `path`
    remedy: Step | None = None  # for operators, in place of that
    gpus: int | None
    at_least: bool = False  # some of its GPUs are not known
    since: datetime | None = None
    provider_id: int | None
    readers: Readers
    people: tuple[int, ...] = ()  # its owners' accounts
    stale: bool = False
    alerts: tuple[OpenAlert, ...] = ()
    marks: tuple[int, ...]  # one for each thing that would be news, such as each of its faults


def subject_of_job(job_id: int, sweep_id: int | None) -> str:
    return f"sweep-{sweep_id}" if sweep_id else f"job-{job_id}"


def mark(*parts: object) -> int:
    """Small, since each person's are stored."""
    return fingerprint(parts) % 2**40


@dataclass(frozen=True)
class Concern:
    """One problem."""

    facts: tuple[Fact, ...]  # the gravest first

    @property
    def lead(self) -> Fact:
        return self.facts[0]

    @cached_property
    def gpus(self) -> int | None:
        """Facts about the same thing are about the same GPUs."""
        most: dict[int | None, int] = {}
        for fact in self.facts:
            if fact.gpus is not None:
                most[fact.part] = max(fact.gpus, most.get(fact.part, 0))
        total = sum(most.values())
        return total if total or not self.at_least else None

    @cached_property
    def at_least(self) -> bool:
        return any(fact.at_least or fact.gpus is None for fact in self.facts)

    @cached_property
    def rank(self) -> tuple[float, int, float, str]:
        """An unknown number of GPUs could be any, so it comes first if it is critical, and never after none."""
        lead = self.lead
        unknown = float("inf") if lead.severity == Severity.CRITICAL else 0.5
        newness = lead.since.timestamp() if lead.since else 0
        return -(unknown if self.gpus is None else self.gpus), _URGENCY[lead.severity], -newness, lead.subject

    @cached_property
    def pressing(self) -> bool:
        """Where only the top of the list fits, these are named too, so that a night of failures hides no dead node."""
        return self.lead.severity == Severity.CRITICAL or any(fact.kind == "suspect_node" for fact in self.facts)

    @cached_property
    def version(self) -> int:
        return hash(self.facts)

    @cached_property
    def marks(self) -> frozenset[int]:
        return frozenset(item for fact in self.facts for item in fact.marks)

    @property
    def alerts(self) -> list[OpenAlert]:
        return [alert for fact in self.facts for alert in fact.alerts]

    @cached_property
    def silenced_until(self) -> datetime | None:
        """None unless all of it is silenced. A fact without an alert cannot be."""
        ends = [alert.silenced_until for alert in self.alerts]
        return min(filter(None, ends)) if all(ends) and all(fact.alerts for fact in self.facts) else None

    @property
    def acknowledged_by(self) -> str:
        """Empty unless all of its alerts are acknowledged."""
        names = dict.fromkeys(alert.acknowledged_by for alert in self.alerts)
        return "" if "" in names else ", ".join(names)

    def step_for(self, *, operator: bool) -> Step:
        remedies = (fact.remedy for fact in self.facts if fact.remedy and operator)
        return next(remedies, Step(self.lead.step, self.lead.path))


def concerns_in(facts: Iterable[Fact]) -> list[Concern]:
    by_subject = defaultdict(list)
    for fact in facts:
        by_subject[fact.subject].append(fact)
    return [Concern(tuple(sorted(found, key=lambda fact: _URGENCY[fact.severity]))) for found in by_subject.values()]
