"""Calls to Hydra and to Kpanda, which share a host and a token."""

import re
from typing import Any, TypeVar

import msgspec

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.hydra import wire
from fleet.providers.hydra.redaction import redact
from fleet.providers.json_api import JsonApi, all_pages, segment
from fleet.providers.utils.http import Reply

T = TypeVar("T")

USER = "/apis/hydra.io/v1alpha1"
ADMIN = "/apis/admin.hydra.io/v1alpha1"
KPANDA = "/apis/kpanda.io/v1alpha1"
PAGE_SIZE = 100


def kpanda_path(cluster: str, *steps: str) -> str:
    return "/".join([f"{KPANDA}/clusters", *map(segment, (cluster, *steps))])


class _PastTheEnd(ProviderError):
    pass


def _problem(reply: Reply) -> wire.Problem:
    try:
        return msgspec.json.decode(reply.body, type=wire.Problem)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return wire.Problem()


class HydraApi(JsonApi):
    title = "Hydra"

    def error_message(self, reply: Reply) -> str:
        """Only the error's id: its message may quote a job's environment or a source's keys."""
        name = _problem(reply).id
        return name if re.fullmatch(r"[A-Z][A-Z0-9_-]{0,79}", name) else ""

    def failure(self, reply: Reply, said: str) -> ProviderError:
        # Which status goes with which id is not published, so the id decides.
        name = _problem(reply).id
        if name == "USER-PERMISSION_DENIED" and reply.status != 401:
            return self.error(Cause.FORBIDDEN, reply, said)
        error = super().failure(reply, said)
        return _PastTheEnd(Cause.BAD_REPLY, str(error)) if name == "USER-OUT_OF_PAGE" else error

    def page(self, path: str, number: int, size: int, **query: Any) -> wire.Page:
        prefix = "" if path.startswith(KPANDA) else "page."
        try:
            reply = self.call("GET", path, query={**query, f"{prefix}page": number, f"{prefix}pageSize": size})
        except _PastTheEnd:
            return wire.Page()
        page = self.decode(reply, wire.Page)
        if page.id or page.code or page.message:
            raise self.error(Cause.SERVER, reply, self.error_message(reply))
        return page

    def records(self, path: str, **query: Any) -> list[msgspec.Raw]:
        seen = total = 0

        def read(cursor: int | None) -> tuple[list[msgspec.Raw], int | None]:
            nonlocal seen, total
            number = cursor or 1
            page = self.page(path, number, PAGE_SIZE, **query)
            # The highest count stands: if the list shrinks between two pages, a record slips past.
            items, total = page.items or [], max(total, (page.page or page.pagination or wire.Paging()).total or 0)
            seen += len(items)
            more = seen < total if total else len(items) >= PAGE_SIZE
            if more and not items:
                raise ProviderError(Cause.BAD_REPLY, f"Hydra counts {total:,} records in a list, and gave {seen:,}.")
            return items, number + 1 if more else None

        return all_pages(read)

    def items(self, path: str, shape: type[T], **query: Any) -> list[T]:
        """For a list that is of no use with a record missing."""
        return [self.decode(Reply(200, bytearray(raw)), shape) for raw in self.records(path, **query)]


class QuotingApi(HydraApi):
    """For changes to quotas and nodes, whose refusals have no secret to quote."""

    def error_message(self, reply: Reply) -> str:
        return ": ".join(filter(None, [super().error_message(reply), redact(_problem(reply).message[:2000])]))
