"""The job page's part on training. Its charts run over steps, not time."""

import json
from bisect import bisect_left
from dataclasses import dataclass

from dashboard.pages.charts import round_bound
from dashboard.pages.live import Context
from jobs.models import Attempt, Job, Training
from jobs.training.outlook import outlook

TITLES = {
    "loss": "Loss",
    "eval_loss": "Eval loss",
    "learning_rate": "Learning rate",
    "accuracy": "Accuracy",
    "reward": "Reward",
}
NAMES = {**TITLES, "grad_norm": "Gradient norm"}
WIDTH = 1000
HOVER_POINTS = 150


@dataclass(frozen=True)
class StepChart:
    title: str
    points: list[tuple[int, float | None]]
    last_step: int

    @property
    def _bounds(self) -> tuple[float, float]:
        values = [value for _, value in self.points if value is not None]
        low, high = round_bound(min(0.0, *values)), round_bound(max(0.0, *values))
        return low, high if high > low else 1.0

    @property
    def levels(self) -> list[str]:
        low, high = self._bounds
        return [f"{level:.3g}" for level in (high, low / 2 + high / 2, low)]

    @property
    def steps(self) -> list[int]:
        return [0, self.last_step // 2, self.last_step]

    @property
    def path(self) -> str:
        (low, high), moves, drawing = self._bounds, [], False
        for step, value in self.points:
            if value is not None:
                spot = (
                    f"{WIDTH * step / self.last_step:.0f} {100 * ((high / 2 - value / 2) / (high / 2 - low / 2)):.1f}"
                )
                moves.append(f"L{spot}" if drawing else f"M{spot}h0")
            drawing = value is not None
        return "".join(moves)

    @property
    def hover(self) -> str:
        steps = [step for step, _ in self.points]
        spots = (self.last_step * position / (HOVER_POINTS - 1) for position in range(HOVER_POINTS))
        near = [self.points[min(bisect_left(steps, spot), len(steps) - 1)] for spot in spots]
        values = ["NaN" if value is None else f"{value:.4g}" for _, value in near]
        data = {"steps": [step for step, _ in near], "unit": "", "lines": [[self.title, values, []]]}
        return json.dumps(data, separators=(",", ":"))


def job_training(job: Job, attempt: Attempt, *, current: bool) -> Context | None:
    training = Training.objects.filter(attempt=attempt, step__isnull=False).first()
    if training is None:
        return None
    view = outlook(job, training, current=current)
    curves = {name: training.curves.get(name, []) for name in TITLES}
    drawn = {name: curve for name, curve in curves.items() if any(value is not None for _, value in curve)}
    return {
        "outlook": view,
        "moved_at": training.moved_at,
        "not_numbers": [NAMES[name].lower() for name in view.nan_in],
        "charts": [StepChart(TITLES[name], curve, training.step or 1) for name, curve in drawn.items()],
    }
