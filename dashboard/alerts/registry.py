"""How another app adds a step to the evaluation of alerts. It imports little, since every command loads it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dashboard.alerts.context import EvaluationContext, EvaluationLease


@dataclass(frozen=True)
class Step:
    name: str  # stored in `Evaluator.stamps`
    topics: tuple[str, ...]  # the change counters of what it reads
    run: Callable[["EvaluationLease", "EvaluationContext"], None]


registered_steps: dict[str, Step] = {}


def register_step(step: Step) -> None:
    """Registered steps run before those of alerts."""
    registered_steps[step.name] = step
