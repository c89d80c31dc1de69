"""Running one of gpudeck's commands in a fork of the supervisor. Linux only.

Django and Celery are then loaded once, not by each process: they start sooner, and share that memory.
"""

import contextlib
import ctypes
import gc
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from django.db import connections

from dashboard.celery import app as celery
from dashboard.cli.main import app as commands

_SHARED = ("celery.bin.celery", "celery.apps.worker", "celery.worker.consumer")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Fork:
    """As much of `Popen` as the supervisor uses. The caller must have no other thread, and no broker connection."""

    def __init__(self, arguments: Sequence[str], folder: Path, prepare: Callable[[], None]) -> None:
        self.returncode: int | None = None
        for module in (*_SHARED, *celery.conf.include):
            import_module(module)
        connections.close_all()
        sys.stdout.flush()
        sys.stderr.flush()
        gc.freeze()  # or the child's collector would write to, and so copy, every page that it shares
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # until the child has its own handlers
        try:
            self.pid = os.fork()
            if self.pid == 0:
                status = 1
                try:
                    _detach(folder)
                    prepare()
                    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
                    status = _run(arguments)
                except Exception:
                    traceback.print_exc()
                finally:
                    os._exit(status)  # never back into the supervisor's code, whose clean-up ends everything
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def poll(self) -> int | None:
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def terminate(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGTERM)

    def wait(self, timeout: float = float("inf")) -> int:
        give_up_at = time.monotonic() + timeout
        while (status := self.poll()) is None:
            if time.monotonic() >= give_up_at:
                raise subprocess.TimeoutExpired("gpudeck", timeout)
            time.sleep(0.02)
        return status


def _detach(folder: Path) -> None:
    os.setsid()
    os.chdir(folder)
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    # The supervisor's locks and sockets are let go. Their numbers stay taken, since its objects still name them.
    inherited = [int(path.name) for path in Path("/proc/self/fd").iterdir()]
    nothing = os.open(os.devnull, os.O_RDONLY)
    for descriptor in {0, *inherited} - {1, 2, nothing}:
        os.dup2(nothing, descriptor, inheritable=descriptor == 0)


def _run(arguments: Sequence[str]) -> int:
    sys.argv = ["gpudeck", *arguments]
    _show_in_ps(sys.argv)
    try:
        commands(arguments, prog_name="gpudeck")
    except SystemExit as end:
        if isinstance(end.code, int):
            return end.code
        if end.code is not None:
            print(end.code, file=sys.stderr)
            return 1
    finally:
        sys.stdout.flush()
    return 0


def _show_in_ps(words: Sequence[str]) -> None:
    """Overwrites the supervisor's command line, as far as its room goes. Python has kept a copy."""
    with contextlib.suppress(OSError, ValueError):
        start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
        if 0 < start < end:
            title = "\0".join(words).encode()[: end - start - 1]
            ctypes.memmove(start, title.ljust(end - start, b"\0"), end - start)
