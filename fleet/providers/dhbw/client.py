"""The platform's routes, paging and errors. Every call is made as the token's owner."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import msgspec

from fleet.providers.dhbw import schemas
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import JsonApi, Records, all_pages, suppress_absent
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.http import Reply

TITLE = "DHBW Cloud"
MAX_PAGE_SIZE = 500
UNNAMED_OWNER = "the token's owner"


class DhbwClient(JsonApi):
    title = TITLE

    def __init__(self, config: Mapping[str, Any], facts: dict[str, Any], deadline: Deadline) -> None:
        super().__init__(config, deadline)
        self.facts = facts
        self.deadline = deadline

    def headers(self) -> dict[str, str]:
        return {**super().headers(), "Accept-Language": "en"}

    def failure(self, reply: Reply, message: str) -> ProviderError:
        # How the platform refuses a write with a read-only token is not known, so that has no case here.
        error = super().failure(reply, message)
        if reply.status == 503 and _error_code(reply) == "auth_unavailable":  # turned away before anything was done
            error.cause = Cause.UNREACHABLE
        return error

    @cached_property
    def me(self) -> schemas.Me:
        """Asked in every poll and action, since the token may have been swapped for another person's."""
        me = self.get("/v1/me", schemas.Me)
        me.email = self.facts["owner"] = me.email or self._owner_of_own_jobs()
        return me

    def _owner_of_own_jobs(self) -> str:
        people = Records[str]()
        with suppress_absent():
            newest = self.pages("/v1/gpu/jobs", limit=1, enough=lambda page: True)
            people.read(newest, schemas.Job, lambda job: job.person, str)
        return next(iter(people.items), "")

    def pages(
        self,
        path: str,
        query: Mapping[str, Any] | None = None,
        *,
        limit: int = MAX_PAGE_SIZE,
        enough: Callable[[list[msgspec.Raw]], bool] = lambda items: False,
    ) -> list[msgspec.Raw]:
        """A whole list, or its pages up to the first that is `enough`."""

        def read(offset: int | None) -> tuple[list[msgspec.Raw], int | None]:
            reply = self.call("GET", path, query={**(query or {}), "limit": limit, "offset": offset or 0})
            if reply.body[:200].lstrip().startswith(b"["):  # older versions do not page
                return self.decode(reply, list[msgspec.Raw]), None
            page = self.decode(reply, schemas.Page)
            items = page.items or []
            following = (offset or 0) + len(items)
            return items, following if following < page.total and not (items and enough(items)) else None

        return all_pages(read)

    def projects(self) -> Records[schemas.Project]:
        raws = self.pages("/v1/workspaces/projects", {"all": "true"} if self.me.is_admin else None)
        found = Records[schemas.Project]().read(
            raws, schemas.Project, lambda project: project, lambda plain: plain["slug"]
        )
        # The platform also lists none when it cannot read them.
        found.complete = bool(raws) and not found.notices
        return found

    def machines(self) -> list[msgspec.Raw] | None:
        return _NonQuotingClient(self.config, self.facts, self.deadline).get("/v1/fleet", schemas.Machines).peers


class _NonQuotingClient(DhbwClient):
    """For the route that holds the enrolment token: not even its errors are quoted."""

    def error_message(self, reply: Reply) -> str:
        return ""


def _error_code(reply: Reply) -> str:
    try:
        return msgspec.json.decode(reply.body, type=schemas.Problem).code
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return ""


def refusal(message: str) -> ProviderError:
    return ProviderError(Cause.REFUSED, message)


def same_person(one: str, other: str | None) -> bool:
    return bool(other) and one.lower() == str(other).lower()


def may_be_same_person(one: str, other: str | None) -> bool:
    """For servers, which are always the token owner's own, even where that person's name is not known."""
    return not (one and other) or same_person(one, other)
