"""What the adapters of JSON APIs share: typed replies, errors in plain words, paging, and record-by-record reading."""

import codecs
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

# JSON as servers really write it. A strict decoder refuses a whole list for one flaw in one record's name.

_STEP = 2**20
_START = re.compile(rb"\s*[{\[]")
_ESCAPE = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)
_STRING_OR_NO_NUMBER = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?|(NaN|-?Infinity)')
_CONTROLS = bytes(code for code in range(32) if code not in b"\t\n\r")
_AS_SPACES = bytes.maketrans(_CONTROLS, b" " * len(_CONTROLS))


def repair_json(body: bytearray) -> bytearray:
    """Invalid UTF-8 and lone surrogates become U+FFFD, and NaN and infinity null. What is not JSON stays as it is."""
    if not _START.match(body) or (_is_utf8(body) and _is_json(body)):
        return body
    mended = bytearray()
    for text in codecs.iterdecode(_pieces(body), "utf-8", "replace"):
        mended += text.encode().translate(_AS_SPACES)
    if not _is_json(mended):
        mended[:] = _ESCAPE.sub(lambda found: rb"\ufffd" if found[1] else found[0], mended)
    if not _is_json(mended) and (b"NaN" in mended or b"Infinity" in mended):
        mended[:] = _STRING_OR_NO_NUMBER.sub(lambda found: b"null" if found[1] else found[0], mended)
    return mended if _is_json(mended) else body


def _is_utf8(body: bytearray) -> bool:
    if body.isascii():
        return True
    try:
        for _ in codecs.iterdecode(_pieces(body), "utf-8"):
            pass
    except UnicodeDecodeError:
        return False
    return True


def _is_json(body: bytearray) -> bool:
    try:
        msgspec.json.decode(body, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _pieces(body: bytes | bytearray) -> Iterator[bytes]:
    return (bytes(body[at : at + _STEP]) for at in range(0, len(body), _STEP))


T = TypeVar("T")
W = TypeVar("W")
C = TypeVar("C", bound=Hashable)

MAX_PAGES = 500
_CAUSES = {401: Cause.AUTH, 403: Cause.FORBIDDEN, 404: Cause.NOT_FOUND, 408: Cause.TIMEOUT}
_UNREADABLE = (msgspec.MsgspecError, ValueError, OverflowError, RecursionError)


def segment(name: object) -> str:
    """A provider's name for something, as one step of a path."""
    text = quote(str(name), safe="")
    if text in ("", ".", ".."):
        raise ProviderError(Cause.REFUSED, f"'{text}' cannot be part of an address.")
    return text


class _NoSuchRecord(ProviderError):
    """A 404 from the platform itself. A proxy in front of it answers with a page or with plain text."""


class JsonApi:
    """A platform subclasses it where its credentials or its errors differ."""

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
            said = self.error_message(reply)
            credential = sent.get("Authorization", "").partition(" ")[2]
            raise self.failure(reply, clean(said.replace(credential, "…") if credential else said, 300))
        return reply

    def decode(self, reply: Reply, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(reply.body, type=shape, strict=False)
        except _UNREADABLE as error:
            if reply.body[:200].lstrip().startswith(b"<"):
                what = "a web page in place of JSON. Check the address: it may lead to a sign-in page or a proxy"
            else:
                what = f"something unexpected ({_fault(error)})"
            host = httpx.URL(self.config["url"]).netloc.decode()
            raise ProviderError(Cause.BAD_REPLY, f"{host} answered with {what}.") from None

    def error_message(self, reply: Reply) -> str:
        """The words of an error reply."""
        try:
            body = msgspec.json.decode(reply.body)
        except _UNREADABLE:
            text = reply.body[:2000].decode(errors="replace")
            return "" if "<" in text else text
        words = (body.get(key) for key in ("message", "error")) if isinstance(body, dict) else ()
        return next((text for text in words if isinstance(text, str) and text), "")

    def failure(self, reply: Reply, said: str) -> ProviderError:
        cause = _CAUSES.get(reply.status, Cause.SERVER if reply.status >= 500 else Cause.REFUSED)
        return self.error(cause, reply, said)

    def error(self, cause: Cause, reply: Reply, said: str) -> ProviderError:
        what = {
            Cause.AUTH: "refused the token",
            Cause.FORBIDDEN: "does not let the token do this",
            Cause.NOT_FOUND: "does not have this",
            Cause.SERVER: "failed",
        }.get(cause, "refused the request")
        detail = f": {said.rstrip('.')}." if said else "."
        is_own = cause is Cause.NOT_FOUND and reply.body[:200].lstrip().startswith(b"{")
        kind = _NoSuchRecord if is_own else ProviderError
        return kind(cause, f"{self.title} {what} (HTTP {reply.status}){detail}", status=reply.status)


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
                self._skip(raw, id_of, error)
            else:
                self.items += [] if item is None else [item]
        return self

    def _skip(self, raw: msgspec.Raw, id_of: Callable[[Any], str], error: Exception) -> None:
        try:
            name = id_of(msgspec.json.decode(raw))
        except (*_UNREADABLE, LookupError, TypeError, AttributeError):
            name = ""
        if name and isinstance(name, str):
            self.unreadable.add(clean(name))
        else:  # it could be any of the known ones, so none may be taken for gone
            name, self.complete = "", False
        self.notices.append(
            f"Skipped a record that could not be read{name and f', {clean(name, 80)}'}: {_fault(error)}."
        )

    def caveats(self) -> dict[str, Any]:
        """The fields of a `Listing`."""
        return {"unreadable": self.unreadable, "complete": self.complete, "notices": self.notices}


def _fault(error: Exception) -> str:
    return clean(str(error), 160) if isinstance(error, msgspec.MsgspecError) else "a value is not valid"


# Asking a provider many things at once, of which it may not offer all.

R = TypeVar("R")

AT_ONCE = 8
# The token lacks the right, or the installation the feature.
ABSENT = (Cause.FORBIDDEN, Cause.NOT_FOUND, Cause.NOT_OFFERED)


def read_in_parallel(read: Callable[[T], R], items: Sequence[T]) -> list[R | ProviderError]:
    """A failure that concerns one item takes its place. One that concerns them all stops the rest."""
    fatal: list[ProviderError] = []

    def attempt(item: T) -> R | ProviderError:
        try:
            return fatal[0] if fatal else read(item)
        except ProviderError as error:
            if error.cause in (Cause.AUTH, Cause.RATE_LIMITED) or error.retry_after:
                fatal.append(error)
            return error

    with ThreadPoolExecutor(AT_ONCE) as pool:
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
    """For a call that only adds to what is known."""
    try:
        yield
    except ProviderError as error:
        if error.cause not in ABSENT:
            raise
