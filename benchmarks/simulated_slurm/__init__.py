"""A large slurmrestd in a process of its own, cheap enough to leave the CPU to what is measured.

    with SimulatedSlurm(jobs=20_000, nodes=2_000) as slurm:
        save_provider("hpc", adapter_for("slurm"), slurm.settings)

The demo's simulator follows the clock, and builds each reply afresh. This one moves only when its jobs are listed,
by an exact share, and keeps each record as bytes.
"""

import subprocess
import sys
from pathlib import Path
from typing import Any, Self

import httpx

TOKEN = "simulated-slurm-token"


class SimulatedSlurm:
    def __init__(self, jobs: int, nodes: int, churn: float = 0.02, running: float = 0.6, people: int = 0) -> None:
        """`running`: the largest share of the jobs that run at first, if the nodes have room.

        With `people`, it has that many users in a tree of accounts. Otherwise it lists no accounts.
        """
        self._arguments = [str(jobs), str(nodes), str(churn), str(running), str(people)]

    def __enter__(self) -> Self:
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"{__name__}.server", *self._arguments],
            stdin=subprocess.PIPE,  # it ends when this closes, so it cannot outlive us
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parents[2],
        )
        assert self._process.stdout
        port = self._process.stdout.readline().strip()
        if not port:
            raise RuntimeError(f"The simulated Slurm ended with status {self._process.wait()}.")
        self.url = f"http://127.0.0.1:{port}"
        self.pid = self._process.pid
        return self

    def __exit__(self, *error: object) -> None:
        self._process.communicate()

    @property
    def settings(self) -> dict[str, Any]:
        return {"url": self.url, "user": "gpudeck", "token": TOKEN, "history_days": 1}

    @property
    def command_settings(self) -> dict[str, Any]:
        """For a provider that lists the jobs with scontrol."""
        return {"command_prefix": [sys.executable, str(Path(__file__).with_name("commands.py")), self.url, TOKEN]}

    def requests(self) -> dict[str, int]:
        """How often each route was asked for, as in {"GET slurm/jobs": 3}."""
        return dict(self._control("GET", "state")["requests"])

    def stops(self) -> dict[str, float]:
        """By job id: the `time.time()` at which the first request to stop it arrived."""
        return dict(self._control("GET", "state")["stops"])

    def changed(self) -> list[str]:
        """The ids of the jobs that came, went or changed in the latest listing."""
        return list(self._control("GET", "state")["changed"])

    def set_churn(self, share: float) -> None:
        self._control("POST", f"churn/{share}")

    def add_history(self, count: int) -> None:
        """Jobs named "past", which ended in the last day."""
        self._control("POST", f"history/{count}")

    def set_array(self, tasks: int, *, ended: bool) -> None:
        """Lists the tasks of one array, named "array", as all running or all ended."""
        self._control("POST", f"{'ended-array' if ended else 'array'}/{tasks}")

    @property
    def replay_url(self) -> str:
        """Serves the latest listing of jobs again. It needs no token, and is not counted."""
        return f"{self.url}/control/replay"

    def _control(self, method: str, path: str) -> Any:
        return httpx.request(method, f"{self.url}/control/{path}", timeout=60, trust_env=False).json()
