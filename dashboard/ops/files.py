"""Writing a file whole or not at all, and the error of every operation."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


class OpsError(Exception):
    """An operation refused or gave up. Its text names the cause, and what to do."""


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty draft that only its owner can read. It takes the place of `path` once it is whole and on disk."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name[:80]}.", suffix=".draft")
    os.close(descriptor)
    draft = Path(name)
    try:
        yield draft
        _sync(draft)
        draft.replace(path)
        with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
            _sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
