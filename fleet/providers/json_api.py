"""What the adapters of JSON APIs share: typed replies, plain errors, paging, lists of records and parallel reads."""

import json
import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar
from urllib.parse import quote, urlencode

import httpx
import msgspec

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.settings import read_secret
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.http import Http, Reply
from fleet.providers.utils.text import clean

T = TypeVar("T")
W = TypeVar("W")
R = TypeVar("R")
B = TypeVar("B", bytes, bytearray)
C = TypeVar("C", bound=Hashable)

MAX_PAGES = 500
MAX_PARALLEL_READS = 8
# The token lacks the right, or the installation lacks the feature.
ABSENT = (Cause.FORBIDDEN, Cause.NOT_FOUND, Cause.NOT_OFFERED)

_CAUSES = {401: Cause.AUTH, 403: Cause.FORBIDDEN, 404: Cause.NOT_FOUND, 408: Cause.TIMEOUT}
_UNREADABLE = (msgspec.MsgspecError, ValueError, OverflowError, RecursionError)
_OBJECT_OR_LIST = re.compile(rb"\s*[{\[]")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROLS = bytes(code for code in range(32) if code not in b"\t\n\r")
_CONTROLS_AS_SPACES = bytes.maketrans(_CONTROLS, b" " * len(_CONTROLS))


def repair_json(body: B) -> B:
    """Valid JSON from what servers really write. msgspec would refuse a whole list for one flaw in one record.

    Invalid UTF-8 and lone surrogates become U+FFFD, control characters become spaces, and NaN and infinity become
    null. A body that is valid already, or is no JSON object or list at all, is returned as it is.
    """
    if not _OBJECT_OR_LIST.match(body) or _is_valid_json(body):
        return body
    text = body.translate(_CONTROLS_AS_SPACES).decode(errors="replace")
    try:
        tree = json.loads(text, strict=False, parse_constant=_finite, parse_float=_finite)
        return type(body)(_LONE_SURROGATE.sub("\ufffd", json.dumps(tree, ensure_ascii=False)).encode())
    except (ValueError, RecursionError):
        return body


def _is_valid_json(body: bytes | bytearray) -> bool:
    try:
        msgspec.json.decode(body, type=msgspec.Raw)
        if not body.isascii():
            body.decode()  # msgspec does not check the encoding of what it skips
    except _UNREADABLE:
        return False
    return True


