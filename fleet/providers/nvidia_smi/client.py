"""Running nvidia-smi and shell scripts on a provider's machines, here or over ssh, all at once."""

import socket
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from fleet.providers.errors import ProviderError
from fleet.providers.nvidia_smi.schemas import DriverReport, parse_report
from fleet.providers.utils import hostlist
from fleet.providers.utils.commands import Output, Runner, inherited_environment
from fleet.providers.utils.deadline import Deadline

MAX_HOSTS = 100  # each has a thread and an ssh process during a poll
MAX_BYTES = 16 * 2**20
QUERY_SECONDS = 25  # without persistence mode, the driver takes seconds to wake each card
SCRIPT_SECONDS = 10

T = TypeVar("T")


def expand_hosts(words: Sequence[str]) -> list[str]:
    """Raises ValueError for a malformed range or too many hosts."""
    hosts: dict[str, None] = {}
    for word in words:
        hosts |= dict.fromkeys(hostlist.expand(word))
        if len(hosts) > MAX_HOSTS:
            raise ValueError(f"one provider takes at most {MAX_HOSTS} hosts")
    return list(hosts)


def node_name(host: str) -> str:
    name = host.removeprefix("ssh://").rpartition("@")[2]
    return name.partition(":")[0].rstrip("/") if host.startswith("ssh://") else name


@dataclass(frozen=True)
class Machine:
    node: str
    deadline: Deadline  # of the whole poll
    ssh: str | None = None
    ssh_options: Sequence[str] = ()

    @property
    def source(self) -> str:
        return self.ssh or self.node

    def query_gpus(self) -> DriverReport:
        # The exit status is no guide: with one card in error it is not 0, and the others are still printed.
        output = self._run(["nvidia-smi", "-q", "-x"], QUERY_SECONDS)
        return parse_report(output.text, output.stderr)

    def run_script(self, script: str, *arguments: str) -> str:
        """What a shell script prints, or nothing if it cannot be run: the GPUs count without it."""
        try:
            return self._run(["sh", "-c", script, "sh", *arguments], SCRIPT_SECONDS).text
        except ProviderError:
            return ""

    def _run(self, command: Sequence[str], seconds: float) -> Output:
        runner = Runner(
            Deadline(min(seconds, round(self.deadline.require(), 1))),
            inherited_environment(),
            {"LC_ALL": "C"},
            ssh=self.ssh,
            ssh_options=self.ssh_options,
            max_bytes=MAX_BYTES,
        )
        return runner.run(command)


def configured_machines(config: Mapping[str, Any], deadline: Deadline) -> list[Machine]:
    if not config["hosts"]:
        return [Machine(socket.gethostname(), deadline)]
    options = config["ssh_options"] or ()
    return [Machine(node_name(host), deadline, host, options) for host in expand_hosts(config["hosts"])]


def run_on_all(
    machines: Sequence[Machine], call: Callable[[Machine], T]
) -> tuple[list[tuple[Machine, T]], list[tuple[Machine, ProviderError]]]:
    """The answers and the failures. Raises if no machine answered."""
    with ThreadPoolExecutor(len(machines)) as pool:
        futures = [(machine, pool.submit(call, machine)) for machine in machines]
    answers, failures = [], []
    for machine, future in futures:
        try:
            answers.append((machine, future.result()))
        except ProviderError as error:
            failures.append((machine, error))
    if answers:
        return answers, failures
    machine, first = failures[0]
    if len(failures) == 1:
        raise first
    raise ProviderError(first.cause, f"All {len(failures)} hosts failed. {machine.node}: {first}")
