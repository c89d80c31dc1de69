"""The exporters' addresses, and fetching all their pages within one poll's time.

Pages are fetched with libcurl. httpx takes several times as much CPU to fetch a page as it takes us to read one.
"""

import itertools
import math
import os
import re
import resource
import ssl
import tempfile
import threading
import time
import urllib.request
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import httpx

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.utils import hostlist, http
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.http import Reply
from fleet.providers.utils.metrics_source import access_headers, require_access
from fleet.providers.utils.text import clean

T = TypeVar("T")

MAX_TARGETS = 5_000
MAX_PAGE_BYTES = 8 * 2**20
WORKERS = 256
OPEN_FILES = 4_096  # each worker holds three, and several providers may be polled at once
PAUSE = 0.005  # seconds with no target finishing, after which one more worker is started

_RANGE = re.compile(r"(\[[^\[\]:]*\])")  # brackets with a colon inside are an IPv6 address
_PEM = re.compile(r"-----BEGIN [A-Z ]+-----[^-]+-----END [A-Z ]+-----")
_TOO_MANY = f"That is more than {MAX_TARGETS:,} targets. Split them between providers of one site."


class Target(NamedTuple):
    url: str
    node: str = ""


def expand_targets(entries: Iterable[str | Mapping[str, str]]) -> list[Target]:
    """Raises ValueError, with a message for whoever wrote the entries."""
    targets: dict[str, Target] = {}
    for entry in entries:
        pattern, node = (entry, "") if isinstance(entry, str) else (entry["url"], entry["node"])
        urls, nodes = _expand(pattern), _expand(node)
        if node and len(nodes) != len(urls):
            raise ValueError(f"The node {node!r} must be a range of {len(urls):,}, one name for each address.")
        for url, name in zip(urls, itertools.cycle(nodes)):
            address = url if "/" in url.partition("://")[2] else f"{url}/metrics"
            if name or address not in targets:
                targets[address] = Target(address, name)
        if len(targets) > MAX_TARGETS:
            raise ValueError(_TOO_MANY)
    return list(targets.values())


def _expand(text: str) -> list[str]:
    pieces = _RANGE.split(text)
    if any(re.search(r"[\[\]]", re.sub(r"(?<=://)\[[^\[\]]*\]", "", piece)) for piece in pieces[::2]):
        raise ValueError(f"{text[:80]!r} has unbalanced brackets.")
    choices: list[list[str]] = []
    for position, piece in enumerate(pieces):
        try:
            choices.append(hostlist.expand(piece) if position % 2 else [piece])
        except ValueError as error:
            raise ValueError(f"In {text[:80]!r}, {error}.") from None
        if math.prod(map(len, choices)) > MAX_TARGETS:
            raise ValueError(_TOO_MANY)
    return ["".join(combination) for combination in itertools.product(*choices)]


def fetch_pages(
    urls: Sequence[str], config: Mapping[str, Any], deadline: Deadline, read: Callable[[int, Reply], T]
) -> list[T | ProviderError]:
    """For each address in order, what `read` made of its position and its reply, or why that failed."""
    headers = {"Accept": "text/plain;version=0.0.4", "Accept-Encoding": "gzip", **access_headers(config)}
    if not "".join(headers.values()).isprintable():
        raise ProviderError(Cause.SETTINGS, "A credential must be a single line of plain ASCII characters.")
    budget = Deadline(deadline.require() * 0.8)
    proxies = urllib.request.getproxies()
    waiting = deque(range(len(urls)))
    outcomes: dict[int, T | ProviderError] = {}

    def attempt(client: _PageClient, position: int) -> T | ProviderError:
        # Should all the rest hang, the workers need this many rounds to try them.
        rounds = math.ceil((len(urls) - position) / WORKERS)
        seconds = min(config["timeout"], math.floor(budget.left() / rounds * 10) / 10)
        if not seconds:
            return deadline.expired("The target")
        try:
            return read(position, client.get(urls[position], seconds))
        except ProviderError as error:
            # A new one, since the original's traceback holds the whole page.
            return ProviderError(error.cause, str(error), retry_after=error.retry_after)

    def work() -> None:
        with closing(_PageClient(headers, proxies, trust)) as client:
            for position in _drain(waiting):
                outcomes[position] = attempt(client, position)

    def trust() -> _Trust:
        with lock:  # worked out once, when the first https target needs it
            return cached_trust()

    _allow_open_files()
    with ExitStack() as files:
        lock, cached_trust = threading.Lock(), cache(lambda: _trust(config, files))
        _run_workers(work, waiting, budget, Deadline(deadline.left() * 0.9))
    return [outcomes.get(position) or deadline.expired("The target") for position in range(len(urls))]


def page_body(reply: Reply) -> bytes:
    require_access(reply.status, "The exporter")
    if reply.status == 404:
        raise ProviderError(Cause.NOT_FOUND, "There is no page at this address (HTTP 404).", status=404)
    if reply.status != 200:
        raise ProviderError(Cause.SERVER, f"The exporter answered with HTTP {reply.status}.")
    return bytes(reply.body)


