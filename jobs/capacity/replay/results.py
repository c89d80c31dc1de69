"""What a replay finds, and the rule for when it may answer. Waits are in seconds, and times are Unix seconds.

A purchase is argued by a wait that halves or doubles. An error of a third does not turn that round, and nobody buys
GPUs over five minutes. The right average is not enough, because a wrong model can hit it by chance: most of the waiting
must also fall in the weeks in which it really did. And the range of an answer must not itself span a
halving or a doubling.
"""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

DAY = 86_400
FEWEST_DAYS, FEWEST_JOBS = 7, 300
TOLERANCE, NEGLIGIBLE_WAIT = 1 / 3, 300
LEAST_OVERLAP, WIDEST_RANGE = 0.5, 0.5

Figure = Literal["mean", "median", "p90"]


class Verdict(StrEnum):
    GOOD = "good"
    NO_WAITS = "no_waits"  # the replay agrees that hardly anyone waited, which says nothing of how it runs a queue
    POOR = "poor"
    UNCERTAIN = "uncertain"  # the match is good, but the range of the answer is too wide to act on
    TOO_LITTLE_HISTORY = "too_little_history"


class Order(StrEnum):
    FIRST_COME = "first_come"
    FAIR_SHARE = "fair_share"
    WHATEVER_FITS = "whatever_fits"  # it keeps no GPUs for the first in line, nor clear for maintenance


class Policy(Struct, frozen=True):
    order: Order = Order.FIRST_COME
    slack: float = 0  # a job keeps its GPUs from others for this share longer, for what counting them cannot see


class Waits(Struct):
    mean: float
    median: float
    p90: float


def is_near(real: float, replayed: float) -> bool:
    return abs(replayed - real) <= max(NEGLIGIBLE_WAIT, TOLERANCE * real)


class Check(Struct):
    """One figure of the real fleet's replay against what happened."""

    figure: Figure
    whole_period: bool  # False: only the jobs that had no part in choosing the policy
    real: float
    replayed: float
    allowed: float

    @property
    def too_far(self) -> bool:
        """For any answer at all."""
        return abs(self.replayed - self.real) > self.allowed

    @property
    def reproduced(self) -> bool:
        """For an answer about this figure."""
        return is_near(self.real, self.replayed)

    @property
    def error_pct(self) -> float | None:
        return 100 * (self.replayed / self.real - 1) if self.real >= NEGLIGIBLE_WAIT else None


class SizeMatch(Struct):
    least_gpus: int
    most_gpus: int | None
    jobs: int
    real: Waits
    replayed: Waits

    @property
    def reproduced(self) -> bool:
        return is_near(self.real.mean, self.replayed.mean)


class Stretch(Struct):
    """The mean wait of the jobs that came in one day or week."""

    since: float
    jobs: int
    real: float
    replayed: float


class Match(Struct):
    policy: Policy
    since: float  # the jobs before this chose the policy
    jobs: int
    checks: list[Check]
    overlap: float | None  # the share of the waiting that falls in the right stretch. None if there was hardly any
    stretch_days: int
    stretches: list[Stretch]
    sizes: list[SizeMatch]

    @property
    def timely(self) -> bool:
        return self.overlap is None or self.overlap >= LEAST_OVERLAP

    @property
    def verdict(self) -> Verdict:
        if not self.timely or any(check.too_far for check in self.checks):
            return Verdict.POOR
        return Verdict.NO_WAITS if self.overlap is None else Verdict.GOOD


class Shift(Struct):
    """A wait in the replay of the real fleet, and its range on the changed one."""

    before: float
    low: float
    high: float

    @property
    def too_wide(self) -> bool:
        return self.high - self.low > max(NEGLIGIBLE_WAIT, WIDEST_RANGE * max(self.before, self.high))


class Outcome(Struct):
    """Of one fleet, under the chosen policy."""

    gave_up: int  # were cancelled before they would have started
    still_waiting: int  # at the end, up to which their waits count
    installed_gpu_hours: float
    gpu_hours: float

    @property
    def use_pct(self) -> float | None:
        return 100 * self.gpu_hours / self.installed_gpu_hours if self.installed_gpu_hours else None


class SizeChange(Struct):
    least_gpus: int
    most_gpus: int | None
    jobs: int
    mean: Shift | None
    unfit_jobs: int


class Answer(Struct):
    """The waits of both fleets are those of the same jobs: all but the unfit, for which the new fleet has no room.

    A wait is None if the replay of the real fleet does not reproduce it, or if no job fits any more.
    """

    jobs: int
    mean: Shift | None
    median: Shift | None
    p90: Shift | None
    before: Outcome
    after: Outcome
    sizes: list[SizeChange]
    quota_wait: float  # the mean for a quota or another rule. It is in no other figure, and the same for both fleets
    unexplained: float  # the share of the real waiting whose cause was not seen, and which is taken to be for GPUs
    unfit_jobs: int
    unfit_gpu_hours: float


class Scope(Struct):
    """What was replayed."""

    since: float
    until: float
    pools: list[str] = []  # those that change, and all that share jobs with them
    unseen_hours: float = 0  # in short gaps, through which each node is taken to have stayed as it was
    left_out: int = 0  # jobs whose size is not known, or that fitted no known nodes


class Result(Struct):
    verdict: Verdict
    scope: Scope | None = None  # None if gpudeck knew the nodes at no time in the period
    jobs: int = 0  # whose real wait is known
    match: Match | None = None
    answer: Answer | None = None
