"""GPUDECK_HOME: the folder that holds the keys, and in embedded mode the database and the broker."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from django.core.exceptions import ImproperlyConfigured


def prepare_home() -> Path:
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    home = Path(os.environ.get("GPUDECK_HOME") or Path(data, "gpudeck")).expanduser().absolute()
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not os.access(home, os.W_OK):
            raise PermissionError(0, "it is not writable")
    except OSError as error:
        raise ImproperlyConfigured(f"GPUDECK_HOME: cannot use the folder {home}: {error.strerror}.") from None
    return home


def own_key(path: Path) -> str:
    """Made on first use. Linked into place, so that processes which start together agree on one key."""
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(secrets.token_urlsafe(48))
            draft.flush()
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    try:
        key = path.read_text().strip()
    except (OSError, UnicodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not text"
        raise ImproperlyConfigured(f"cannot read {path}: {why}. Restore it, and let this user read it.") from None
    if not key:
        raise ImproperlyConfigured(f"{path} is empty. Restore it, or delete it to have a new key made.")
    return key
