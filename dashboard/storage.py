"""The storage of static files."""

import hashlib
from functools import lru_cache
from pathlib import Path

from django.conf import settings
from django.contrib.staticfiles import finders
from django.core.files.storage import FileSystemStorage


class VersionedStorage(FileSystemStorage):
    """Puts a digest of each file in its address, so that browsers fetch it anew after an upgrade."""

    def url(self, name: str | None) -> str:
        return f"{settings.STATIC_URL}{name}?v={_digest(name or '')}"


@lru_cache(maxsize=512)
def _digest(name: str) -> str:
    found = finders.find(name)
    path = Path(found) if isinstance(found, str) else None
    return hashlib.sha256(path.read_bytes()).hexdigest()[:10] if path and path.is_file() else ""
