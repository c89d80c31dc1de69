"""Fetching many pages at once, so that every target gets its turn within the poll's time."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import UTC, datetime
from typing import Any, TypeVar

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.exporter.fetching import PageFetcher, uses_proxy
from fleet.providers.exporter.layouts import Layouts
from fleet.providers.exporter.pages import Scrape
from fleet.providers.exporter.targets import Target
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.http import Http, Reply
from fleet.providers.utils.series import access_headers, require_access

T = TypeVar("T")

WORKERS = 256  # each holds up to two descriptors, and 1,024 is a common limit
PAUSE = 0.005  # seconds with no target finishing, after which one more is started
MAX_PAGE_BYTES = 8 * 2**20

_layouts = Layouts()


def scrape_all(
    targets: Sequence[Target], cards_before: Sequence[int], config: Mapping[str, Any], deadline: Deadline
) -> list[Scrape | ProviderError]:
    """The outcomes, in the order of the targets."""
    headers = {"Accept": "text/plain;version=0.0.4", "Accept-Encoding": "gzip", **access_headers(config)}
    budget = Deadline(deadline.require() * 0.8)
    proxied = uses_proxy()

    def attempt(position: int) -> Scrape | ProviderError:
        # Should all the rest hang, the workers need this many rounds to try them.
        rounds = math.ceil((len(targets) - position) / WORKERS)
        seconds = min(config["timeout"], math.floor(budget.left() / rounds * 10) / 10)
        if not seconds:
            return deadline.expired("The target")
        try:
            target, limits = targets[position], (config, Deadline(seconds), MAX_PAGE_BYTES)
            if proxied:
                reply = Http(*limits).request("GET", target.url, headers=headers)
            else:
                reply = PageFetcher(*limits).get(target.url, headers)
            return _read(reply, target, cards_before[position])
        except ProviderError as error:
            # A new one, since the original's traceback holds the whole page.
            return ProviderError(error.cause, str(error), retry_after=error.retry_after)

    outcomes = _in_threads(attempt, len(targets), budget, Deadline(deadline.left() * 0.9))
    return [outcomes.get(position) or deadline.expired("The target") for position in range(len(targets))]


def _in_threads(attempt: Callable[[int], T], count: int, budget: Deadline, patience: Deadline) -> dict[int, T]:
    """The outcomes that came while `patience` lasted. No time-out ends a name look-up that hangs."""
    waiting, outcomes = deque(range(count)), {}

    def work() -> None:
        while (position := _next(waiting)) is not None:
            outcomes[position] = attempt(position)

    pool = ThreadPoolExecutor(WORKERS, "scrape")
    workers: list[Future[None]] = []
    try:
        before = count
        while (left := len(waiting)) and len(workers) < WORKERS and patience.left():
            # Threads are added only while the others wait: hundreds of busy ones would just fight over the GIL.
            if left == before:
                workers.append(pool.submit(work))
            before = left
            time.sleep(min(PAUSE, budget.left() / left / 4))
        for worker in wait(workers, patience.left()).done:
            worker.result()  # raises what was no ProviderError
    finally:
        waiting.clear()
        pool.shutdown(wait=False)
    return outcomes.copy()


def _next(waiting: deque[int]) -> int | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


def _read(reply: Reply, target: Target, cards_before: int) -> Scrape:
    require_access(reply.status, "The exporter")
    if reply.status == 404:
        raise ProviderError(Cause.NOT_FOUND, "There is no page at this address (HTTP 404).")
    if reply.status != 200:
        raise ProviderError(Cause.SERVER, f"The exporter answered with HTTP {reply.status}.")
    return _layouts.read(bytes(reply.body), target, datetime.now(UTC), cards_before)
