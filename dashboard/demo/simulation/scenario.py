from dataclasses import dataclass
from random import Random

MINUTE, HOUR, DAY = 60, 3600, 86_400
MIN_GPUS, DEFAULT_GPUS, MAX_GPUS = 4, 320, 16_000
HISTORY_DAYS = 30


@dataclass(frozen=True)
class Scenario:
    """Everything follows from these, so separate processes agree on the fleet without talking."""

    epoch: int  # the moment that divides the past from the present
    gpus: int = DEFAULT_GPUS
    seed: int = 1
    backlog: int = 0  # further jobs that only wait, for load

    def __post_init__(self) -> None:
        if not MIN_GPUS <= self.gpus <= MAX_GPUS:
            raise ValueError(f"A simulated fleet has {MIN_GPUS} to {MAX_GPUS:,} GPUs, not {self.gpus:,}.")

    def dice(self, *purpose: object) -> Random:
        return Random(repr((self.seed, *purpose)))
