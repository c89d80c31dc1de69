"""Adding, changing, pausing and archiving providers. The web form and `gpudeck apply`'s TOML file both end here."""

import hashlib
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.dispatch import Signal
from django.utils import timezone

from fleet import audit, encryption
from fleet.models import ChangeCounter, Feed, Provider
from fleet.polling.stores import retire_nodes
from fleet.providers.base import COMMON_SETTINGS, NAME_PATTERN, Adapter, Finding
from fleet.providers.errors import ProviderError
from fleet.providers.registry import kinds
from fleet.providers.settings import Setting, SettingsError, clean_settings, decode_text, nearest, target_lines
from fleet.providers.utils.deadline import Deadline
from fleet.sites import link_site

TEST_SECONDS = 20

provider_archived = Signal()

MAX_FILE_BYTES = 2**20


def adapter_for(kind: object) -> type[Adapter]:
    if not isinstance(kind, str):
        raise SettingsError({"kind": f"This setting is required. Valid: {', '.join(sorted(kinds()))}."})
    if kind.strip().lower() not in kinds():
        raise SettingsError({"kind": f"Unknown kind '{kind}'. {nearest(kind, kinds())}"})
    return kinds()[kind.strip().lower()]


def validate(
    name: str, adapter: type[Adapter], given: Mapping[str, Any], folder: Path, kept: Mapping[str, Any]
) -> dict[str, Any]:
    """The provider's complete settings: those given, checked, over those `kept` from before."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise SettingsError({"name": "Use up to 64 letters, digits, dots, dashes and underscores."})
    declared = [setting for setting in adapter.all_settings() if setting.name not in kept]
    values = {**kept, **clean_settings(declared, given, folder)}
    if problems := adapter.settings_problems(values):
        raise SettingsError(problems)
    return values


def test_connection(adapter: type[Adapter], values: Mapping[str, Any]) -> list[Finding]:
    return adapter(adapter.with_defaults(values), {}, Deadline(TEST_SECONDS)).test_connection()


def stored_secrets(provider: Provider) -> dict[str, Any]:
    """Empty when the key is lost, so that entering them again repairs the provider."""
    try:
        return encryption.decrypt(provider.secrets)
    except ProviderError:
        return {}


@transaction.atomic
def save_provider(name: str, adapter: type[Adapter], values: Mapping[str, Any]) -> str:
    """Takes validated values, and returns "created", "updated" or "unchanged"."""
    provider = Provider.objects.select_for_update(no_key=True).filter(name=name).first()
    outcome = "updated" if provider else "created"
    provider = provider or Provider(name=name, kind=adapter.kind)
    if provider.kind != adapter.kind:
        raise SettingsError({"kind": f"'{name}' is a {provider.kind} provider. Give another kind another name."})
    secret_names = {setting.name for setting in adapter.all_settings() if setting.type == "secret"}
    secrets = {key: value for key, value in values.items() if key in secret_names}
    plain = {key: value for key, value in values.items() if key not in secret_names}
    in_use = provider.pk and not (provider.archived_at or provider.needs_credentials)
    if in_use and (plain, secrets) == (provider.settings, stored_secrets(provider)):
        return "unchanged"
    before = _audit_values(provider) if provider.pk else None
    if _connection_settings(plain) != _connection_settings(provider.settings):
        provider.facts = {}
    old_site = provider.site
    provider.settings, provider.secrets = plain, encryption.encrypt(secrets)
    provider.site = plain.get("site") or name
    provider.archived_at = provider.token_expires_at = None
    _save(provider, old_site)
    audit.record("change" if before else "add", "provider", provider, before, _audit_values(provider))
    return outcome


@transaction.atomic
def set_paused(provider: Provider, paused: bool) -> None:
    provider.lock()
    provider.refresh_from_db()
    verb = "pause" if paused else "resume"
    audit.record(verb, "provider", provider, {"paused": provider.paused}, {"paused": paused})
    provider.settings["paused"] = paused
    _save(provider)


@transaction.atomic
def set_archived(provider: Provider, archived: bool) -> None:
    provider.lock()
    provider.refresh_from_db()
    verb = "archive" if archived else "restore"
    audit.record(verb, "provider", provider, {"archived": bool(provider.archived_at)}, {"archived": archived})
    provider.archived_at = timezone.now() if archived else None
    if provider.archived_at:
        retire_nodes(provider, provider.archived_at, keep=set())
        provider.reservations.all().delete()
        provider.quotas.all().delete()
        provider_archived.send(Provider, provider=provider)
    _save(provider)


def _audit_values(provider: Provider) -> audit.Values:
    given = {**provider.settings, **stored_secrets(provider)}
    declared = provider.adapter_class.all_settings()
    values = {setting.name: _for_audit(setting, given.get(setting.name)) for setting in declared}
    return {"kind": provider.kind, **values, "archived": provider.archived_at is not None}


def _for_audit(setting: Setting, value: Any) -> Any:
    if setting.type in ("secret", "command"):  # a command's words can include a password
        return audit.Secret(value)
    if setting.type == "flag":
        return bool(setting.default if value is None else value)
    if setting.type == "pem" and value:
        return f"text with SHA-256 {hashlib.sha256(value.encode()).hexdigest()[:16]}"
    return target_lines(value) if setting.type == "targets" and value else value


def _connection_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    common = {setting.name for setting in COMMON_SETTINGS}
    return {key: value for key, value in settings.items() if key not in common}


def _save(provider: Provider, old_site: str = "") -> None:
    provider.save()
    sync_feeds(provider)
    # Dropping the lease discards a poll that is under way with the old settings.
    due_at = None if provider.paused or provider.archived_at else timezone.now()
    provider.feeds.update(due_at=due_at, dispatched_at=None, lease="", leased_until=None)
    for site in {old_site, provider.site}:
        link_site(site)
    ChangeCounter.bump("providers")


def add_detected_providers() -> list[str]:
    """Adds the providers that this machine itself is, unless one of that kind or name exists."""
    added = []
    for adapter in kinds().values():
        found = adapter.detect()
        if found and not Provider.objects.filter(Q(kind=adapter.kind) | Q(name=found[0])).exists():
            save_provider(found[0], adapter, found[1])
            added.append(f"{found[0]} ({adapter.title})")
    return added


def sync_feeds(provider: Provider) -> None:
    """Gives the provider the feeds that its adapter declares, which an upgrade can change."""
    if provider.kind not in kinds():
        return
    adapter = provider.adapter_class
    interval = provider.settings.get("interval") or adapter.default_interval
    due_at = None if provider.paused or provider.archived_at else timezone.now()
    provider.feeds.exclude(name__in=[spec.name for spec in adapter.feeds]).delete()
    for spec in adapter.feeds:
        values = {"interval": spec.seconds or interval * spec.every, "essential": spec.essential}
        Feed.objects.update_or_create(
            provider=provider, name=spec.name, defaults=values, create_defaults={**values, "due_at": due_at}
        )


class FileError(Exception):
    """All that is wrong with a TOML file of providers."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