def _finite(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


def segment(name: object) -> str:
    """A provider's name for something, as one step of a path."""
    text = quote(str(name), safe="")
    if text in ("", ".", ".."):
        raise ProviderError(Cause.REFUSED, f"'{text}' cannot be part of an address.")
    return text


class _NoSuchRecord(ProviderError):
    """A 404 from the platform itself. A proxy in front of it answers with a page or with plain text."""


class JsonApi:
    """A client for a JSON API with a bearer token. A platform subclasses it where its credentials or errors differ."""

    title = "The provider"

    def __init__(self, config: Mapping[str, Any], deadline: Deadline) -> None:
        self.config = config
        self.http = Http(config, deadline)

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {read_secret('token', self.config['token'])}"}

    def get(self, path: str, shape: type[T], query: Mapping[str, Any] | None = None, **options: Any) -> T:
        return self.decode(self.call("GET", path, query=query, **options), shape)

    def find(self, path: str, shape: type[T], query: Mapping[str, Any] | None = None) -> T | None:
        """One record, or None where the platform says that it has none."""
        try:
            return self.get(path, shape, query)
        except _NoSuchRecord:
            return None
        except ProviderError as error:
            if error.cause is not Cause.NOT_FOUND:
                raise
            message = f"A server in front of {self.title} answered in its place (HTTP 404)."
            raise ProviderError(Cause.SERVER, message, status=404) from None

    def call(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        **options: Any,
    ) -> Reply:
        """Raises for an error status. `options` are those of `Http.request`."""
        given = urlencode({name: value for name, value in (query or {}).items() if value is not None}, doseq=True)
        url = self.config["url"] + path + (given and f"?{given}")
        sent = {"Accept": "application/json", **self.headers(), **(headers or {})}
        reply = self.http.request(method, url, headers=sent, **options)
        if not (options.get("listen") or options.get("tail")):  # those are logs and streams
            reply.body = repair_json(reply.body)
        if reply.status >= 400:
            message = self.error_message(reply)
            credential = sent.get("Authorization", "").partition(" ")[2]
            raise self.failure(reply, clean(message.replace(credential, "…") if credential else message, 300))
        return reply

    def decode(self, reply: Reply, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(reply.body, type=shape, strict=False)
        except _UNREADABLE as error:
            if reply.body[:200].lstrip().startswith(b"<"):
                what = "a web page in place of JSON. Check the address: it may lead to a sign-in page or a proxy"
            else:
                what = f"something unexpected ({_describe(error)})"
            host = httpx.URL(self.config["url"]).netloc.decode()
            raise ProviderError(Cause.BAD_REPLY, f"{host} answered with {what}.") from None

    def error_message(self, reply: Reply) -> str:
        """The platform's own message in an error reply."""
        try:
            body = msgspec.json.decode(reply.body)
        except _UNREADABLE:
            text = reply.body[:2000].decode(errors="replace")
            return "" if "<" in text else text
        words = (body.get(key) for key in ("message", "error")) if isinstance(body, dict) else ()
        return next((text for text in words if isinstance(text, str) and text), "")

    def failure(self, reply: Reply, message: str) -> ProviderError:
        cause = _CAUSES.get(reply.status, Cause.SERVER if reply.status >= 500 else Cause.REFUSED)
        return self.error(cause, reply, message)

    def error(self, cause: Cause, reply: Reply, message: str) -> ProviderError:
        what = {
            Cause.AUTH: "refused the token",
            Cause.FORBIDDEN: "does not let the token do this",
            Cause.NOT_FOUND: "does not have this",
            Cause.SERVER: "failed",
        }.get(cause, "refused the request")
        detail = f": {message.rstrip('.')}." if message else "."
        is_own = cause is Cause.NOT_FOUND and reply.body[:200].lstrip().startswith(b"{")
        kind = _NoSuchRecord if is_own else ProviderError
        # A refusal's own words are about the job, as when it would pass a quota.
        words = {
            Cause.FORBIDDEN: f"{self.title} does not let gpudeck do this{detail} An admin can see more.",
            Cause.NOT_FOUND: f"{self.title} {what}{detail}",
            Cause.REFUSED: f"{self.title} {what}{detail}",
        }.get(cause, "")
        return kind(cause, f"{self.title} {what} (HTTP {reply.status}){detail}", status=reply.status, words=words)


def all_pages(read: Callable[[C | None], tuple[Iterable[T], C | None]]) -> list[T]:
    """`read` takes a cursor, None at first, and gives a page's items and the next cursor, or None after the last."""
    items: list[T] = []
    seen: set[C] = set()
    cursor: C | None = None
    while True:
        page, cursor = read(cursor)
        items += page
        if cursor is None:
            return items
        if cursor in seen or len(seen) >= MAX_PAGES:
            raise ProviderError(Cause.BAD_REPLY, f"The list's pages do not end: gave up after {len(seen) + 1:,}.")
        seen.add(cursor)


@dataclass
class Records(Generic[T]):
    """The records of a list that could be read, and what a listing must say about the others."""

    items: list[T] = field(default_factory=list)
    unreadable: set[str] = field(default_factory=set)
    complete: bool = True
    notices: list[str] = field(default_factory=list)

    def read(
        self,
        raws: Iterable[msgspec.Raw],
        shape: type[W],
        convert: Callable[[W], T | None],
        id_of: Callable[[Any], str],
    ) -> "Records[T]":
        """Adds what `convert` keeps. `id_of` finds the id in a malformed record's plain JSON, and may raise."""
        decoder = msgspec.json.Decoder(shape, strict=False)
        for raw in raws:
            try:
                item = convert(decoder.decode(raw))
            except _UNREADABLE as error:
                self._skip_raw(raw, id_of, error)
            else:
                self.items += [] if item is None else [item]
        return self

    def skip(self, native_id: str | None) -> None:
        """Marks a record as unreadable. One with no id could be any known record, so none may then count as gone."""
        if native_id is None:
            self.complete = False
        else:
            self.unreadable.add(native_id)

    def _skip_raw(self, raw: msgspec.Raw, id_of: Callable[[Any], str], error: Exception) -> None:
        try:
            name = id_of(msgspec.json.decode(raw))
        except (*_UNREADABLE, LookupError, TypeError, AttributeError):
            name = ""
        name = name if isinstance(name, str) else ""
        self.skip(clean(name) if name else None)
        self.notices.append(
            f"Skipped a record that could not be read{name and f', {clean(name, 80)}'}: {_describe(error)}."
        )

    def caveats(self) -> dict[str, Any]:
        """The fields of a `Listing`."""
        return {"unreadable": self.unreadable, "complete": self.complete, "notices": self.notices}


def _describe(error: Exception) -> str:
    return clean(str(error), 160) if isinstance(error, msgspec.MsgspecError) else "a value is not valid"


def read_in_parallel(read: Callable[[T], R], items: Sequence[T]) -> list[R | ProviderError]:
    """The result or the error for each item. A refused token or a rate limit stops the rest, and is raised."""
    fatal: list[ProviderError] = []

    def attempt(item: T) -> R | ProviderError:
        try:
            return fatal[0] if fatal else read(item)
        except ProviderError as error:
            if error.cause in (Cause.AUTH, Cause.RATE_LIMITED) or error.retry_after:
                fatal.append(error)
            return error

    with ThreadPoolExecutor(MAX_PARALLEL_READS) as pool:
        results = list(pool.map(attempt, items))
    if fatal:
        raise fatal[0]
    return results


def read_where_allowed(read: Callable[[T], R], items: Sequence[T]) -> tuple[list[R], list[tuple[T, ProviderError]]]:
    """The answers, and the items that the token may not read. Any other failure is raised."""
    answers, refusals = [], []
    for item, result in zip(items, read_in_parallel(read, items), strict=True):
        if not isinstance(result, ProviderError):
            answers.append(result)
        elif result.cause in ABSENT:
            refusals.append((item, result))
        else:
            raise result
    return answers, refusals


@contextmanager
def suppress_absent() -> Iterator[None]:
    """For an optional call, which the token or the installation may not allow."""
    try:
        yield
    except ProviderError as error:
        if error.cause not in ABSENT:
            raise
