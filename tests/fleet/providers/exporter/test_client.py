"""The lean GET against the client that all other adapters use, on the same replies."""

import gzip
import re
import socket
import ssl
import subprocess
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.exporter.fetching import PageFetcher
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.http import Http
from tests.fleet.providers.exporter.test_adapter import Pages, dcgm_page, exporter
from tests.support.ports import free_port
from tests.support.tools import program

OK, CHUNKED = b"HTTP/1.1 200 OK\r\n", b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.fixture(scope="module")
def site():
    with closing(Pages()) as server:
        yield server


def agreed(url, seconds=60, max_bytes=2**20, **config):
    """What both clients make of it."""
    outcomes = []
    for get in (PageFetcher.get, lambda http, url, headers: Http.request(http, "GET", url, headers=headers)):
        try:
            reply = get(PageFetcher(config, Deadline(seconds), max_bytes), url, {"Accept-Encoding": "gzip"})
            outcomes.append((reply.status, bytes(reply.body)))
        except ProviderError as error:
            outcomes.append((error.cause, re.sub(r"\(\w+Error\)", "", str(error)), error.retry_after))
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


def answering(site, start, again=b"", pause=0):
    def page(handler):
        handler.wfile.write(start)
        while again and not site.closing.wait(pause):
            handler.wfile.write(again)

    site.pages["/raw"] = page
    return f"{site.url}/raw"


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    st.sampled_from([200, 200, 200, 302, 401, 429, 503]),
    st.sampled_from([b"", b"retry-after: 7\r\n", b"Location: /other\r\n", b"Content-Encoding: br\r\n"]),
    st.lists(st.sampled_from([b"x 1\n", b"\r\n0\r\n\r\n", b"#" * 900]), max_size=3).map(b"".join),
    st.booleans(),
    st.sampled_from(["length", "chunks", "close"]),
    st.just(0) | st.integers(0, 80),
)
def test_both_clients_agree(site, status, header, body, packed, framing, lost):
    if packed:
        header, body = header + b"CONTENT-ENCODING: gzip\r\n", gzip.compress(body, mtime=0)
    if framing == "length":
        header += b"content-length: %d\r\n" % len(body)
    elif framing == "chunks":
        header += b"Transfer-Encoding: chunked\r\n"
        body = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (body[:5], body[5:]) if part) + b"0\r\n\r\n"
    reply = b"HTTP/1.1 %d Words\r\n%s\r\n%s" % (status, header, body)
    agreed(answering(site, reply[: max(0, len(reply) - lost)]), max_bytes=2000)


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (b"HTTP/1.1 103 Hints\r\nContent-Encoding: br\r\n\r\n" + OK + b"\r\nx", (200, b"x")),
        (OK + b"Content-Length: 1\r\n\r\nx" + OK + b"Content-Length: 1\r\n\r\ny", (200, b"x")),
        (CHUNKED + b"1;a=b\r\nx\r\n0\r\nA-Trailer: 1\r\n\r\n", (200, b"x")),
        (OK + b"Content-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n", (200, b"x")),
        (b"HTTP/1.0 200 OK\nContent-Type: text/plain\n\nx", (200, b"x")),
        (OK + b"Content-Length: many\r\n\r\nx", (Cause.BAD_REPLY,)),
        (CHUNKED + b"-1\r\nx\r\n", (Cause.BAD_REPLY,)),
        (b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\n", (Cause.BAD_REPLY,)),
        (b"SSH-2.0-OpenSSH_9.2\r\n", (Cause.BAD_REPLY,)),
    ],
)
def test_odd_replies(site, reply, outcome):
    assert agreed(answering(site, reply))[: len(outcome)] == outcome


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (OK + b"\r\n", Cause.TOO_LARGE),
        (OK + b"Long: ", Cause.BAD_REPLY),
        (CHUNKED + b"0\r\nLong: ", Cause.BAD_REPLY),
    ],
)
def test_an_endless_reply_is_cut(site, start, cause):
    assert agreed(answering(site, start, b"x" * 50_000))[0] is cause


@pytest.mark.parametrize("start", [OK + b"Slow: ", OK + b"\r\n"])
def test_a_dripping_reply_ends_at_the_deadline(site, start):
    assert agreed(answering(site, start, b"x", 0.02), seconds=0.7)[0] is Cause.TIMEOUT


def test_failures_to_connect(site):
    assert "connection refused" in agreed(f"http://127.0.0.1:{free_port()}/")[1]
    assert "TLS handshake failed" in agreed(site.url.replace("http", "https"))[1]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "timed out" in agreed(f"https://127.0.0.1:{silent.getsockname()[1]}/", seconds=0.5)[1]


def test_a_trusted_certificate_for_another_name_is_refused(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "ca.pem"
    request = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=lab", "-keyout", key, "-out", certificate]
    subprocess.run([program("openssl"), *request], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with closing(Pages(tls)) as site:
        assert "mismatch" in agreed(site.url, ca_file=str(certificate))[1]
    assert not site.requests


def test_a_credential_cannot_add_a_header(site):
    with pytest.raises(ProviderError, match="single line"):
        PageFetcher({}, Deadline(60)).get(site.url, {"Authorization": "Bearer a\r\nOther: b"})


def test_a_proxy_named_in_the_environment_is_used(site, monkeypatch):
    target = f"http://127.0.0.1:{free_port()}/metrics"
    site.pages[target] = dcgm_page()
    monkeypatch.setenv("http_proxy", site.url)
    monkeypatch.setenv("no_proxy", "")
    assert exporter(target).fetch("metrics").readings[0].node == "gpu01"
