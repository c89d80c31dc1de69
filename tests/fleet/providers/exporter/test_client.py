"""The targets, and fetching their pages. The scrape must treat a reply as the client of all other adapters does."""

import gzip
import re
import resource
import select
import socket
import tempfile
import threading
from contextlib import closing

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.exporter import client
from fleet.providers.exporter.adapter import ExporterAdapter
from fleet.providers.exporter.client import Target, expand_targets, fetch_pages
from fleet.providers.settings import SettingsError
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.http import Http
from tests.fleet.providers.certificates import self_signed
from tests.fleet.providers.metrics_helpers import (
    checked,
    exporter,
)
from tests.standins.exporter import Pages, dcgm_page
from tests.support.loopback import send
from tests.support.ports import free_port

OK, CHUNKED = b"HTTP/1.1 200 OK\r\n", b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def fetch(*urls, seconds=60, **config):
    return fetch_pages(urls, {"timeout": seconds, **config}, Deadline(600), lambda _, reply: reply)


def agreed(url, seconds=60, max_bytes=2**20, **config):
    """What both clients make of it, less the library's own name for a broken reply."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "MAX_PAGE_BYTES", max_bytes)
        outcomes = fetch(url, seconds=seconds, **config)
    try:
        outcomes.append(Http(config, Deadline(seconds), max_bytes).request("GET", url, headers={}))
    except ProviderError as error:
        outcomes.append(error)
    ours, theirs = (
        (item.cause, re.sub(r"(?<=speak HTTP) \(.*\)", "", str(item)), item.retry_after)
        if isinstance(item, ProviderError)
        else (item.status, bytes(item.body))
        for item in outcomes
    )
    assert ours == theirs
    return ours


def answering(site, start, again=b"", pause=0):
    def page(handler):
        handler.wfile.write(start)
        while again and not site.closing.wait(pause):
            handler.wfile.write(again)

    site.pages["/raw"] = page
    return f"{site.url}/raw"


@pytest.fixture
def tls_site(tmp_path):
    certificate, context = self_signed(tmp_path)
    with closing(Pages(context)) as server:
        server.certificate, server.pages["/metrics"] = certificate, dcgm_page()
        yield server


@pytest.fixture
def proxy(monkeypatch):
    """Answers every GET itself, and tunnels to the loopback port that a CONNECT names."""

    def tunnel(handler):
        server.requests.append((handler.path, handler.headers))
        if server.refuses:
            return send(handler, 403, b"")
        with socket.create_connection(("127.0.0.1", int(handler.path.rpartition(":")[2]))) as far:
            handler.wfile.write(b"HTTP/1.1 200 Connected\r\n\r\n")
            other = {far: handler.connection, handler.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(2**16):
                other[ready].sendall(data)
        return None

    for name in ("http", "https", "all", "no"):
        monkeypatch.delenv(f"{name}_proxy", raising=False)
        monkeypatch.delenv(f"{name.upper()}_PROXY", raising=False)
    with closing(Pages()) as server:
        server.server.RequestHandlerClass.do_CONNECT, server.refuses = tunnel, False
        yield server


def test_targets_expand():
    entries = ["http://g[08-10]:9400", "http://[fe80::1]:[1-2]/m/", {"url": "http://h[1,3]/m", "node": "n[5-6]"}]
    assert expand_targets(entries) == [
        *(Target(f"http://g{number}:9400/metrics") for number in ("08", "09", "10")),
        *(Target(f"http://[fe80::1]:{port}/m/") for port in (1, 2)),
        Target("http://h1/m", "n5"),
        Target("http://h3/m", "n6"),
    ]
    typed = "http://g[08-10]:9400\r\n\r\n http://[fe80::1]:[1-2]/m/\nhttp://h[1,3]/m  n[5-6]"
    assert checked(ExporterAdapter, {"targets": typed})["targets"] == entries


@pytest.mark.parametrize(
    ("targets", "said"),
    [
        ([], "list of 1 to"),
        (["gpu01:9400"], "must start with http"),
        (["http://g[1-3/metrics"], "unbalanced"),
        (["http://g[3-1]/metrics"], "rising range"),
        (["http://g[1-999]-[1-999]/metrics"], "more than 5,000"),
        (["http://me:secret@g/metrics"], "must not hold"),
        (["http://a..b/metrics"], "not a valid address"),
        ([{"url": "http://g[1-2]", "node": "one"}], "one name for each"),
        ([{"url": "http://g", "nod": "one"}], "Did you mean 'node'"),
        ([{"node": "one"}], "needs a url"),
        ([7], "as text"),
    ],
)
def test_bad_targets_are_refused(targets, said):
    with pytest.raises(SettingsError, match=said):
        checked(ExporterAdapter, {"targets": targets})


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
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
    assert agreed(answering(site, start, b"x", 0.02), seconds=0.5)[0] is Cause.TIMEOUT


def test_failures_to_connect(site):
    assert "connection refused" in agreed(f"http://127.0.0.1:{free_port()}/")[1]
    assert "TLS handshake failed" in agreed(site.url.replace("http", "https"))[1]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "timed out" in agreed(f"https://127.0.0.1:{silent.getsockname()[1]}/", seconds=0.5)[1]


def test_a_failure_leaves_nothing_behind_for_the_next_target(site, monkeypatch):
    monkeypatch.setattr(client, "WORKERS", 1)
    site.pages["/good"] = "x"
    cut, dead = answering(site, OK + b"Content-Length: 9\r\n\r\nabc"), f"http://127.0.0.1:{free_port()}/"
    broken, refused, good = fetch(cut, dead, f"{site.url}/good")
    assert (broken.cause, refused.cause, good.body) == (Cause.BAD_REPLY, Cause.UNREACHABLE, b"x")


def test_tls_and_credentials(tls_site):
    assert "not trusted: self-signed certificate." in agreed(tls_site.url)[1]
    assert "not trusted" in exporter(tls_site.url).test_connection()[0].text
    assert exporter(tls_site.url, ca_file=str(tls_site.certificate), token="abc").fetch("metrics").readings
    assert [headers["Authorization"] for _, headers in tls_site.requests] == ["Bearer abc"]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_trusted_certificate_for_another_name_is_refused(tmp_path, host):
    certificate, context = self_signed(tmp_path, address=None)
    with closing(Pages(context)) as site:
        assert "mismatch" in agreed(site.url.replace("127.0.0.1", host), ca_file=str(certificate))[1]
    assert not site.requests


@pytest.mark.parametrize(
    ("in_file", "in_folder"), [("ours", None), (None, "ours"), ("other", "ours"), ("ours", "ours")]
)
def test_the_systems_authorities_are_trusted_unless_others_are_given(
    tls_site, in_file, in_folder, tmp_path, monkeypatch
):
    (folder := tmp_path / "system").mkdir()
    other, _ = self_signed(folder)
    texts = {"ours": tls_site.certificate.read_text(), "other": other.read_text(), None: ""}
    (tmp_path / "bundle.pem").write_text(texts[in_file])
    (folder / "96202c0b.0").write_text(texts[in_folder])  # OpenSSL's hash of the name CN=lab
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "bundle.pem"))
    monkeypatch.setenv("SSL_CERT_DIR", str(folder))
    assert exporter(tls_site.url).fetch("metrics").readings
    assert fetch(tls_site.url, ca_file=str(other))[0].cause is Cause.CERTIFICATE


@pytest.mark.parametrize("bundled", [False, True])
def test_the_system_may_have_several_folders_of_authorities(tls_site, bundled, tmp_path, monkeypatch):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    second.mkdir()
    other, _ = self_signed(first)
    if not bundled:
        (first / "00000000.0").write_text(other.read_text())
    (second / "96202c0b.0").write_text(tls_site.certificate.read_text())
    monkeypatch.setenv("SSL_CERT_FILE", str(other))
    monkeypatch.setenv("SSL_CERT_DIR", f"{first}:{second}")
    assert exporter(tls_site.url).fetch("metrics").readings


def test_paths_need_not_be_ascii(site, tls_site, tmp_path, monkeypatch):
    """Conda's Python keeps its authorities in its own folder, which is often under a person's home."""
    (home := tmp_path / "josé").mkdir()
    (home / "96202c0b.0").write_text(tls_site.certificate.read_text())
    monkeypatch.setenv("SSL_CERT_FILE", str(home / "96202c0b.0"))
    monkeypatch.setenv("SSL_CERT_DIR", str(home))
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    site.pages["/metrics"] = dcgm_page()
    assert exporter(site.url).fetch("metrics").readings
    assert exporter(tls_site.url).fetch("metrics").readings
    assert exporter(tls_site.url, ca_file=str(tls_site.certificate)).fetch("metrics").readings


def test_an_unusable_ca_file_fails_only_the_targets_that_need_it(site, tls_site, tmp_path):
    (ca_file := tmp_path / "ca.txt").write_text("hello")
    assert "holds no PEM certificate" in agreed(tls_site.url, ca_file=str(ca_file))[1]
    assert fetch(site.url, ca_file=str(ca_file))[0].status == 404


def test_a_credential_cannot_add_a_header(site):
    with pytest.raises(ProviderError, match="single line"):
        fetch(site.url, token="a\r\nOther: b")


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_a_proxy_named_in_the_environment_is_used(proxy, variable, monkeypatch):
    target = f"http://127.0.0.1:{free_port()}/metrics"
    proxy.pages[target] = dcgm_page()
    monkeypatch.setenv(variable, proxy.url.replace("//", "//me:pw@"))
    assert exporter(target).fetch("metrics").readings[0].node == "gpu01"
    assert proxy.requests[0][1]["Proxy-Authorization"] == "Basic bWU6cHc="


@pytest.mark.parametrize("password", ["p@ss", "pä ss", "p%40ss"])
@pytest.mark.parametrize("scheme", ["http://", ""])
def test_a_proxys_password_need_not_be_escaped(proxy, scheme, password, monkeypatch):
    target = f"http://127.0.0.1:{free_port()}/metrics"
    proxy.pages[target] = "x"
    monkeypatch.setenv("http_proxy", proxy.url.replace("http://", f"{scheme}me:{password}@"))
    assert agreed(target) == (200, b"x")
    ours, theirs = (headers["Proxy-Authorization"] for _, headers in proxy.requests)
    assert ours == theirs


def test_a_malformed_proxy_is_named_without_its_password(site, proxy, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:planted/word@"))
    [error] = fetch(site.url)
    assert (error.cause, "proxy" in str(error), "planted" in str(error)) == (Cause.SETTINGS, True, False)


@pytest.mark.parametrize(
    ("no_proxy", "direct"),
    [
        ("", False),
        ("other.test, localhost", True),
        ("other.test,*", True),
        ("localhost:{port}", True),
        ("http://localhost", True),
        ("localhost:1", False),
        ("host", False),
    ],
)
def test_no_proxy(site, proxy, no_proxy, direct, monkeypatch):
    port = site.server.server_port
    target = f"http://localhost:{port}/metrics"
    site.pages["/metrics"], proxy.pages[target] = "direct", "proxied"
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("NO_PROXY", no_proxy.format(port=port))
    assert agreed(target) == (200, b"direct" if direct else b"proxied")


def test_a_tunnel_keeps_the_credentials_from_the_proxy(tls_site, proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    assert exporter(tls_site.url, ca_file=str(tls_site.certificate), token="abc").fetch("metrics").readings
    assert [headers["Authorization"] for _, headers in proxy.requests + tls_site.requests] == [None, "Bearer abc"]
    assert fetch(tls_site.url)[0].cause is Cause.CERTIFICATE
    proxy.refuses = True
    assert agreed(tls_site.url)[0] is Cause.BAD_REPLY


@pytest.mark.parametrize(
    ("before", "after"), [((1024, 2**19), [(4096, 2**19)]), ((1024, 2048), [(2048, 2048)]), ((8192, 8192), [])]
)
def test_a_low_limit_on_open_files_is_raised(site, before, after, monkeypatch):
    limits = []
    monkeypatch.setattr(resource, "getrlimit", lambda _: before)
    monkeypatch.setattr(resource, "setrlimit", lambda _, limit: limits.append(limit))
    fetch(site.url)
    assert limits == after


def test_hanging_targets_do_not_starve_the_rest(site, monkeypatch):
    monkeypatch.setattr(client, "WORKERS", 4)
    site.pages = {f"/hang{number}": lambda handler: site.closing.wait() for number in range(8)} | {"/good": dcgm_page()}
    report = exporter(f"{site.url}/hang[0-7]", f"{site.url}/good", seconds=3).fetch("metrics")
    assert len(report.readings) == 1
    assert ["did not finish" in failure.message for failure in report.failures] == [True] * 8


def test_targets_are_scraped_at_once(site):
    everyone = threading.Barrier(40, timeout=30)

    def page(handler):
        everyone.wait()
        send(handler, 200, dcgm_page(handler.path[1:]).encode())

    site.pages = {f"/gpu{number}": page for number in range(40)}
    assert len(exporter(f"{site.url}/gpu[0-39]", timeout=40).fetch("metrics").readings) == 40
