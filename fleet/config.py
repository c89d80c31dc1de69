"""Adding, changing, renaming, pausing and archiving providers. The web form and `gpudeck apply` both end here."""

import contextlib
import hashlib
import os
import re
import time
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.dispatch import Signal
from django.utils import timezone

from fleet import audit, clusters, encryption
from fleet.broker import POLL_QUEUE, enqueue
from fleet.clusters import providers_joined as providers_joined
from fleet.models import ChangeCounter, Feed, Provider
from fleet.polling.projects import unlist_projects
from fleet.polling.stores import retire_nodes
from fleet.providers.base import COMMON_SETTINGS, NAME_PATTERN, Adapter, Finding
from fleet.providers.errors import ProviderError
from fleet.providers.identity import ClusterIdentity
from fleet.providers.registry import kinds
from fleet.providers.settings import Setting, SettingsError, clean_settings, decode_text, nearest, target_lines
from fleet.providers.utils.deadline import Deadline
from fleet.racks import racks_by_node
from fleet.sites import link_site

TEST_SECONDS = 20
IDENTIFY_SECONDS = 5
REQUEST_SECONDS = 5  # of archiving or deleting; a worker does the rest
MAX_FORMER_NAMES = 20
NAME_TAKEN = "A provider with this name exists, perhaps archived."

provider_archived = Signal()  # sent with the `provider` and `stop_at`, until each receiver answers that it is done
# Sent inside each transaction of a deletion, with the `provider` and the `rows` that go if they are still its own.
provider_deleting = Signal()

MAX_FILE_BYTES = 2**20


def adapter_for(kind: object) -> type[Adapter]:
    if not isinstance(kind, str):
        raise SettingsError({"kind": f"This setting is required. Valid: {', '.join(sorted(kinds()))}."})
    if kind.strip().lower() not in kinds():
        raise SettingsError({"kind": f"Unknown kind '{kind}'. {nearest(kind, kinds())}"})
    return kinds()[kind.strip().lower()]


def _check_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise SettingsError({"name": "Use up to 64 letters, digits, dots, dashes and underscores."})


def validate(
    name: str, adapter: type[Adapter], given: Mapping[str, Any], folder: Path, kept: Mapping[str, Any]
) -> dict[str, Any]:
    """The provider's complete settings: those given, checked, over those `kept` from before."""
    _check_name(name)
    declared = [setting for setting in adapter.all_settings() if setting.name not in kept]
    values = {**kept, **clean_settings(declared, given, folder)}
    if problems := adapter.settings_problems(values):
        raise SettingsError(problems)
    try:
        racks_by_node(values.get("racks", ""))
    except ValueError as error:
        raise SettingsError({"racks": f"The racks cannot be read: {error}."}) from None
    return values


def test_connection(adapter: type[Adapter], values: Mapping[str, Any]) -> list[Finding]:
    return adapter(adapter.with_defaults(values), {}, Deadline(TEST_SECONDS)).test_connection()


def already_connected(
    adapter: type[Adapter], values: Mapping[str, Any], besides: Provider | None = None
) -> list[Provider]:
    """The providers of the cluster that these settings lead to. If it does not answer, the settings alone decide."""
    providers = [item for item in Provider.objects.filter(kind=adapter.kind, deleting=False) if item != besides]
    if not providers:
        return []
    asked = adapter(adapter.with_defaults(values), {}, Deadline(IDENTIFY_SECONDS))
    with contextlib.suppress(ProviderError):
        asked.learn_identity()
    return clusters.matching(adapter.kind, asked.identity(), providers)


def stored_secrets(provider: Provider) -> dict[str, Any]:
    """Empty when the key is lost, so that entering them again repairs the provider."""
    try:
        return encryption.decrypt(provider.secrets)
    except ProviderError:
        return {}


@transaction.atomic
def save_provider(name: str, adapter: type[Adapter], values: Mapping[str, Any]) -> str:
    """Takes validated values, and returns "created", "updated" or "unchanged"."""
    providers = clusters.lock_all()
    provider = Provider.objects.filter(name=name).first()
    outcome = "updated" if provider else "created"
    provider = provider or Provider(name=name, kind=adapter.kind, default_site=_default_site(name, providers))
    _refuse_if_deleting(provider)
    if provider.kind != adapter.kind:
        raise SettingsError({"kind": f"'{name}' is a {provider.kind} provider. Give another kind another name."})
    secret_names = {setting.name for setting in adapter.all_settings() if setting.type == "secret"}
    secrets = {key: value for key, value in values.items() if key in secret_names}
    plain = {key: value for key, value in values.items() if key not in secret_names}
    in_use = provider.pk and not (provider.archived_at or provider.needs_credentials)
    if in_use and (plain, secrets) == (provider.settings, stored_secrets(provider)):
        return "unchanged"
    before = audit_values(provider) if provider.pk else None
    if _connection_settings(adapter, plain) != _connection_settings(adapter, provider.settings):
        provider.facts = {}
    old_site, old_setting = provider.site, provider.settings.get("site")
    provider.settings, provider.secrets = plain, encryption.encrypt(secrets)
    if not before or plain.get("site") != old_setting:
        provider.site = plain.get("site") or provider.default_site or name
    provider.archived_at = provider.token_expires_at = None
    provider.save()
    known, identity = clusters.stored_identity(provider), clusters.read_identity(provider)
    if known.shares_address(identity):
        identity = known.updated(identity)
    else:  # what it had learned was of its old address
        identity = ClusterIdentity(identity.addresses)
        unlist_projects(provider)
    clusters.identify(provider, identity, is_new=not before)
    if old_site not in ("", provider.site):
        clusters.place(clusters.lock_all(), {old_site})
        provider.refresh_from_db()
    _release_name(name, providers)
    _save(provider, old_site)
    audit.record("change" if before else "add", "provider", provider, before, audit_values(provider))
    return outcome


