"""Calls to Hydra and to Kpanda, which share a host and a token."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import unquote

import msgspec

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.hydra import schemas
from fleet.providers.json_api import ABSENT, JsonApi, all_pages, read_in_parallel, segment, suppress_absent
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.downloads import Downloads
from fleet.providers.utils.http import Reply
from fleet.providers.utils.text import redact_secrets

T = TypeVar("T")
R = TypeVar("R")

USER_API = "/apis/hydra.io/v1alpha1"
ADMIN_API = "/apis/admin.hydra.io/v1alpha1"
KPANDA_API = "/apis/kpanda.io/v1alpha1"
WORKSPACES_PATH = f"{USER_API}/workspaces"
PAGE_SIZE = 100

UNREADY_SECONDS = 5  # for all the calls to clusters that are not ready, which may hang

REDACTED = "…"

_ADDRESS = re.compile(r"://\S+")
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://|://")


def kpanda_path(cluster: str, *steps: str) -> str:
    return "/".join([f"{KPANDA_API}/clusters", *map(segment, (cluster, *steps))])


class _PastTheEnd(ProviderError):
    pass


def _problem(reply: Reply) -> schemas.Problem:
    try:
        return msgspec.json.decode(reply.body, type=schemas.Problem)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return schemas.Problem()


class HydraClient(JsonApi):
    title = "Hydra"

    def error_message(self, reply: Reply) -> str:
        """Only the error's id: its message may quote a job's environment or a source's keys."""
        name = _problem(reply).id
        return name if re.fullmatch(r"[A-Z][A-Z0-9_-]{0,79}", name) else ""

    def failure(self, reply: Reply, message: str) -> ProviderError:
        # Which status goes with which id is not published, so the id decides.
        name = _problem(reply).id
        if name == "USER-PERMISSION_DENIED" and reply.status != 401:
            return self.error(Cause.FORBIDDEN, reply, message)
        error = super().failure(reply, message)
        return _PastTheEnd(Cause.BAD_REPLY, str(error)) if name == "USER-OUT_OF_PAGE" else error

    def page(self, path: str, number: int, size: int, **query: Any) -> schemas.Page:
        prefix = "" if path.startswith(KPANDA_API) else "page."
        try:
            reply = self.call("GET", path, query={**query, f"{prefix}page": number, f"{prefix}pageSize": size})
        except _PastTheEnd:
            return schemas.Page()
        page = self.decode(reply, schemas.Page)
        if page.id or page.code or page.message:
            raise self.error(Cause.SERVER, reply, self.error_message(reply))
        return page

    def records(self, path: str, **query: Any) -> list[msgspec.Raw]:
        seen = total = 0

        def read(cursor: int | None) -> tuple[list[msgspec.Raw], int | None]:
            nonlocal seen, total
            number = cursor or 1
            page = self.page(path, number, PAGE_SIZE, **query)
            # The highest count is kept: if the list shrinks between two pages, a record slips past.
            items, total = page.items or [], max(total, (page.page or page.pagination or schemas.Paging()).total or 0)
            seen += len(items)
            more = seen < total if total else len(items) >= PAGE_SIZE
            if more and not items:
                raise ProviderError(Cause.BAD_REPLY, f"Hydra counts {total:,} records in a list, and gave {seen:,}.")
            return items, number + 1 if more else None

        return all_pages(read)

    def items(self, path: str, shape: type[T], **query: Any) -> list[T]:
        """For a list that is of no use with a record missing."""
        return [self.decode(Reply(200, bytearray(raw)), shape) for raw in self.records(path, **query)]


class QuotingClient(HydraClient):
    """For changes to quotas and nodes, whose refusals have no secret to quote."""

    def error_message(self, reply: Reply) -> str:
        return ": ".join(filter(None, [super().error_message(reply), redact(_problem(reply).message[:2000])]))


# The workspaces and clusters that the token reaches, and reading many of them at once


