"""Who is to be linked, and the roster of a provider's own users."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from django.core.exceptions import ValidationError
from django.core.validators import validate_email

from dashboard.people.models import AddressPattern
from fleet.models import Provider

PLACEHOLDER = "{name}"
MAX_ADDRESS = 254
USUAL_SERVICES = ["root", "slurm", "nobody", "gpudeck", "jovyan"]

_PLAIN_NAME = re.compile(r"[A-Za-z0-9._+@-]+")  # no quotes, and nothing by which a mail server routes elsewhere


@dataclass
class Entry:
    provider: Provider | None  # None only with a `fault`
    name: str
    line: int | None = None  # in a file
    account: str = ""  # as the admin gave it
    email: str = ""
    first_name: str = ""
    last_name: str = ""
    role: str = ""
    fault: str = ""  # why it cannot be done
    left_out: str = ""  # why it is not wanted


@dataclass
class Roster:
    entries: list[Entry]
    pattern: AddressPattern | None = None  # for a provider's users: what is to be stored. None for a file
    notices: list[str] = field(default_factory=list)


def is_address(text: str) -> bool:
    try:
        validate_email(text)
    except ValidationError:
        return False
    return len(text) <= MAX_ADDRESS


def why_no_pattern(pattern: str) -> str:
    if pattern.count(PLACEHOLDER) != 1 or {"{", "}"} & set(pattern.replace(PLACEHOLDER, "")):
        return f"Write {PLACEHOLDER} once, where the user name goes, as in {PLACEHOLDER}@uni.example."
    if pattern == PLACEHOLDER or (is_address(pattern.replace(PLACEHOLDER, "a")) and "{" not in pattern.split("@")[-1]):
        return ""
    return f"This makes no e-mail address. Write it as {PLACEHOLDER}@uni.example."


def pattern_of(provider: Provider) -> AddressPattern:
    stored = AddressPattern.objects.filter(provider=provider).first()
    return stored or AddressPattern(provider=provider, left_out=USUAL_SERVICES)


def of_provider(pattern: AddressPattern, names: Iterable[str]) -> Roster:
    return Roster([_entry(pattern, name) for name in sorted(names)], pattern)


def _entry(pattern: AddressPattern, name: str) -> Entry:
    entry = Entry(pattern.provider, name)
    if any(name == text or fnmatchcase(name, text) for text in pattern.left_out):
        entry.left_out = "It is among the names to leave out."
    elif pattern.pattern:
        address = pattern.pattern.replace(PLACEHOLDER, name)
        if _PLAIN_NAME.fullmatch(name) and is_address(address):
            entry.email = address
        else:
            entry.fault = "The pattern makes no e-mail address of this name. Give theirs in a file."
    return entry
