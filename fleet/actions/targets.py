"""What the action engine needs to know about a kind of thing that can be acted on."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
from django.db import models

from fleet.models import Action, Provider
from fleet.permissions import Actor
from fleet.providers.base import Ability, Adapter, Evidence, Order, Plan

T = TypeVar("T", bound=models.Model)


class Refusal(Exception):
    """An action that is not accepted, or not sent. `status` is the HTTP status that says so."""

    status = 409


class Forbidden(Refusal):
    status = 403


class Invalid(Refusal):
    status = 422


@dataclass(frozen=True)
class Verb:
    name: str
    label: str
    destructive: bool = False
    needs_reason: bool = False
    adds_up: bool = False  # asking twice means twice as much
    whole_group: bool = False  # it is about the target's group, so the target's own attempt does not matter
    in_rows: bool = True  # False: only on the target's own page
    in_bulk: bool = True
    own_params: tuple[str, ...] = ()  # those that `Targets.vet` checks


class Subject(msgspec.Struct, frozen=True):
    provider: Provider
    label: str
    owner: str | None
    attempt: str = ""
    group: str = ""


class Targets(ABC, Generic[T]):
    name: ClassVar[str]
    verbs: ClassVar[tuple[Verb, ...]]
    model: type[T]

    def verb(self, name: str) -> Verb | None:
        return next((verb for verb in self.verbs if verb.name == name), None)

    @property
    def bulk_verbs(self) -> list[Verb]:
        return [verb for verb in self.verbs if verb.in_bulk]

    @abstractmethod
    def subject(self, target: T) -> Subject: ...

    @abstractmethod
    def abilities(self, adapter: Adapter, target: T) -> dict[str, Ability]: ...

    def vet(self, actor: Actor, target: T, verb: str, params: Mapping[str, Any]) -> None:
        """Raises a Refusal if the parameters are not acceptable."""

    @abstractmethod
    def plan(self, adapter: Adapter, action: Action, order: Order, target: T) -> Plan:
        """Reads the target again, and raises a Refusal if it is no longer what the person saw."""

    @abstractmethod
    def check(self, adapter: Adapter, action: Action, order: Order, target: T) -> Evidence: ...

    @abstractmethod
    def store(self, provider: Provider, evidence: Evidence, observed_at: datetime) -> None: ...


_registered: dict[str, Targets[Any]] = {}


def register_targets(targets: Targets[Any]) -> None:
    _registered[targets.name] = targets


def targets_named(name: str) -> Targets[Any]:
    return _registered[name]


def targets_of(target: models.Model) -> Targets[Any]:
    return next(targets for targets in _registered.values() if isinstance(target, targets.model))


def require(abilities: Mapping[str, Ability], verb: str) -> Ability:
    blocked = abilities[verb].blocked if verb in abilities else "This action does not apply here."
    if blocked:
        raise Refusal(blocked)
    return abilities[verb]