@dataclass(frozen=True)
class Place:
    """Where a list is asked for. Without a workspace, that is under the admin routes."""

    cluster: str = ""
    workspace: int | None = None
    storage: str = ""
    ready: bool = True

    @classmethod
    def of(cls, ref: Mapping[str, Any]) -> "Place":
        return cls(ref["cluster"], ref["workspace"], ref["storage"])

    @property
    def ref(self) -> dict[str, Any]:
        return {"cluster": self.cluster, "workspace": self.workspace, "storage": self.storage}

    @property
    def prefix(self) -> str:
        return ADMIN_API if self.workspace is None else f"{USER_API}/workspaces/{self.workspace}"

    def __str__(self) -> str:
        parts = {"storage": self.storage, "workspace": self.workspace, "cluster": self.cluster}
        return ", ".join(f"{word} {name}" for word, name in parts.items() if name)


class Installation:
    """The clients, workspaces and clusters of one poll or action, and the places that it had to skip."""

    def __init__(self, config: Mapping[str, Any], deadline: Deadline, downloads: Downloads) -> None:
        self.config = config
        self.downloads = downloads
        self.deadline = deadline
        self.client = HydraClient(config, deadline)
        self.quoting_client = QuotingClient(config, deadline)
        self.skipped: dict[Place, ProviderError] = {}

    def chosen(self, setting: str) -> set[str]:
        return set((self.config.get(setting) or "").replace(",", " ").split())

    def wants(self, setting: str, name: object) -> bool:
        return not self.chosen(setting) or str(name) in self.chosen(setting)

    def covers(self, place: Place) -> bool:
        chosen_workspace = not place.workspace or self.wants("workspaces", place.workspace)
        return self.wants("clusters", place.cluster) and chosen_workspace

    def is_elsewhere(self, cluster: str, place: Place) -> bool:
        """Whether a record in this place's list is left to another cluster's. Raises if no list will have it."""
        if cluster in ("", place.cluster):
            return False
        if self.wants("clusters", cluster) and all(other.cluster != cluster for other in self.places):
            raise ValueError("no such cluster")
        return True

    def was_skipped(self, place: Place) -> bool:
        """Whether its list, or one that leads to it, was refused or did not come."""
        ways = (place, replace(place, storage=""), Place(workspace=place.workspace))
        return place.cluster in self.unreached or any(way in self.skipped for way in ways)

    @cached_property
    def workspaces(self) -> dict[int, str]:
        """Their names by id."""
        try:
            found = self.downloads.once("workspaces", lambda: self.client.items(WORKSPACES_PATH, schemas.Workspace))
        except ProviderError as error:
            if error.cause not in ABSENT:
                raise
            # Every installation has this route, so it must not pass for a feed that is not offered.
            hint = "Check that the address is the console's, and that the token is a DCE access key."
            raise ProviderError(Cause.SETTINGS, f"The workspaces cannot be listed. {error} {hint}") from None
        names = {item.workspace_id: item.alias or f"workspace {item.workspace_id}" for item in found}
        return {number: name for number, name in names.items() if self.wants("workspaces", number)}

    @cached_property
    def places(self) -> list[Place]:
        """Each workspace in each cluster, and each cluster by itself. `cluster` may be required, so lists name one."""
        spaces = [Place(workspace=number) for number in self.workspaces]
        try:
            clusters = self._clusters(self.client, Place())
            pairs = [replace(cluster, workspace=space.workspace) for space in spaces for cluster in clusters]
        except ProviderError as error:
            if error.cause not in ABSENT:
                raise
            # The token is not an admin's, or this Hydra (such as v0.15.2) has no admin routes.
            pairs = self._clusters_by_workspace(spaces)
            clusters = list({place.cluster: replace(place, workspace=None) for place in pairs}.values())
        return clusters + pairs

    def _clusters_by_workspace(self, spaces: list[Place]) -> list[Place]:
        with suppress_absent():
            return [place for _, found in self.read_each(spaces, self._clusters) for place in found]
        if named := sorted(self.chosen("clusters")):
            return [replace(space, cluster=name) for space in spaces for name in named]
        # Or every feed would pass for one that is not offered, and the provider for a healthy one with no jobs.
        raise ProviderError(
            Cause.SETTINGS, "The token may not list Hydra's clusters. Name them in the setting clusters."
        )

    def _clusters(self, client: HydraClient, space: Place) -> list[Place]:
        found = client.items(f"{space.prefix}/clusters", schemas.Cluster)
        if not found and space.workspace is None:
            raise ProviderError(Cause.BAD_REPLY, "Hydra lists no clusters.")
        wanted = (item for item in found if self.wants("clusters", item.name))
        return [replace(space, cluster=item.name, ready=item.status != "STATUS_NOT_READY") for item in wanted]

    def read_each(self, places: Sequence[Place], read: Callable[[HydraClient, Place], R]) -> list[tuple[Place, R]]:
        """Skips a place that is closed to the token, or whose cluster is not ready, provided that another answers."""
        short_timeout = HydraClient(self.config, Deadline(min(UNREADY_SECONDS, self.deadline.left())))
        places = sorted(places, key=lambda place: place.ready)
        results = read_in_parallel(lambda place: read(self.client if place.ready else short_timeout, place), places)
        answers, errors = [], {}
        for place, result in zip(places, results, strict=True):
            if not isinstance(result, ProviderError):
                answers.append((place, result))
            elif place.ready and result.cause not in ABSENT:
                raise result
            else:
                errors[place] = result
        if errors and not answers:
            raise next(reversed(errors.values()))
        self.skipped |= errors
        return answers

    @property
    def unreached(self) -> set[str]:
        """The clusters that are not ready and did not answer."""
        return {place.cluster for place in self.missed if not place.ready}

    @property
    def missed(self) -> dict[Place, ProviderError]:
        """Leaves out the admin routes that the token lacks, which is nothing to warn of at each poll."""
        skipped = self.skipped.items()
        return {at: error for at, error in skipped if at.workspace or at.storage or error.cause not in ABSENT}

    def notices(self) -> list[str]:
        notices = [f"Cluster {name} is not ready, and did not answer." for name in sorted(self.unreached)]
        return notices + [f"Skipped {place}. {error}" for place, error in self.missed.items() if place.ready]


