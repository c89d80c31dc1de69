"""The hub's replies. Options and spawner state can hold secrets, so only a few of their keys are ever decoded."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

_EARLIEST = datetime(2015, 1, 1, tzinfo=UTC)


class Root(Struct):
    version: str


class Identity(Struct):
    name: str
    scopes: list[str]


class Server(Struct):
    ready: bool
    stopped: bool
    pending: str | None = None
    display_name: str | None = None
    started: datetime | None = None  # when the start was asked for
    last_activity: datetime | None = None  # a stop and a failed start both set it
    url: str | None = None
    full_url: str | None = None
    user_options: Raw = Raw()
    state: Raw = Raw()

    def __post_init__(self) -> None:
        self.started, self.last_activity = plausible_time(self.started), plausible_time(self.last_activity)


class User(Struct):
    name: str
    groups: list[str] | None = None
    servers: dict[str, Raw] | None = None  # None: the token may not see them

    @property
    def all_shown(self) -> bool:
        """Everyone has a default server, so a view without it is narrowed by the token's scopes."""
        return "" in (self.servers or {})


class Activity(Struct):
    last_activity: datetime | UnsetType | None = UNSET


class Next(Struct):
    offset: int


class Pagination(Struct):
    next: Next | None


class Page(Struct):
    items: list[Raw]
    pagination: Pagination = msgspec.field(name="_pagination")


class ProgressEvent(Struct):
    message: str | None = None
    progress: float | None = None
    ready: bool = False
    failed: bool = False


def plausible_time(at: datetime | None) -> datetime | None:
    at = at and (at if at.tzinfo else at.replace(tzinfo=UTC))
    return at if at and _EARLIEST < at < datetime.now(UTC) + timedelta(days=1) else None


def text_value(table: Raw, key: str | None) -> str:
    """One plain value of a JSON object, as text. A spawn form gives each value as a list of one."""
    try:
        value = msgspec.json.decode(msgspec.json.decode(table, type=dict[str, Raw])[key or ""])
    except (msgspec.MsgspecError, KeyError, ValueError, RecursionError):
        return ""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return str(value).strip() if key and type(value) in (str, int, float) else ""


def spawner_state(state: Raw) -> Raw:
    """That of the spawner which runs the server. A wrapper such as ProfilesSpawner keeps it one level down."""
    with suppress(msgspec.MsgspecError, KeyError, ValueError, RecursionError):
        while True:
            state = msgspec.json.decode(state, type=dict[str, Raw])["child_state"]
    return state
