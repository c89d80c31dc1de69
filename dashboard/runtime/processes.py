"""Which of this host's processes run, and how the others died: one file for each run, in GPUDECK_HOME.

A process locks its file, and deletes it when it is stopped. So a file with no lock marks a death, even by `kill -9`.
That needs neither a supervisor nor the database, which may be the very reason why the process cannot start.
"""

import contextlib
import fcntl
import logging
import os
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dashboard.runtime.logging import LineFormatter

logger = logging.getLogger(__name__)

FOLDER = "processes"
# A process keeps dying if it has died this often within this time.
DEATHS, RECENT_SECONDS = 3, 600
_READY, _ERROR = "ready", "error: "


@dataclass(frozen=True)
class Run:
    """One run of a process, as read from its file."""

    path: Path
    process: str
    pid: str
    running: bool
    ready: bool  # it got as far as doing its work
    error: str
    age: float  # seconds since its last line


def runs(home: Path) -> list[Run]:
    """The oldest first."""
    found = []
    for path in (home / FOLDER).glob("*.*.*"):
        with contextlib.suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                running = False
            except BlockingIOError:
                running = True
            lines = file.read().splitlines()
            errors = [line.removeprefix(_ERROR) for line in lines if line.startswith(_ERROR)]
            process, pid, _ = path.name.split(".", 2)
            age = max(0, time.time() - path.stat().st_mtime)
            found.append(Run(path, process, pid, running, _READY in lines, "".join(errors[-1:]), age))
    return sorted(found, key=lambda run: -run.age)


def wait_until_prepared() -> None:
    """For a supervised process, before it first uses the database. It ends here if the supervisor has died."""
    gate = socket.socket(fileno=0)
    prepared = gate.recv(1, socket.MSG_PEEK)  # the byte stays, for the other processes and for later ones
    gate.detach()
    if not prepared:
        sys.exit()


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


@dataclass(frozen=True)
class Record:
    """Writes to the file of one run. A full disk must not keep a process from running."""

    path: Path

    def ready(self) -> None:
        self._add(_READY)

    def failed(self, error: str) -> None:
        from fleet.providers.utils.text import clean  # its package loads an HTTP client, which a supervisor never needs

        self._add(_ERROR + clean(LineFormatter().redact(" ".join(error.split())), 500))

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()

    def _add(self, line: str) -> None:
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(f"{line}\n")
        except OSError as error:
            logger.warning("Cannot write %s: %s", self.path, error.strerror)


@contextlib.contextmanager
def locked_record(home: Path, process: str) -> Iterator[Record]:
    """Creates the file of this run, and removes those of deaths that are no longer recent."""
    path = home / FOLDER / f"{process}.{os.getpid()}.{time.time_ns()}"  # containers share pids
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, exist_ok=True)
            for run in runs(home):
                if not run.running and run.age > RECENT_SECONDS:
                    Record(run.path).discard()
            fcntl.flock(stack.enter_context(path.open("x")), fcntl.LOCK_EX)
        yield Record(path)