# Keeping the credentials of a pre-pull's source out of what is stored and shown


def _split_address(address: str) -> tuple[str, str, str, str]:
    """Scheme, user and password, place, and query. A password may hold any character, so no URL parser will do."""
    scheme = match[0] if (match := _SCHEME.match(address)) else ""
    user, _, rest = address.removeprefix(scheme).rpartition("@")
    if re.search(r"[?#]", user):  # the @ may be part of the query, so what follows it is no safer
        return scheme, user, "", rest
    place, *query = re.split(r"[?#]", rest, maxsplit=1)
    return scheme, user, place, "".join(query)


def public_address(address: str) -> str:
    scheme, user, place, query = _split_address(address)
    return scheme + (user and f"{REDACTED}@") + place + (query and f"?{REDACTED}")


def _source_secrets(source: schemas.Source) -> set[str]:
    _, user, _, query = _split_address(source.uri)
    headers = source.options and source.options.http and source.options.http.headers
    found = {user, query, *user.split(":", 1), *(pair.partition("=")[2] for pair in f"{user}&{query}".split("&"))}
    for value in (headers or {}).values():
        found |= {value, value.rpartition(" ")[2]}
    return {form for text in found for form in (text, unquote(text))}


def redact(text: str, source: schemas.Source | None = None) -> str:
    """Without the credentials of any address, and without those of `source` wherever they appear."""
    text = redact_secrets(text, _source_secrets(source) if source else (), REDACTED)
    return _ADDRESS.sub(lambda match: public_address(match[0]), text)
