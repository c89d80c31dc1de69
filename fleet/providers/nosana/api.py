"""Nosana's routes and its ways of failing.

Two routes look like reads and are not: GET /jobs/{address}/node/results lets the node finish the job, and
POST /jobs/list posts a paid one. GET /jobs/ is the whole network's list, and rationed. Nothing here calls them.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import TypeVar

import msgspec

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import JsonApi, all_pages, segment
from fleet.providers.nosana import wire
from fleet.providers.utils.http import Reply

T = TypeVar("T")
R = TypeVar("R")

PAGE = 100  # Nosana takes only 10, 20, 50 or 100
AT_ONCE = 6
_WRONG_STATE = ("is in the incorrect state", "Cannot modify an archived deployment")


def deployment_path(deployment: str, rest: str = "") -> str:
    return f"/deployments/{segment(deployment)}{rest}"


def job_path(address: str, rest: str = "") -> str:
    return f"/jobs/{segment(address)}{rest}"


def read_in_parallel(read: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """The first error cancels the calls that have not begun."""
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(read, items))


def is_passing(error: ProviderError) -> bool:
    """Whether it concerns one reply only, so that the other calls of a poll can go on."""
    return error.cause in (Cause.SERVER, Cause.BAD_REPLY, Cause.TOO_LARGE) and error.retry_after is None


class NosanaApi(JsonApi):
    title = "Nosana"

    def error_message(self, reply: Reply) -> str:
        """Up to any JSON that the message quotes, which may be a job's definition."""
        return super().error_message(reply).partition("{")[0].rstrip(": [")

    def failure(self, reply: Reply, said: str) -> ProviderError:
        try:
            code = self.decode(reply, wire.Problem).code
        except ProviderError:
            code = None
        if reply.status == 500 and any(words in said for words in _WRONG_STATE):
            return self.error(Cause.REFUSED, reply, said)
        if reply.status == 402:
            return self.error(Cause.REFUSED, reply, "the account is out of credits")
        if code == "INSUFFICIENT_SCOPE":
            return self.error(Cause.FORBIDDEN, reply, f"the API key lacks a scope. {said}".strip())
        if code == "IDEMPOTENCY_KEY_IN_PROGRESS":
            return ProviderError(Cause.SERVER, "Nosana is still working on this request (HTTP 409).", status=409)
        return super().failure(reply, said)

    def deployments(self) -> list[msgspec.Raw]:
        def page(cursor: str | None) -> tuple[list[msgspec.Raw], str | None]:
            reply = self.get("/deployments", wire.DeploymentPage, {"limit": PAGE, "cursor": cursor})
            return reply.deployments, reply.pagination.cursor_next

        return all_pages(page)

    def job_rows(self, deployment: str, since: datetime | None) -> list[msgspec.Raw]:
        query = {"limit": PAGE, "created_after": since and f"{since:%Y-%m-%dT%H:%M:%S}.000Z"}

        def page(cursor: str | None) -> tuple[list[msgspec.Raw], str | None]:
            reply = self.get(deployment_path(deployment, "/jobs"), wire.JobPage, {**query, "cursor": cursor})
            return reply.jobs, reply.pagination.cursor_next

        return all_pages(page)

    def newest_events(self, deployment: str) -> list[msgspec.Raw]:
        query = {"limit": PAGE, "sort_order": "desc"}
        return self.get(deployment_path(deployment, "/events"), wire.EventPage, query).events
