"""A GET without httpx's client and the watchdog's thread, which together cost far more than reading the page.

Only the transport differs. Trust, redirects, the size limit, unpacking and the wording of errors are `Http`'s.
"""

import contextlib
import socket
import ssl
import time
import urllib.request
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import httptools
import httpx

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.exporter.targets import MAX_TARGETS
from fleet.providers.utils.http import CONNECT_SECONDS, Http, Reply

MAX_FRAMING_BYTES = 2**17  # in a row, of headers and the like, which the limit on the body does not see
_PIECE = 2**16


def uses_proxy() -> bool:
    """Whether the environment names one. Only `Http` goes through it."""
    return not urllib.request.getproxies().keys().isdisjoint(("http", "https", "all"))


class _Address(NamedTuple):
    tls: bool
    host: str
    port: int
    netloc: str
    path: str


@lru_cache(maxsize=4 * MAX_TARGETS)
def _address(text: str) -> _Address:
    url = httpx.URL(text)
    tls = url.scheme == "https"
    port = url.port or (443 if tls else 80)
    return _Address(tls, url.raw_host.decode(), port, url.netloc.decode(), url.raw_path.decode())


class _Exchange:
    """One request and its reply. All its waits end at one moment, however slowly the bytes drip."""

    def __init__(self, seconds: float) -> None:
        self.fired = self.request_begun = False
        self._ends = time.monotonic() + seconds
        self._socket: socket.socket | None = None
        self._parser = httptools.HttpResponseParser(self)
        # As lenient as httpx. The danger is to a proxy that passes the bytes on.
        self._parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True, lenient_chunked_length=True)
        self.status_code = self._framing = 0
        self.headers: dict[str, str] = {}
        self._pieces: list[bytes] = []
        self._complete = False

    def begin(self, address: _Address, headers: Mapping[str, str], trust: ssl.SSLContext | None) -> None:
        fields = {"Host": address.netloc, "User-Agent": "gpudeck", "Connection": "close", **headers}
        lines = [f"GET {address.path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
        if not "".join(lines).isprintable():
            raise ProviderError(Cause.SETTINGS, "A credential must be a single line of plain ASCII characters.")
        self._socket = socket.create_connection((address.host, address.port), min(self._left(), CONNECT_SECONDS))
        if trust:
            self._socket = trust.wrap_socket(self._timed(), server_hostname=address.host)
        self.request_begun = True
        self._timed().sendall("\r\n".join([*lines, "", ""]).encode())
        while not self.status_code:
            self._receive()

    def iter_raw(self) -> Iterator[bytes]:
        while self._pieces or not self._complete:
            if not self._pieces:
                self._receive()
            pieces, self._pieces = self._pieces, []
            yield b"".join(pieces)

    def close(self) -> None:
        self.__dict__.pop("_parser", None)  # it refers back to us, and would wait for the garbage collector
        if self._socket:
            self._socket.close()

    def _left(self) -> float:
        if (left := self._ends - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def _timed(self) -> socket.socket:
        assert self._socket
        self._socket.settimeout(self._left())
        return self._socket

    def _receive(self) -> None:
        if data := self._timed().recv(_PIECE):
            try:
                self._parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                if not self._complete:
                    raise httpx.RemoteProtocolError("the reply is malformed") from None
            self._framing = 0 if self._pieces else self._framing + len(data)
            if self._framing > MAX_FRAMING_BYTES:
                raise httpx.RemoteProtocolError("the headers do not end")
        elif self.status_code and self.headers.keys().isdisjoint(("Content-Length", "Transfer-Encoding")):
            self._complete = True
        else:
            raise httpx.RemoteProtocolError("the reply stops early")

    # The parser calls these.

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status_code:  # otherwise a trailer
            key, text = name.title().decode("latin-1"), value.strip().decode("latin-1")
            self.headers[key] = f"{self.headers[key]}, {text}" if key in self.headers else text

    def on_headers_complete(self) -> None:
        if self.status_code:
            return
        if (status := self._parser.get_status_code()) >= 200:
            self.status_code = status
        else:
            self.headers.clear()  # of an interim reply

    def on_body(self, piece: bytes) -> None:
        if self.status_code and not self._complete:
            self._pieces.append(piece)

    def on_message_complete(self) -> None:
        self._complete = bool(self.status_code)


class PageFetcher(Http):
    def get(self, url: str, headers: Mapping[str, str]) -> Reply:
        address, reply = _address(url), Reply(0, bytearray())
        trust = self._trust() if address.tls else None
        with contextlib.closing(_Exchange(self._deadline.require())) as exchange:
            try:
                exchange.begin(address, headers, trust)
                self._read(exchange, address.netloc, reply, None)
            except (OSError, httpx.HTTPError) as error:
                exchange.fired = isinstance(error, TimeoutError)
                raise self._explain(error, exchange, address.netloc) from None
        return reply
