"""The time limit of a poll or an action."""

import time
from collections.abc import Callable

from fleet.providers.errors import Cause, ProviderError


class Deadline:
    """One time allowance shared by all the calls of a poll or an action."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.longest = seconds  # up to which `extend` may raise it
        self.on_extension: Callable[[], None] = lambda: None
        self.restart()

    def restart(self) -> None:
        self._ends = time.monotonic() + self.seconds

    def extend(self, seconds: float) -> None:
        if (more := min(seconds, self.longest - self.seconds)) > 0:
            self.seconds += more
            self._ends += more
            self.on_extension()

    def left(self) -> float:
        return max(0.0, self._ends - time.monotonic())

    def half_spent(self) -> bool:
        return self.left() < self.seconds / 2

    def require(self) -> float:
        """The seconds left for a call that is about to start."""
        left = self.left()
        if not left:
            raise self.expired("The provider")
        return left

    def expired(self, who: str) -> ProviderError:
        return ProviderError(Cause.TIMEOUT, f"{who} did not finish answering within {self.seconds:g} seconds.")
