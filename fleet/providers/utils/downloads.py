"""What one feed downloads and the feeds that follow it need too."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar, cast

T = TypeVar("T")


class Downloads:
    """One round of polls shares these. An action, or a poll that no feed follows, has a set that keeps nothing."""

    def __init__(self, *, shared: bool = False) -> None:
        self.shared = shared
        self.began = datetime.now(UTC)  # all that is kept is at least this new
        self.kept: dict[str, Any] = {}

    def once(self, name: str, download: Callable[[], T]) -> T:
        """What an earlier poll of the round got, or else what `download` gets now. Callers must not change it."""
        if not self.shared:
            return download()
        if name not in self.kept:
            self.kept[name] = download()
        return cast(T, self.kept[name])
