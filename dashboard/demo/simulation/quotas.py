"""The Slurm accounts' limits. As in Slurm, used time fades, so a project near its limit hovers there."""

import math
from collections import Counter
from collections.abc import Iterable

from dashboard.demo.simulation.people import PROJECTS
from dashboard.demo.simulation.scenario import DAY, MINUTE
from dashboard.demo.simulation.work import Job, Role

FADES_IN = 10 * DAY
CAPPED = "vision"
_SPENT_AT_FIRST = dict(zip(PROJECTS, (0.96, 0.62, 0.48, 0.71, 0.33, 0.2), strict=True))


class Quotas:
    def __init__(self, gpus: int, running: Iterable[Job]) -> None:
        self.held: Counter[str] = Counter()
        for job in running:
            self.held[job.person.project] += job.gpus
        usual = gpus * 0.8 / len(PROJECTS) * FADES_IN / MINUTE
        self.minutes = {name: int(round(usual / share, -3)) for name, share in _SPENT_AT_FIRST.items()}
        self.spent = {name: self.minutes[name] * share for name, share in _SPENT_AT_FIRST.items()}
        self.at_once = {CAPPED: max(self.held[CAPPED] + 1, gpus // 8)}

    def pass_time(self, seconds: int) -> None:
        for name, spent in self.spent.items():
            self.spent[name] = spent * math.exp(-seconds / FADES_IN) + self.held[name] * seconds / MINUTE

    def blocks(self, job: Job) -> str:
        """Slurm's reason, if a limit keeps the job from starting."""
        name = job.person.project
        if job.role is not Role.ORDINARY or job.restarts:
            return ""
        if name in self.at_once and self.held[name] + job.gpus > self.at_once[name]:
            return "AssocGrpGRES"
        return "AssocGrpGRESMinutes" if self.spent[name] + job.gpus * (job.limit or 0) > self.minutes[name] else ""
