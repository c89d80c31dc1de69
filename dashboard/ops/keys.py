"""Where encrypted values are stored, and moving them to a new key."""

import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db import transaction
from django.db.models import Model

from dashboard.ops.files import OpsError, replacing
from fleet import audit, encryption

# Every field that holds what `encryption.encrypt` returns. tests/releases fails if one is missing.
ENCRYPTED_FIELDS = {"fleet.Provider": "secrets", "alerts.Destination": "secret"}


@dataclass(frozen=True)
class EncryptedValue:
    row: Model
    field: str

    def __str__(self) -> str:
        return f"{self.row._meta.verbose_name} {self.row}"

    @property
    def value(self) -> str:
        return str(getattr(self.row, self.field))

    @property
    def key(self) -> str | None:
        """The key that opens it, if we have that."""
        return encryption.key_of(self.value, encryption.keys())


def fingerprint(key: str) -> str:
    return hashlib.sha256(f"gpudeck key fingerprint:{key}".encode()).hexdigest()[:12]


def encrypted_values() -> Iterator[EncryptedValue]:
    for label, field in ENCRYPTED_FIELDS.items():
        for row in apps.get_model(label)._default_manager.exclude(**{field: ""}).order_by("pk"):
            yield EncryptedValue(row, field)


def unreadable() -> list[str]:
    return [str(stored) for stored in encrypted_values() if stored.key is None]


def rotate() -> int:
    """Returns how many values it moved. The earlier keys stay usable, so it can be interrupted at any point."""
    with (settings.HOME / "key.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if lost := unreadable():
            raise OpsError(
                f"no key here opens the credentials of: {', '.join(lost)}. "
                "Set GPUDECK_OLD_ENCRYPTION_KEY to the key that encrypted them, or enter them again."
            )
        if path := encryption.key_file():
            _add_key(path)
        elif len(set(encryption.keys())) == 1:
            raise OpsError(
                "the key comes from GPUDECK_ENCRYPTION_KEY. Set that to the new key and GPUDECK_OLD_ENCRYPTION_KEY "
                "to the present one, restart every gpudeck process with both, and run this again."
            )
        with transaction.atomic():
            moved = sum(_reencrypt(stored) for stored in encrypted_values())
            audit.record("rotate", "installation", "the encryption key", after={"credentials encrypted anew": moved})
            return moved


def _add_key(path: Path) -> None:
    before = path.stat()
    with replacing(path.resolve()) as draft:
        draft.write_text("\n".join([secrets.token_urlsafe(48), *encryption.keys_in(path.read_text())]) + "\n")
        if os.geteuid() == 0:  # run with sudo: the service must still be able to read it
            os.chown(draft, before.st_uid, before.st_gid)


def _reencrypt(stored: EncryptedValue) -> int:
    moved: dict[str, Any] = {stored.field: encryption.reencrypt(stored.value, encryption.keys())}
    if moved[stored.field] == stored.value:
        return 0
    # Credentials that were entered meanwhile are left alone: they have the new key already.
    unchanged = type(stored.row)._default_manager.filter(pk=stored.row.pk, **{stored.field: stored.value})
    return unchanged.update(**moved)
