"""Fetching many pages at once, so that every target gets its turn within the poll's time."""

import math
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC, datetime
from typing import Any

from fleet.providers.deadline import Deadline
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.exporter.pages import Scrape, read_page
from fleet.providers.exporter.targets import Target
from fleet.providers.http import Http
from fleet.providers.series.access import access_headers, require_access

WORKERS = 256  # each holds two descriptors, and 1,024 is a common limit
PAUSE = 0.005  # seconds with no target finishing, after which one more is started
MAX_PAGE_BYTES = 8 * 2**20


def scrape_all(
    targets: Sequence[Target], cards_before: Sequence[int], config: Mapping[str, Any], deadline: Deadline
) -> list[Scrape | ProviderError]:
    """The outcomes, in the order of the targets."""
    headers = {"Accept": "text/plain;version=0.0.4", "Accept-Encoding": "gzip", **access_headers(config)}
    budget = Deadline(deadline.require() * 0.8)

    def attempt(position: int) -> Scrape | ProviderError:
        # Should all the rest hang, the workers need this many rounds to try them.
        rounds = math.ceil((len(targets) - position) / WORKERS)
        seconds = min(config["timeout"], math.floor(budget.left() / rounds * 10) / 10)
        if not seconds:
            return deadline.expired("The target")
        try:
            http = Http(config, Deadline(seconds), MAX_PAGE_BYTES)
            return _scrape(http, targets[position], headers, cards_before[position])
        except ProviderError as error:
            # A new one, since the original's traceback holds the whole page.
            return ProviderError(error.cause, str(error), retry_after=error.retry_after)

    pool = ThreadPoolExecutor(WORKERS, "scrape")
    finished = threading.Semaphore(0)
    futures = []
    try:
        for position in range(len(targets)):
            # Threads are added only while the others wait: hundreds of busy ones would just fight over the GIL.
            finished.acquire(timeout=min(PAUSE, budget.left() / (len(targets) - position) / 4))
            futures.append(pool.submit(attempt, position))
            futures[-1].add_done_callback(lambda _: finished.release())
        done, _ = wait(futures, deadline.left() * 0.9)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # no time-out ends a name look-up that hangs
    return [future.result() if future in done else deadline.expired("The target") for future in futures]


def _scrape(http: Http, target: Target, headers: Mapping[str, str], cards_before: int) -> Scrape:
    reply = http.request("GET", target.url, headers=headers)
    require_access(reply.status, "The exporter")
    if reply.status == 404:
        raise ProviderError(Cause.NOT_FOUND, "There is no page at this address (HTTP 404).")
    if reply.status != 200:
        raise ProviderError(Cause.SERVER, f"The exporter answered with HTTP {reply.status}.")
    return read_page(reply.body, target, datetime.now(UTC), cards_before)