def _default_site(name: str, providers: list[Provider]) -> str:
    """A renamed provider keeps its site, which a newcomer under its old name must not fall into."""
    if name not in {item.default_site for item in providers}:
        return ""
    taken = {site for item in providers for site in (item.name, item.site, item.default_site)}
    return next(site for number in count(2) if (site := f"{name[:58]}-{number}") not in taken)


def _release_name(name: str, providers: list[Provider]) -> None:
    for item in providers:
        if name in item.former_names:
            Provider.objects.filter(pk=item.pk).update(former_names=[old for old in item.former_names if old != name])


def _refuse_if_deleting(provider: Provider) -> None:
    if provider.deleting:
        raise SettingsError({"name": f"'{provider.name}' is being deleted."})


@transaction.atomic
def rename_provider(provider: Provider, name: str) -> None:
    _check_name(name)
    providers = clusters.lock_all()
    provider.refresh_from_db()
    _refuse_if_deleting(provider)
    if name == provider.name:
        return
    if any(item.name == name for item in providers):
        raise SettingsError({"name": NAME_TAKEN})
    _release_name(name, providers)
    old, provider.name = provider.name, name
    provider.default_site = provider.default_site or old
    provider.former_names = [*(item for item in provider.former_names if item != name), old][-MAX_FORMER_NAMES:]
    provider.save(update_fields=["name", "default_site", "former_names"])
    audit.record("rename", "provider", provider, {"name": old}, {"name": name})
    ChangeCounter.bump("providers")


@transaction.atomic
def set_paused(provider: Provider, paused: bool) -> None:
    provider.lock()
    provider.refresh_from_db()
    verb = "pause" if paused else "resume"
    audit.record(verb, "provider", provider, {"paused": provider.paused}, {"paused": paused})
    provider.settings["paused"] = paused
    _save(provider)


def set_archived(provider: Provider, archived: bool) -> None:
    mark_archived(provider, archived)
    if archived and not finish_archiving(provider, time.monotonic() + REQUEST_SECONDS):
        enqueue("fleet.tasks.finish_deletions", POLL_QUEUE)


def finish_archiving(provider: Provider, stop_at: float) -> bool:
    """False if it is not done in time."""
    return all(done for _, done in provider_archived.send(Provider, provider=provider, stop_at=stop_at))


@transaction.atomic
def mark_archived(provider: Provider, archived: bool) -> None:
    provider.lock()
    provider.refresh_from_db()
    _refuse_if_deleting(provider)
    verb = "archive" if archived else "restore"
    audit.record(verb, "provider", provider, {"archived": bool(provider.archived_at)}, {"archived": archived})
    provider.archived_at = timezone.now() if archived else None
    if provider.archived_at:
        retire_nodes(provider, provider.archived_at, keep=set())
        provider.reservations.all().delete()
        provider.quotas.all().delete()
        unlist_projects(provider)
    _save(provider)


def audit_values(provider: Provider) -> audit.Values:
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


def _connection_settings(adapter: type[Adapter], settings: Mapping[str, Any]) -> dict[str, Any]:
    others = {setting.name for setting in adapter.all_settings() if setting.keeps_facts or setting in COMMON_SETTINGS}
    return {key: value for key, value in settings.items() if key not in others}


def _save(provider: Provider, old_site: str = "") -> None:
    provider.save()
    sync_feeds(provider)
    # Dropping the lease discards a poll that is under way with the old settings.
    due_at = None if provider.paused or provider.archived_at else timezone.now()
    provider.feeds.update(due_at=due_at, dispatched_at=None, lease="", leased_until=None, last_progress=None)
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
    specs = adapter.feeds_for(provider.settings)
    provider.feeds.exclude(name__in=[spec.name for spec in specs]).delete()
    for spec in specs:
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
            _refuse_former_name(entry)
            outcomes[entry.name] = save_provider(entry.name, entry.adapter, entry.values)
        except SettingsError as error:
            raise FileError(*_located(entry.name, error)) from None
    return outcomes


def _refuse_former_name(entry: Entry) -> None:
    """A file that missed a rename would add the provider again. With another address, the name is free."""
    identity = entry.adapter(entry.adapter.with_defaults(entry.values), {}, Deadline(0)).identity()
    for provider in Provider.objects.filter(kind=entry.adapter.kind, deleting=False):
        same = not identity.addresses or identity.shares_address(clusters.stored_identity(provider))
        if same and entry.name in provider.former_names:
            advice = f"Call its table [providers.{provider.name}]."
            raise SettingsError({"name": f"'{entry.name}' was renamed to '{provider.name}'. {advice}"})


def former_owners(entries: list[Entry]) -> dict[str, str]:
    """For those of the entries' names that a provider had before it was renamed: its name now."""
    names = {entry.name for entry in entries}
    return {old: item.name for item in Provider.objects.all() for old in item.former_names if old in names}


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
