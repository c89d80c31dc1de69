"""kombu's filesystem transport, with messages that appear whole. The stock one can read a half-written file."""

import contextlib
import os
import time
import uuid
from pathlib import Path
from queue import Empty
from typing import Any

from kombu.transport import filesystem, virtual
from kombu.utils.json import dumps, loads

MAX_WAIT_SECONDS = 0.3


class Channel(filesystem.Channel):
    # Without fan-out, the routing table can stay in memory rather than in files that workers race for.
    supports_fanout = False

    def get_table(self, exchange: str) -> Any:
        return virtual.Channel.get_table(self, exchange)

    def _folder(self, queue: str) -> Path:
        return Path(self.data_folder_in, queue)

    def _put(self, queue: str, payload: Any, **kwargs: Any) -> None:  # type: ignore[override]
        folder = self._folder(queue)
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"{time.time_ns()}-{uuid.uuid4().hex}.draft"
        try:
            draft.write_text(dumps(payload))
            draft.rename(draft.with_suffix(".msg"))
        finally:
            draft.unlink(missing_ok=True)

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        for name in sorted(self._names(queue)):
            path = self._folder(queue) / name
            try:
                text = path.read_text()
                path.unlink()  # of the workers that read it, only one gets past this
                return loads(text)
            except (FileNotFoundError, ValueError):  # taken by another worker, or left empty by a power cut
                continue
        raise Empty

    def _size(self, queue: str) -> int:
        return len(self._names(queue))

    def _names(self, queue: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return [name for name in os.listdir(self._folder(queue)) if name.endswith(".msg")]  # noqa: PTH208 (quicker)
        return []


class Transport(filesystem.Transport):
    Channel = Channel

    def drain_events(self, connection: Any, timeout: float | None = None) -> None:  # type: ignore[override]
        """A worker waits for a message twice more before it obeys a stop signal. Celery's own waits are 2 s each."""
        super().drain_events(connection, timeout and min(timeout, MAX_WAIT_SECONDS))
