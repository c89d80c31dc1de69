"""Nosana's routes and errors, and the names of its markets.

Two routes look like reads and are not: GET /jobs/{address}/node/results lets the node finish the job, and
POST /jobs/list posts a paid one. GET /jobs/ is the whole network's list, and is rationed. No poll calls them.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Any, TypeVar

import msgspec

from fleet.providers.errors import Cause, Message, ProviderError
from fleet.providers.json_api import JsonApi, Records, all_pages, segment
from fleet.providers.nosana import schemas
from fleet.providers.utils.http import Reply
from fleet.providers.utils.text import clean

T = TypeVar("T")
R = TypeVar("R")

PAGE_SIZE = 100  # Nosana takes only 10, 20, 50 or 100
MAX_PARALLEL_CALLS = 6
_WRONG_STATE = ("is in the incorrect state", "Cannot modify an archived deployment")

ASK_AGAIN_SECONDS = 3600  # for a market that the list did not have


def deployment_path(deployment: str, rest: str = "") -> str:
    return f"/deployments/{segment(deployment)}{rest}"


def job_path(address: str, rest: str = "") -> str:
    return f"/jobs/{segment(address)}{rest}"


def parallel_map(read: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """The first error cancels the calls that have not begun."""
    with ThreadPoolExecutor(MAX_PARALLEL_CALLS) as pool:
        return list(pool.map(read, items))


def is_isolated(error: ProviderError) -> bool:
    """Whether the error concerns one reply only, so that the other calls of a poll can go on."""
    return error.cause in (Cause.SERVER, Cause.BAD_REPLY, Cause.TOO_LARGE) and error.retry_after is None


class NosanaClient(JsonApi):
    title = "Nosana"

    def error_message(self, reply: Reply) -> str:
        """Up to any JSON that the message quotes, which may be a job's definition."""
        return super().error_message(reply).partition("{")[0].rstrip(": [")

    def failure(self, reply: Reply, message: str) -> ProviderError:
        try:
            code = self.decode(reply, schemas.Problem).code
        except ProviderError:
            code = None
        if reply.status == 500 and any(words in message for words in _WRONG_STATE):
            return self.error(Cause.REFUSED, reply, message)
        if reply.status == 402:
            return self.error(Cause.REFUSED, reply, "the account is out of credits")
        if code == "INSUFFICIENT_SCOPE":
            return self.error(Cause.FORBIDDEN, reply, f"the API key lacks a scope. {message}".strip())
        if code == "IDEMPOTENCY_KEY_IN_PROGRESS":
            return ProviderError(
                Cause.SERVER, Message("Nosana is still working on this request.", "It answered HTTP 409."), status=409
            )
        return super().failure(reply, message)

    def deployments(self) -> list[msgspec.Raw]:
        def page(cursor: str | None) -> tuple[list[msgspec.Raw], str | None]:
            reply = self.get("/deployments", schemas.DeploymentPage, {"limit": PAGE_SIZE, "cursor": cursor})
            return reply.deployments, reply.pagination.cursor_next

        return all_pages(page)

    def job_rows(self, deployment: str, since: datetime | None) -> list[msgspec.Raw]:
        query = {"limit": PAGE_SIZE, "created_after": since and f"{since:%Y-%m-%dT%H:%M:%S}.000Z"}

        def page(cursor: str | None) -> tuple[list[msgspec.Raw], str | None]:
            reply = self.get(deployment_path(deployment, "/jobs"), schemas.JobPage, {**query, "cursor": cursor})
            return reply.jobs, reply.pagination.cursor_next

        return all_pages(page)

    def newest_events(self, deployment: str) -> list[msgspec.Raw]:
        query = {"limit": PAGE_SIZE, "sort_order": "desc"}
        return self.get(deployment_path(deployment, "/events"), schemas.EventPage, query).events


class Markets:
    """The names of the markets in use, kept among the provider's facts."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self._facts = facts

    def name(self, address: str) -> str:
        return str(self._known.get(address, {}).get("name") or address)

    def gpu(self, address: str) -> str:
        return str(self._known.get(address, {}).get("gpu", ""))

    @property
    def _known(self) -> dict[str, dict[str, str]]:
        return self._facts.get("markets") or {}

    def refresh(self, client: NosanaClient, addresses: Iterable[str]) -> list[str]:
        """Asks for the names that are not known yet, and returns notices."""
        wanted = set(filter(None, addresses)) - self._known.keys()
        missed = self._facts.get("markets_missed") or {"at": 0, "addresses": []}
        if not wanted or (wanted <= set(missed["addresses"]) and time.time() - missed["at"] < ASK_AGAIN_SECONDS):
            return []
        try:
            raws = client.get("/markets/", list[msgspec.Raw])
        except ProviderError as error:
            if is_isolated(error):
                return [f"The names of markets could not be read. {error}"]
            if error.cause not in (Cause.FORBIDDEN, Cause.NOT_FOUND):
                raise
            raws = []
        markets = Records[schemas.Market]().read(
            raws, schemas.Market, lambda market: market, lambda raw: raw["address"]
        )
        found = {market.address: _market_names(market) for market in markets.items if market.address in wanted}
        self._facts["markets"] = {**self._known, **found}
        if unlisted := wanted - found.keys():
            self._facts["markets_missed"] = {"at": int(time.time()), "addresses": sorted(unlisted)}
        return []


def _market_names(market: schemas.Market) -> dict[str, str]:
    """Where a market mixes cards, nothing says which one a job got, so the market's own name is used."""
    cards = market.gpu_types or []
    return {"name": clean(market.slug or market.name), "gpu": clean(cards[0] if len(cards) == 1 else market.name)}
