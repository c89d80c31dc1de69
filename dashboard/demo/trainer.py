"""The simulated training runs report their progress to gpudeck's API, as real ones would."""

import contextlib
import time
from typing import Any

import httpx

from dashboard.demo.protocols.server import Simulator
from dashboard.demo.simulation import training
from dashboard.demo.simulation.hardware import Platform
from dashboard.demo.simulation.work import Role

EVERY, RETRY_AFTER = 10, 1  # seconds
STEPS_BETWEEN_OLD_POINTS = 50
MAX_POINTS = 1000


class Trainer:
    def __init__(self, simulator: Simulator, api: httpx.Client) -> None:
        self.simulator, self.api = simulator, api
        self._sent: dict[tuple[str, int], int] = {}  # the last step, by running job and its start

    def run(self) -> None:
        while True:
            time.sleep(EVERY if self.report() else RETRY_AFTER)

    def report(self) -> bool:
        """False if one was not taken, as before gpudeck has seen the job."""
        reports, taken = self._reports(), 0
        self._sent = {run: self._sent.get(run, 0) for run in reports}
        for run, (name, points) in reports.items():
            with contextlib.suppress(httpx.HTTPError):
                self.api.post("jobs/metrics", params=name, json={"points": points}).raise_for_status()
                self._sent[run], taken = int(points[-1]["step"]), taken + 1
        return taken == len(reports)

    def _reports(self) -> dict[tuple[str, int], tuple[dict[str, Any], list[dict[str, float]]]]:
        world, reports = self.simulator.world, {}
        with self.simulator.lock:
            for job in world.running.values():
                if job.role in (Role.LATE, Role.STEADY) and (step := training.step_at(job, world.now)):
                    name = str(job.id) if job.platform is Platform.SLURM else job.uid("job")
                    sent = self._sent.get((name, job.started), 0)
                    earlier = [old for old in range(0, step, STEPS_BETWEEN_OLD_POINTS) if old > sent]
                    points = [training.point(job, each) for each in [*earlier, step][-MAX_POINTS:]]
                    reports[name, job.started] = {"provider": job.platform.value, "native_id": name}, points
        return reports
