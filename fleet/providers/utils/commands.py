"""Running a provider's own commands, here or over ssh, under a deadline and a size limit."""

import contextlib
import os
import selectors
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fleet.providers.errors import Cause, Oversized, ProviderError
from fleet.providers.settings import Setting
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.http import MAX_REPLY_BYTES, BodyConsumer
from fleet.providers.utils.text import clean

SSH_HOST_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.@:%/\[\]-]*"
SSH_OPTIONS = Setting(
    "ssh_options", "command", "ssh options", example='["-i", "/etc/gpudeck/id_ed25519"]', server_only=True
)

STDERR_BYTES = 4000  # the last ones are kept

_OUR_VARIABLES = ("GPUDECK_", "DATABASE_URL", "REDIS_URL", "DJANGO_", "CELERY_")
_SSH_FAILED = 255
_SSH_CAUSES = (
    ("Permission denied", Cause.AUTH),
    ("Host key verification failed", Cause.CERTIFICATE),
    ("Could not resolve hostname", Cause.UNREACHABLE),
    ("connect to host", Cause.UNREACHABLE),
)


_running: set["subprocess.Popen[bytes]"] = set()


@dataclass(frozen=True)
class Output:
    status: int
    stdout: bytearray
    stderr: str

    @property
    def text(self) -> str:
        return self.stdout.decode(errors="replace")


def inherited_environment(without: tuple[str, ...] = ()) -> dict[str, str]:
    """Our environment, less gpudeck's own secrets and the variables that start with `without`."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_OUR_VARIABLES + without)}


@dataclass(frozen=True)
class Runner:
    deadline: Deadline
    environment: Mapping[str, str]
    variables: Mapping[str, str]  # also set on the far side of ssh
    prefix: Sequence[str] = ()
    ssh: str | None = None
    ssh_options: Sequence[str] = ()
    max_bytes: int = MAX_REPLY_BYTES

    def run(self, arguments: Sequence[str], stdin: bytes = b"", consume: BodyConsumer | None = None) -> Output:
        """`consume` is shown the output as it grows, and may remove what it has read. `max_bytes` counts that too."""
        command = [*self.prefix, *arguments]
        if self.ssh:
            remote = shlex.join(["env", *(f"{name}={value}" for name, value in self.variables.items()), *command])
            options = [*self.ssh_options, "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10"]
            command = ["ssh", *options, "--", self.ssh, remote]
        output = self._execute(command, stdin, arguments[0], consume)
        message = clean(output.stderr, 300)
        if self.ssh and output.status == _SSH_FAILED:
            cause = next((cause for sign, cause in _SSH_CAUSES if sign in output.stderr), Cause.SERVER)
            raise ProviderError(cause, f"ssh to {self.ssh} failed: {message}")
        if output.status in (126, 127):
            raise ProviderError(Cause.SETTINGS, f"Cannot run {arguments[0]}: {message}")
        if output.status < 0:
            raise ProviderError(Cause.SERVER, f"{arguments[0]} was ended by signal {-output.status}.")
        return output

    def _execute(self, command: list[str], stdin: bytes, name: str, consume: BodyConsumer | None) -> Output:
        self.deadline.require()
        with tempfile.TemporaryFile() as source:
            source.write(stdin)
            source.seek(0)
            try:
                process = subprocess.Popen(
                    command,
                    stdin=source,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    env={**self.environment, **self.variables},
                    start_new_session=True,
                )
            except OSError as error:
                raise ProviderError(Cause.SETTINGS, f"Cannot run {command[0]}: {error.strerror}.") from None
        _running.add(process)
        try:
            return self._collect(process, name, consume)
        finally:
            _running.discard(process)
            if process.returncode is None:
                _terminate(process)
            for pipe in filter(None, (process.stdout, process.stderr)):
                pipe.close()

    def _collect(self, process: "subprocess.Popen[bytes]", name: str, consume: BodyConsumer | None) -> Output:
        assert process.stdout and process.stderr
        stdout, stderr, size = bytearray(), bytearray(), 0
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ, stdout)
            selector.register(process.stderr, selectors.EVENT_READ, stderr)
            while selector.get_map():
                ready = selector.select(min(0.5, self.deadline.left()))
                if not self.deadline.left():
                    raise self.deadline.expired(name)
                if not ready and process.poll() is not None and not selector.select(0):
                    break  # done, and something it left behind (an ssh control master) holds the pipe
                for key, _ in ready:
                    if chunk := os.read(key.fd, 2**20):
                        key.data.extend(chunk)
                        size += len(chunk)
                    else:
                        selector.unregister(key.fileobj)
                if size > self.max_bytes:
                    raise Oversized(f"{name} printed more than {self.max_bytes / 2**20:g} MiB.")
                del stderr[:-STDERR_BYTES]
                if consume:
                    consume(stdout)
        try:
            status = process.wait(self.deadline.left())
        except subprocess.TimeoutExpired:
            raise self.deadline.expired(name) from None
        return Output(status, stdout, stderr.decode(errors="replace"))


def _terminate(process: "subprocess.Popen[bytes]") -> None:
    # sudo passes SIGTERM on to its command, and cannot pass SIGKILL.
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(OSError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)
            return


def end_running_commands() -> None:
    """At shutdown: each command has a session of its own, so it would outlive us."""
    for process in list(_running):
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGTERM)
