"""Asking a provider many things at once, of which it may not offer all."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from fleet.providers.errors import Cause, ProviderError

T = TypeVar("T")
R = TypeVar("R")

AT_ONCE = 8
# The token lacks the right, or the installation the feature.
ABSENT = (Cause.FORBIDDEN, Cause.NOT_FOUND, Cause.NOT_OFFERED)


def side_by_side(read: Callable[[T], R], items: Sequence[T]) -> list[R | ProviderError]:
    """A failure that concerns one item takes its place. One that concerns them all stops the rest."""
    fatal: list[ProviderError] = []

    def attempt(item: T) -> R | ProviderError:
        try:
            return fatal[0] if fatal else read(item)
        except ProviderError as error:
            if error.cause in (Cause.AUTH, Cause.RATE_LIMITED) or error.retry_after:
                fatal.append(error)
            return error

    with ThreadPoolExecutor(AT_ONCE) as pool:
        results = list(pool.map(attempt, items))
    if fatal:
        raise fatal[0]
    return results


def where_offered(read: Callable[[T], R], items: Sequence[T]) -> tuple[list[R], list[tuple[T, ProviderError]]]:
    """The answers, and the items that the token may not read. Any other failure is raised."""
    answers, refusals = [], []
    for item, result in zip(items, side_by_side(read, items), strict=True):
        if not isinstance(result, ProviderError):
            answers.append(result)
        elif result.cause in ABSENT:
            refusals.append((item, result))
        else:
            raise result
    return answers, refusals


@contextmanager
def unless_absent() -> Iterator[None]:
    """For a call that only adds to what is known."""
    try:
        yield
    except ProviderError as error:
        if error.cause not in ABSENT:
            raise
