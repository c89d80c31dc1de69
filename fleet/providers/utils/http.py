"""HTTP for adapters: an overall deadline, a size limit, no redirects and no retries.

The exporter scrapes with a faster library. It shares the rules below for reading a reply, and the words of the errors.
"""

import contextlib
import socket
import ssl
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import httpx

from fleet.providers.errors import Cause, Oversized, ProviderError, Unanswered
from fleet.providers.utils.deadline import Deadline

MAX_REPLY_BYTES = 512 * 2**20
CONNECT_SECONDS = 10.0

# Why a host is unreachable.
CONNECT_FAILED = "the connection failed"
CONNECT_TIMED_OUT = "the connection timed out"
HANDSHAKE_FAILED = "the TLS handshake failed; the server may speak plain http://"
NAME_NOT_FOUND = "its name was not found"

BodyConsumer = Callable[[bytearray], None]

_TRUST_LOCK = threading.Lock()  # or each of many threads would load the system's authorities for itself


@dataclass
class Reply:
    status: int
    body: bytearray
    cut: bool = False  # by `listen` or `tail`


class _Watchdog:
    """Cuts the connection at the deadline. httpx only times each read, which a dripping server never trips."""

    def __init__(self, deadline: Deadline) -> None:
        self.fired = False
        self.request_begun = False
        self._socket: socket.socket | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, args=(deadline,), daemon=True).start()

    def _watch(self, deadline: Deadline) -> None:
        while left := deadline.left():  # it may be extended meanwhile
            if self._closed.wait(left):
                return
        self._fire()

    def trace(self, event: str, info: Mapping[str, Any]) -> None:
        if event.endswith("connect_tcp.complete"):
            # A duplicate, because TLS takes over the original.
            self._socket = info["return_value"].get_extra_info("socket").dup()
            if self.fired:
                self._fire()
        elif event.endswith("send_request_headers.started"):
            self.request_begun = True

    def _fire(self) -> None:
        self.fired = True
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._closed.set()
        if self._socket:
            self._socket.close()


class Http:
    def __init__(self, config: Mapping[str, Any], deadline: Deadline, max_bytes: int = MAX_REPLY_BYTES) -> None:
        self._config = config
        self._deadline = deadline
        self._max_bytes = max_bytes

    def request(
        self,
        method: str,
        url: str,
        *,
        headers: Mapping[str, str],
        json: Any = None,
        form: Mapping[str, str] | None = None,
        listen: float | None = None,
        tail: int | None = None,
        consume: BodyConsumer | None = None,
        max_bytes: int | None = None,
    ) -> Reply:
        """`listen`: hang up on an open stream after these seconds, with what came. `tail`: keep the last bytes only.

        `consume` is shown the body as it grows, and may remove what it has read. That still counts towards the limit,
        which `max_bytes` replaces for this request.
        """
        try:
            host = httpx.URL(url).netloc.decode()
        except httpx.InvalidURL:
            raise ProviderError(Cause.REFUSED, "A name is too long or too odd to be part of an address.") from None
        seconds = self._deadline.require()
        timeout = httpx.Timeout(seconds, connect=min(seconds, CONNECT_SECONDS))
        trust = _ssl_context(given_authorities(self._config))
        limit = max_bytes or self._max_bytes
        reply = Reply(0, bytearray())  # a status of 0: not even the headers came while we listened
        with contextlib.closing(_Watchdog(Deadline(min(seconds, listen)) if listen else self._deadline)) as watchdog:
            try:
                with (
                    httpx.Client(verify=trust, timeout=timeout, headers={"Accept-Encoding": "gzip"}) as client,
                    client.stream(
                        method, url, headers=headers, json=json, data=form, extensions={"trace": watchdog.trace}
                    ) as response,
                ):
                    keep = tail if response.is_success else None  # an error is read whole
                    refuse_redirect_or_throttling(response.status_code, response.headers, host)
                    reply.status = response.status_code
                    for chunk in decoded_body(response.iter_raw(), response.headers, host, limit):
                        reply.body += chunk
                        if keep and len(reply.body) > keep:
                            del reply.body[:-keep]
                            reply.cut = True
                        if consume:
                            consume(reply.body)
            except httpx.HTTPError as error:
                if not (listen and watchdog.fired):
                    failure = self._explain(error, watchdog, host)
                    if failure.cause is Cause.BAD_REPLY and not reply.status:
                        failure = Unanswered(failure.cause, str(failure))
                    raise failure from None
            if watchdog.fired:  # to a reply with no stated length, the cut looks like its end
                if not listen:
                    raise self._deadline.expired(host)
                reply.cut = True
        return reply

    def _explain(self, error: Exception, watchdog: _Watchdog, host: str) -> ProviderError:
        timed_out = watchdog.fired or isinstance(error, httpx.TimeoutException)
        if watchdog.request_begun:
            if timed_out:
                return self._deadline.expired(host)
            if isinstance(error, httpx.DecodingError):
                return damaged_gzip(host)
            return broke_off(host, type(error).__name__)
        root: BaseException | None = error
        while root is not None and not isinstance(root, OSError):
            root = root.__cause__ or root.__context__
        if isinstance(root, ssl.SSLCertVerificationError):
            return untrusted(host, root.verify_message)
        if timed_out:
            detail = CONNECT_TIMED_OUT
        elif isinstance(root, ssl.SSLError):
            detail = HANDSHAKE_FAILED
        elif isinstance(root, socket.gaierror):
            detail = NAME_NOT_FOUND
        else:
            detail = root.strerror.lower() if root and root.strerror else CONNECT_FAILED
        return unreachable(host, detail)


