"""Keeps the processes of `gpudeck up` running, and ends them all together.

It uses no model and no Celery. Loading them would add a fifth to the memory of an embedded installation.
"""

import contextlib
import ctypes
import http.client
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

from dashboard.runtime.environment import LISTENING_AT
from dashboard.runtime.processes import DEATHS, RECENT_SECONDS, Record, Run, runs

logger = logging.getLogger(__name__)

GRACE_SECONDS = 4
MAX_RESTART_DELAY = 30
PR_SET_PDEATHSIG = 1
# With -P, a `jobs` or `dashboard` in the working directory is not imported in place of ours.
GPUDECK = (sys.executable, "-P", "-m", "dashboard.cli.entry")


@dataclass
class Child:
    """One of gpudeck's commands, which is restarted whenever it ends."""

    name: str
    arguments: list[str]
    home: Path
    once: bool = False  # it is done when it succeeds
    recorded: bool = False  # it keeps a record, which says when it is ready and why it died
    sockets: tuple[int, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    process: subprocess.Popen[bytes] | None = None
    started_at: float = 0
    start_after: float = 0
    delay: float = 0
    deaths: list[float] = field(default_factory=list)  # the recent ones
    keeps_dying: bool = False

    def keep_running(self, gate: socket.socket) -> None:
        now = time.monotonic()
        steady = now - self.started_at > MAX_RESTART_DELAY
        if self.once and self.process and self.process.poll() == 0:
            self.process, self.start_after, self.keeps_dying = None, math.inf, False
        if self.process and (status := self.process.poll()) is not None:
            self.delay = 0.5 if steady else min(max(0.5, 2 * self.delay), MAX_RESTART_DELAY)
            self._report_death(status, now)
            self.signal_group(signal.SIGKILL)  # whatever it left behind
            self.process, self.start_after = None, now + self.delay
        if self.process and self.keeps_dying and steady:
            logger.info("%s is running again", self.name)
            self.keeps_dying = False
        if self.process is None and now >= self.start_after:
            self.started_at = now
            self.process = self._start(gate)

    def _report_death(self, status: int, now: float) -> None:
        run = self.run()
        if not (why := run and run.error):
            why = f"killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
            if run:
                Record(run.path).failed(why)
        self.deaths = [*(at for at in self.deaths if now - at <= RECENT_SECONDS), now]
        self.keeps_dying = len(self.deaths) >= DEATHS
        if self.keeps_dying:
            logger.error("%s keeps dying, and is restarted in %g s. Its last error: %s", self.name, self.delay, why)
        else:
            logger.warning("%s ended (%s); restarting it", self.name, why)

    def run(self) -> Run | None:
        """The record of its present process."""
        pid = self.process and str(self.process.pid)
        return next((run for run in reversed(runs(self.home)) if run.pid == pid), None)

    @property
    def ready(self) -> bool:
        return not self.keeps_dying and (not self.recorded or bool((run := self.run()) and run.ready and run.running))

    def _start(self, gate: socket.socket) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [*GPUDECK, *self.arguments, "--supervised"],
            cwd=self.home,
            env=os.environ | self.environment,
            pass_fds=self.sockets,
            stdin=gate.fileno(),
            # All share our session. Linux gives every session an equal share of the cores, whatever its priority.
            process_group=0,
            preexec_fn=_run_in_background,
        )

    def signal_group(self, number: int) -> None:
        if self.process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, number)


def run_to_end(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Runs one of gpudeck's commands and collects its output. Its errors and Ctrl-C go by way of our terminal."""
    return subprocess.run([*GPUDECK, *arguments], stdout=subprocess.PIPE, text=True, preexec_fn=_end_with_parent)


def supervise(home: Path, host: str, port: int, prepare: Callable[[], str], others: Sequence[Child] = ()) -> None:
    """Returns after a stop signal, once every child has ended.

    `prepare` makes the database ready while the children load. What it returns is printed when all of them are ready.
    """
    stop_signals: list[int] = []

    def request_stop(number: int, frame: FrameType | None) -> None:
        stop_signals.append(number)

    os.environ[LISTENING_AT] = local_address(host, port)
    children = [
        Child("The web server", ["web", "--host", host, "--port", str(port)], home, recorded=True),
        Child("Beat", ["beat"], home, recorded=True),
        Child("The poll worker", ["worker", "--queue", "polls"], home, recorded=True),
        Child("The action worker", ["worker", "--queue", "actions"], home, recorded=True),
        *others,
    ]
    gate, release = socket.socketpair()  # the children wait for a byte, in `wait_until_prepared`
    try:
        _on_stop_signal(lambda number, frame: sys.exit())  # a long migration is not waited for
        for child in children:
            child.keep_running(gate)
        greeting = prepare()
        _on_stop_signal(request_stop)
        release.send(b".")
        while not stop_signals:
            for child in children:
                child.keep_running(gate)
            if greeting and all(child.ready for child in children) and _answers(_local(host), port):
                print(greeting, flush=True)
                greeting = ""
            time.sleep(0.1 if greeting else 0.25)
    finally:
        _on_stop_signal(request_stop)  # a second Ctrl-C must not leave children behind
        _stop(children)
        release.close()
        gate.close()


def _on_stop_signal(handler: Callable[[int, FrameType | None], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
            signal.signal(number, handler)


def local_address(host: str, port: int) -> str:
    local = _local(host)
    return f"http://{f'[{local}]' if ':' in local else local}:{port}"


def _local(host: str) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def _run_in_background() -> None:
    """A terminal would otherwise suspend a child that reads from it, or under `stty tostop` one that logs to it."""
    for number in (signal.SIGTTIN, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)
    _end_with_parent()


def _end_with_parent() -> None:
    """Covers the one case that we cannot handle ourselves: our own `kill -9`."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


def _answers(host: str, port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=1)) as web:
        try:
            web.request("GET", "/healthz", headers={"Host": "localhost"})
            return web.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


def _stop(children: list[Child]) -> None:
    running = [child.process for child in children if child.process]
    for process in running:
        process.terminate()
    deadline = time.monotonic() + GRACE_SECONDS
    for process in running:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
    for child in children:
        child.signal_group(signal.SIGKILL)
    for process in running:
        process.wait()
    for child in children:
        if run := child.run():  # one that was too slow to stop has not died
            Record(run.path).discard()