def _run_workers(work: Callable[[], None], waiting: deque[int], budget: Deadline, cutoff: Deadline) -> None:
    """Returns at `cutoff` at the latest: a worker cannot end while one of its name look-ups hangs."""
    pool = ThreadPoolExecutor(WORKERS, "scrape")
    workers: list[Future[None]] = []
    try:
        before = len(waiting)
        while (left := len(waiting)) and len(workers) < WORKERS and cutoff.left():
            # Threads are added only while the others wait: hundreds of busy ones would just fight over the GIL.
            if left == before:
                workers.append(pool.submit(work))
            before = left
            time.sleep(min(PAUSE, budget.left() / left / 4))
        for worker in wait(workers, cutoff.left()).done:
            worker.result()  # raises what was no ProviderError
    finally:
        waiting.clear()
        pool.shutdown(wait=False)


def _drain(waiting: deque[int]) -> Iterator[int]:
    with suppress(IndexError):
        while True:
            yield waiting.popleft()


def _allow_open_files() -> None:
    """A process often starts with a limit of 1,024, which it may raise itself."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < OPEN_FILES else OPEN_FILES, hard))


class _Trust(NamedTuple):
    """The paths are bytes, because pycurl refuses text that is not ASCII."""

    file: bytes | None = None
    folders: bytes | None = None  # joined as in PATH


def _system_trust() -> _Trust:
    """Where Python's OpenSSL looks. Python's own `capath` is None when SSL_CERT_DIR lists several folders."""
    paths = ssl.get_default_verify_paths()
    folders = os.environ.get(paths.openssl_capath_env, paths.openssl_capath)
    return _Trust(os.fsencode(paths.cafile or "") or None, os.fsencode(folders) or None)


def _trust(config: Mapping[str, Any], files: ExitStack) -> _Trust:
    """The given authorities, else those that Python trusts, as one file or as folders.

    libcurl parses a file once for each worker, and takes from a folder only the certificate that it needs. Given both,
    or the text itself, it would parse them all again for each connection.
    """
    authorities = http.given_authorities(config)
    if not authorities:
        system = _system_trust()
        folders = filter(None, os.fsdecode(system.folders or b"").split(os.pathsep))
        in_file = _certificates([Path(os.fsdecode(system.file))] if system.file else ())
        in_folders = _certificates(path for folder in folders for path in Path(folder).glob("*.[0-9]"))
        if in_file <= in_folders:
            return _Trust(folders=system.folders)
        authorities = "\n".join(in_file | in_folders)
    try:
        path = Path(files.enter_context(tempfile.TemporaryDirectory(prefix="gpudeck-")), "authorities.pem")
        path.write_text(authorities)
    except OSError as error:
        raise ProviderError(Cause.SETTINGS, f"Cannot write a temporary file: {error.strerror}.") from None
    return _Trust(file=bytes(path))


def _certificates(paths: Iterable[Path]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        with suppress(OSError):
            found.update(_PEM.findall(path.read_text("ascii", "ignore")))
    return found


class _Address(NamedTuple):
    url: str
    scheme: str
    host: str
    netloc: str


@lru_cache(maxsize=4 * MAX_TARGETS)
def _address(text: str) -> _Address:
    url = httpx.URL(text)
    return _Address(str(url), url.scheme, url.raw_host.decode(), url.netloc.decode())


def _proxy_for(address: _Address, proxies: Mapping[str, str]) -> str:
    """Empty for none. libcurl alone would ignore HTTP_PROXY in capitals, and a port or a scheme in NO_PROXY."""
    proxy = proxies.get(address.scheme) or proxies.get("all", "")
    for entry in proxies.get("no", "").lower().split(",") if proxy else ():
        name = entry.strip().rpartition("://")[2].lstrip(".")
        if name == "*" or (name and any(f".{own}".endswith(f".{name}") for own in (address.host, address.netloc))):
            return ""
    return proxy and _proxy_url(proxy)


@cache
def _proxy_url(text: str) -> str:
    """Escaped as httpx does it. libcurl refuses a password with an @, a space or an accent in it."""
    try:
        return str(httpx.URL(text if "://" in text else f"http://{text}"))
    except httpx.InvalidURL:  # its message can hold part of the password
        raise ProviderError(Cause.SETTINGS, "The proxy's address in the environment is not valid.") from None


class _PageClient:
    """One worker's libcurl handle. It follows no redirect, and leaves unpacking to the rules of `http`."""

    def __init__(self, headers: Mapping[str, str], proxies: Mapping[str, str], trust: Callable[[], _Trust]) -> None:
        import pycurl  # here, because it takes 9 MB in each process that loads it

        self._proxies, self._trust = proxies, trust
        self._lines: list[bytes] = []
        self._chunks: list[bytes] = []
        self._size = 0
        self._curl = curl = pycurl.Curl()
        fields = {"User-Agent": "gpudeck", "Connection": "close", **headers}
        curl.setopt(pycurl.HTTPHEADER, [f"{name}: {value}" for name, value in fields.items()])
        curl.setopt(pycurl.HTTP_VERSION, pycurl.CURL_HTTP_VERSION_1_1)
        curl.setopt(pycurl.FORBID_REUSE, True)
        curl.setopt(pycurl.NOSIGNAL, True)
        curl.setopt(pycurl.CONNECTTIMEOUT_MS, int(http.CONNECT_SECONDS * 1000))
        curl.setopt(pycurl.HEADERFUNCTION, self._lines.append)
        curl.setopt(pycurl.WRITEFUNCTION, self._receive)
        curl.setopt(pycurl.NOPROXY, "")  # `_proxy_for` decides
        system = _system_trust()
        curl.setopt(pycurl.PROXY_CAINFO, system.file)
        curl.setopt(pycurl.PROXY_CAPATH, system.folders)

    def close(self) -> None:
        self._curl.close()

    def get(self, url: str, seconds: float) -> Reply:
        import pycurl

        curl, address = self._curl, _address(url)
        proxy = _proxy_for(address, self._proxies)
        curl.setopt(pycurl.URL, address.url)
        curl.setopt(pycurl.PROXY, proxy)
        if proxy:  # where its address has no port, libcurl would take 1080
            curl.setopt(pycurl.PROXYPORT, 443 if proxy.startswith("https:") else 80)
        if address.scheme == "https":
            trust = self._trust()
            curl.setopt(pycurl.CAINFO, trust.file)
            curl.setopt(pycurl.CAPATH, trust.folders)
        curl.setopt(pycurl.TIMEOUT_MS, math.ceil(seconds * 1000))
        self._lines.clear()
        self._chunks, self._size = [], 0
        failure = None
        try:
            curl.perform()
        except pycurl.error as error:
            code, message = cast(tuple[int, str], error.args)
            failure = self._explain(code, message, address, seconds)
        return self._reply(address.netloc, failure)

    def _receive(self, chunk: bytes) -> int:
        """Any answer but the chunk's length ends the transfer."""
        self._chunks.append(chunk)
        self._size += len(chunk)
        return len(chunk) if self._size <= MAX_PAGE_BYTES else 0

    def _reply(self, host: str, failure: ProviderError | None) -> Reply:
        """What the headers say comes first: a redirect is a redirect even if its body is cut short."""
        import pycurl

        status, headers = self._curl.getinfo(pycurl.RESPONSE_CODE), _final_headers(self._lines)
        if status < 200 or headers is None:
            raise failure or http.broke_off(host, "the headers do not end")
        http.refuse_redirect_or_throttling(status, headers, host)
        chunks, self._chunks = self._chunks, []
        try:
            body = bytearray().join(http.decoded_body(chunks, headers, host, MAX_PAGE_BYTES))
        except httpx.DecodingError:
            raise failure or http.damaged_gzip(host) from None
        if failure:
            raise failure
        return Reply(status, body)

    def _explain(self, code: int, message: str, address: _Address, seconds: float) -> ProviderError:
        import pycurl

        host, info = address.netloc, self._curl.getinfo
        if self._size > MAX_PAGE_BYTES:
            return http.too_large(host, MAX_PAGE_BYTES)
        if code in (pycurl.E_PEER_FAILED_VERIFICATION, pycurl.E_SSL_CACERT_BADFILE):
            return http.untrusted(host, _why_untrusted(message, address))
        if code == pycurl.E_SSL_CONNECT_ERROR:
            return http.unreachable(host, http.HANDSHAKE_FAILED)
        if (tunnel := info(pycurl.HTTP_CONNECTCODE)) >= 300:
            return http.broke_off(host, f"the proxy answered with HTTP {tunnel}")
        timed_out = code == pycurl.E_OPERATION_TIMEDOUT
        if info(pycurl.REQUEST_SIZE):
            return Deadline(seconds).expired(host) if timed_out else http.broke_off(host, f"libcurl error {code}")
        if timed_out:
            return http.unreachable(host, http.CONNECT_TIMED_OUT)
        if code in (pycurl.E_COULDNT_RESOLVE_HOST, pycurl.E_COULDNT_RESOLVE_PROXY):
            return http.unreachable(host, http.NAME_NOT_FOUND)
        errno = info(pycurl.OS_ERRNO)
        return http.unreachable(host, os.strerror(errno).lower() if errno else http.CONNECT_FAILED)


def _final_headers(lines: Iterable[bytes]) -> dict[str, str] | None:
    """By lower-case name, or None if they are cut short. libcurl also passes on interim replies and trailers."""
    headers: dict[str, str] = {}
    ended = False
    for line in lines:
        if line.startswith(b"HTTP/"):
            headers, ended = {}, False
        elif not (ended := ended or not line.strip()):
            name, _, value = line.decode("latin-1").partition(":")
            name, value = name.lower(), value.strip()
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers if ended else None


def _why_untrusted(message: str, address: _Address) -> str:
    """libcurl's message, in the words that Python gives for every other provider."""
    if re.search("subject name|common name", message):
        kind = "IP address" if re.fullmatch(r"[0-9.]+|.*:.*", address.host) else "Hostname"
        return f"{kind} mismatch, certificate is not valid for '{address.host}'"
    return clean(re.sub(r"^SSL certificate[^:]*: | \([0-9]+\)$", "", message))