def unreachable(host: str, detail: str) -> ProviderError:
    return ProviderError(Cause.UNREACHABLE, f"{host} is unreachable: {detail}.")


def untrusted(host: str, reason: str) -> ProviderError:
    return ProviderError(
        Cause.CERTIFICATE,
        f"The certificate of {host} is not trusted: {reason.rstrip('.')}. "
        "If your own authority issued it, give that authority's certificate.",
    )


def broke_off(host: str, detail: str) -> ProviderError:
    return ProviderError(Cause.BAD_REPLY, f"{host} broke off, or does not speak HTTP ({detail}).")


def damaged_gzip(host: str) -> ProviderError:
    return ProviderError(Cause.BAD_REPLY, f"The compressed reply from {host} is cut short or damaged.")


def too_large(host: str, max_bytes: int, length: int | None = None) -> ProviderError:
    return Oversized(f"The reply from {host} is larger than the {max_bytes / 2**20:g} MiB limit.", length)


def decoded_body(chunks: Iterable[bytes], headers: Mapping[str, str], host: str, max_bytes: int) -> Iterator[bytes]:
    """The body piece by piece. The limit counts unpacked bytes. Damaged gzip raises `httpx.DecodingError`."""
    encoding, size = headers.get("content-encoding", "").lower(), 0
    if encoding not in ("", "identity", "gzip"):  # httpx would unpack it in one piece, whatever its size
        raise ProviderError(Cause.BAD_REPLY, f"The reply from {host} is compressed in another way than plain gzip.")
    stated = headers.get("content-length", "")
    if stated.isascii() and stated.isdigit() and (length := int(stated[:20])) > max_bytes:
        raise too_large(host, max_bytes, None if encoding == "gzip" else length)
    for chunk in _gunzip(chunks) if encoding == "gzip" else chunks:
        size += len(chunk)
        if size > max_bytes:
            raise too_large(host, max_bytes)
        yield chunk


def _gunzip(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """httpx's own decoder accepts a stream that stops early, and inflates a chunk to any size."""
    stream = None
    for data in chunks:
        while data:
            if stream is None or stream.eof:
                stream = zlib.decompressobj(zlib.MAX_WBITS | 16)
            try:
                yield stream.decompress(data, 2**20)
            except zlib.error as error:
                raise httpx.DecodingError(str(error)) from None
            data = stream.unused_data if stream.eof else stream.unconsumed_tail
    if stream and not stream.eof:
        raise httpx.DecodingError("the stream stops early")


def given_authorities(config: Mapping[str, Any]) -> str:
    """The PEM certificates that a provider trusts in place of the system's. Empty if it names none."""
    path = config.get("ca_file")
    try:
        from_file = Path(path).read_text("ascii", "ignore") if path else ""
        authorities = f"{from_file}\n{config.get('ca_certificate') or ''}".strip()
        with _TRUST_LOCK:
            _ssl_context(authorities)  # checks them, and fills the cache
    except OSError as error:
        detail = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise ProviderError(Cause.SETTINGS, f"Cannot use ca_file {path}: {detail}.") from None
    return authorities


@lru_cache(maxsize=32)
def _ssl_context(authorities: str) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=authorities or None)
    if authorities:  # Python 3.13 would refuse a private authority that has no key identifiers
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def refuse_redirect_or_throttling(status: int, headers: Mapping[str, str], host: str) -> None:
    if 300 <= status < 400:
        raise ProviderError(
            Cause.BAD_REPLY,
            f"{host} answered with a redirect (HTTP {status}). Credentials are never sent on: set the final address.",
        )
    if status not in (429, 503):
        return
    wait = _retry_after(headers.get("retry-after", ""))
    if status == 429:
        raise ProviderError(Cause.RATE_LIMITED, f"{host} asks for fewer requests (HTTP 429).", retry_after=wait)
    if wait is not None:
        raise ProviderError(Cause.SERVER, f"{host} is unavailable for now (HTTP 503).", retry_after=wait)


def _retry_after(value: str) -> float | None:
    if value.isascii() and value.isdigit():
        return float(value[:9])
    try:
        moment = parsedate_to_datetime(value)
    except (ValueError, OverflowError):
        return None
    return max(0.0, (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds())