@dataclass(frozen=True)
class Entry:
    """One validated provider from a TOML file."""

    name: str
    adapter: type[Adapter]
    values: dict[str, Any]

    def findings(self, *, connect: bool) -> list[Finding]:
        if connect:
            return test_connection(self.adapter, self.values)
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
            outcomes[entry.name] = save_provider(entry.name, entry.adapter, entry.values)
        except SettingsError as error:
            raise FileError(*_located(entry.name, error)) from None
    return outcomes


def _entry(name: str, table: dict[str, Any], folder: Path) -> Entry:
    if "kind" not in table and (typo := next((key for key in table if "Did you" in nearest(key, ["kind"])), None)):
        raise SettingsError({typo: "Unknown setting. Did you mean 'kind'?"})
    adapter = adapter_for(table.get("kind"))
    given = {key: value for key, value in table.items() if key != "kind"}
    return Entry(name, adapter, validate(name, adapter, given, folder, kept={}))


def _located(name: str, error: SettingsError) -> list[str]:
    return [f"providers.{name}.{key}: {problem}" for key, problem in error.problems.items()]


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise FileError(f"It cannot be read: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise FileError("It is larger than the 1 MiB limit.")
    try:
        text = re.sub(r"\r\n?", "\n", decode_text(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1  # `object` is the data after any byte order mark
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
