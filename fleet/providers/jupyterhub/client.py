"""The hub's routes, paging and errors."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import JsonApi, all_pages, segment
from fleet.providers.jupyterhub import schemas
from fleet.providers.utils.http import Reply
from fleet.providers.utils.text import clean

PAGE_SIZE = 200
_PAGED = {"Accept": "application/jupyterhub-pagination+json"}


@dataclass(frozen=True)
class UserServer:
    """A server as the hub listed it, with its owner."""

    user: str
    name: str  # empty for the default server
    groups: list[str] | None
    server: schemas.Server

    @property
    def id(self) -> str:
        return server_id(self.user, self.name)


def server_id(user: str, name: str) -> str:
    return clean(f"{user}/{name}")


def _server_path(user: str, name: str) -> str:
    return f"/hub/api/users/{segment(user)}/" + (f"servers/{segment(name)}" if name else "server")


class JupyterHubClient(JsonApi):
    title = "JupyterHub"

    def failure(self, reply: Reply, message: str) -> ProviderError:
        # A bad token gets 403 too. On /user it comes with no message (6.x) or just "Forbidden" (5.x).
        if reply.status == 403 and (message in ("", "Forbidden") or "credentials" in message):
            return self.error(Cause.AUTH, reply, message)
        return super().failure(reply, message)

    def version(self) -> str:
        return clean(self.get("/hub/api/", schemas.Root).version, 40)

    def identity(self) -> schemas.Identity:
        return self.get("/hub/api/user", schemas.Identity)

    def users(
        self, state: str | None = None, sort: str = "id", last: Callable[[msgspec.Raw], bool] | None = None
    ) -> list[msgspec.Raw]:
        """Stops after a page whose last user satisfies `last`. With no state, all users without their past servers."""

        def read(offset: int | None) -> tuple[list[msgspec.Raw], int | None]:
            query = {"state": state, "sort": sort, "limit": PAGE_SIZE, "offset": offset}
            query |= {"include_stopped_servers": 1} if state else {}
            reply = self.call("GET", "/hub/api/users", query=query, headers=_PAGED)
            if reply.body[:200].lstrip().startswith(b"["):  # a bare list has no sign of further pages
                items = self.decode(reply, list[msgspec.Raw])
                following = (offset or 0) + len(items) if items else None
            else:
                page = self.decode(reply, schemas.Page)
                items, following = page.items, page.pagination.next.offset if page.pagination.next else None
            return items, None if last and items and last(items[-1]) else following

        return all_pages(read)

    def user(self, name: str) -> Reply:
        return self.call("GET", f"/hub/api/users/{segment(name)}", query={"include_stopped_servers": 1})

    def server(self, user: str, name: str) -> UserServer | None:
        """None if the user has no such server. 5.x has no route for a single one."""
        found = self.decode(self.user(user), schemas.User)
        if found.servers and name in found.servers:
            return UserServer(
                user, name, found.groups, self.decode(Reply(200, bytearray(found.servers[name])), schemas.Server)
            )
        if not found.all_shown:
            raise ProviderError(Cause.FORBIDDEN, f"The token may not see the server {server_id(user, name)}.")
        return None

    def progress(self, user: str, name: str, seconds: float) -> list[schemas.ProgressEvent] | None:
        """The events that came within `seconds`. None if the server is not starting and no failure is remembered."""
        try:
            reply = self.call(
                "GET", f"{_server_path(user, name)}/progress", headers={"Accept": "text/event-stream"}, listen=seconds
            )
        except ProviderError as error:
            if error.status in (400, 404):
                return None
            raise
        events = (_decode_event(line[5:]) for line in reply.body.splitlines() if line.startswith(b"data:"))
        return [event for event in events if event]

    def start(self, user: str, name: str) -> Reply:
        """With no body the hub uses the stored options. An empty object would wipe them on 5.x."""
        return self.call("POST", _server_path(user, name))

    def stop(self, user: str, name: str) -> Reply:
        return self.call("DELETE", _server_path(user, name))


def _decode_event(data: bytearray) -> schemas.ProgressEvent | None:
    try:
        return msgspec.json.decode(data, type=schemas.ProgressEvent, strict=False)
    except (msgspec.MsgspecError, ValueError, RecursionError):  # as when we hung up in the middle of it
        return None
