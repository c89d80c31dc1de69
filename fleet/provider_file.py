"""The TOML file that `gpudeck apply` reads."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from django.db import transaction

from fleet import configuration
from fleet.providers.base import Adapter, Finding
from fleet.providers.settings import SettingsError, decode_text, nearest

MAX_BYTES = 2**20


class FileError(Exception):
    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


@dataclass(frozen=True)
class Entry:
    name: str
    adapter: type[Adapter]
    values: dict[str, Any]

    def findings(self, *, connect: bool) -> list[Finding]:
        if connect:
            return configuration.test_connection(self.adapter, self.values)
        variables = [value["env"] for value in self.values.values() if isinstance(value, Mapping) and "env" in value]
        unset = [name for name in variables if not os.environ.get(name)]
        return [Finding("warning", f"{name} is not set here. It must be set where gpudeck runs.") for name in unset]


def read_provider_file(path: Path) -> list[Entry]:
    document = _parse(path)
    problems = [f"Unknown key '{key}'. {nearest(key, ['providers'])}" for key in document if key != "providers"]
    tables = document.get("providers")
    if not isinstance(tables, dict) or not tables:
        raise FileError(*problems, "It defines no provider. Each is a table such as [providers.hpc].")
    entries = []
    for name, table in tables.items():
        if not isinstance(table, dict):
            problems.append(f"providers.{name}: Settings belong in a named table, such as [providers.hpc].")
            continue
        try:
            entries.append(_entry(name, table, path.parent))
        except SettingsError as error:
            problems += _located(name, error)
    if problems:
        raise FileError(*problems)
    return entries


@transaction.atomic
def save_entries(entries: list[Entry]) -> dict[str, str]:
    outcomes = {}
    for entry in entries:
        try:
            outcomes[entry.name] = configuration.save_provider(entry.name, entry.adapter, entry.values)
        except SettingsError as error:
            raise FileError(*_located(entry.name, error)) from None
    return outcomes


def _entry(name: str, table: dict[str, Any], folder: Path) -> Entry:
    if "kind" not in table and (typo := next((key for key in table if "Did you" in nearest(key, ["kind"])), None)):
        raise SettingsError({typo: "Unknown setting. Did you mean 'kind'?"})
    adapter = configuration.adapter_for(table.get("kind"))
    given = {key: value for key, value in table.items() if key != "kind"}
    return Entry(name, adapter, configuration.validate(name, adapter, given, folder, kept={}))


def _located(name: str, error: SettingsError) -> list[str]:
    return [f"providers.{name}.{key}: {problem}" for key, problem in error.problems.items()]


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise FileError(f"It cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise FileError("It is larger than the 1 MiB limit.")
    try:
        text = re.sub(r"\r\n?", "\n", decode_text(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FileError(f"Line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise FileError(f"It is not valid TOML: {error}.{_hint(text, str(error))}") from None
    except RecursionError:
        raise FileError("It is nested too deeply.") from None


def _hint(text: str, error: str) -> str:
    """The line itself is never shown: it may hold a token."""
    found = re.search(r"line (\d+)", error)
    line = text.split("\n")[int(found[1]) - 1] if found else ""
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return ' Use straight quotes ("), not curly ones.'
    if "\u00a0" in line:
        return " The line holds a non-breaking space; type an ordinary one."
    if "\\" in line:
        return " Put a path with backslashes in single quotes."
    return " Text needs quotes, and true and false are lower case." if "Invalid value" in error else ""
