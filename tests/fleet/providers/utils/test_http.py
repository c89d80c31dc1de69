"""Servers that misbehave, and which servers are trusted."""

import gzip
from contextlib import closing

import pytest

from fleet import config
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.slurm.adapter import SlurmAdapter
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.http import Http
from tests.fleet.providers.certificates import self_signed
from tests.support.authority import OldAuthority, be_as_strict_as_python_3_13
from tests.support.fake_slurm import FakeSlurm
from tests.support.loopback import LoopbackServer, send
from tests.support.ports import free_port

PAGE = b'DCGM_FI_DEV_GPU_UTIL{gpu="0",UUID="GPU-1",Hostname="gpu01"} 7\n'


def failure(respond, seconds=20.0):
    with (
        closing(LoopbackServer(lambda handler: respond(handler, server))) as server,
        pytest.raises(ProviderError) as caught,
    ):
        Http({}, Deadline(seconds), max_bytes=2**20).request("GET", server.url, headers={})
    return caught.value


def forever(start, piece, pause):
    def respond(handler, server):
        handler.wfile.write(start)
        while not server.closing.wait(pause):
            handler.wfile.write(piece)

    return respond


@pytest.mark.parametrize(
    ("start", "piece"), [(b"", b""), (b"HTTP/1.0 200 OK\r\nX-Slow: ", b"x"), (b"HTTP/1.0 200 OK\r\n\r\n", b" ")]
)
def test_silence_and_dripping_end_at_the_deadline(start, piece):
    error = failure(forever(start, piece, 0.05), seconds=0.5)
    assert (error.cause, error.may_have_acted) == (Cause.TIMEOUT, True)


def test_an_endless_reply_is_cut_off():
    assert failure(forever(b"HTTP/1.0 200 OK\r\n\r\n", b" " * 65536, 0)).cause is Cause.TOO_LARGE


def test_the_size_limit_counts_unpacked_bytes():
    packed = gzip.compress(bytes(2**23))
    assert failure(lambda handler, _: send(handler, 200, packed, {"Content-Encoding": "gzip"})).cause is Cause.TOO_LARGE


@pytest.mark.parametrize(("status", "kept"), [(200, b"6789"), (403, b"0123456789")])
def test_only_a_good_reply_is_cut_to_its_tail(status, kept):
    with closing(LoopbackServer(lambda handler: send(handler, status, b"0123456789"))) as server:
        reply = Http({}, Deadline(20)).request("GET", server.url, headers={}, tail=4)
    assert (reply.body, reply.cut) == (kept, status == 200)


def test_a_redirect_is_not_followed(slurm):
    error = failure(lambda handler, _: send(handler, 302, b"", {"Location": f"{slurm.url}/slurm/v0.0.45/jobs"}))
    assert "redirect" in str(error) and slurm.requests == []


@pytest.mark.parametrize(("header", "wait"), [("90", 90), ("Wed, 01 Jan 2020 00:00:00 GMT", 0), ("soon", None)])
def test_retry_after(header, wait):
    assert failure(lambda handler, _: send(handler, 429, b"", {"Retry-After": header})).retry_after == wait


def diagnosis(settings):
    return config.test_connection(SlurmAdapter, settings)[0]


def test_unreachable_is_named(slurm):
    assert "is unreachable: connection refused" in diagnosis(slurm.settings(url=f"http://127.0.0.1:{free_port()}")).text
    assert "plain http" in diagnosis(slurm.settings(url=slurm.url.replace("http", "https"))).text


def test_a_certificate_is_refused_until_its_authority_is_given(tmp_path):
    certificate, tls = self_signed(tmp_path)
    with closing(FakeSlurm(tls=tls)) as slurm:
        assert "certificate of 127.0.0.1" in diagnosis(slurm.settings()).text
        assert diagnosis(slurm.settings(ca_file=str(certificate))).level == "ok"
        assert diagnosis(slurm.settings(ca_certificate=certificate.read_text())).level == "ok"


@pytest.mark.parametrize("setting", ["ca_file", "ca_certificate"])
@pytest.mark.parametrize("kind", ["kubernetes", "exporter"])  # the exporter has a client of its own
def test_an_authority_without_key_identifiers_is_trusted_for_the_names_it_issued(kind, setting, tmp_path, monkeypatch):
    be_as_strict_as_python_3_13(monkeypatch)
    authority, requests = OldAuthority(tmp_path), []
    trusted = {setting: str(authority.ca_file) if setting == "ca_file" else authority.ca_file.read_text()}

    def findings(url, **more):
        address = {"targets": [url]} if kind == "exporter" else {"url": url}
        adapter = config.adapter_for(kind)
        values = config.validate("lab", adapter, {"token": "abc", **address, **more}, tmp_path, {})
        return " ".join(finding.text for finding in config.test_connection(adapter, values))

    def respond(handler):
        requests.append(handler.path)
        send(handler, 200, PAGE)

    with closing(LoopbackServer(respond, authority.server_context())) as server:
        assert "is not trusted" in findings(server.url)
        assert "mismatch" in findings(server.url.replace("127.0.0.1", "localhost"), **trusted)
        assert requests == []
        assert "is not trusted" not in findings(server.url, **trusted)
        assert requests


def test_a_stated_length_past_the_limit_is_refused_at_once():
    error = failure(forever(b"HTTP/1.0 200 OK\r\nContent-Length: 1048577\r\n\r\n", b"", 1))
    assert (error.cause, error.length) == (Cause.TOO_LARGE, 2**20 + 1)


def test_a_deadline_that_is_extended_during_a_reply_holds():
    deadline = Deadline(1)
    deadline.longest = 1.2
    drip = forever(b"HTTP/1.0 200 OK\r\n\r\n", b" ", 0.02)
    with (
        closing(LoopbackServer(lambda handler: drip(handler, server))) as server,
        pytest.raises(ProviderError) as error,
    ):
        Http({}, deadline).request("GET", server.url, headers={}, consume=lambda body: deadline.extend(1))
    assert "within 1.2 seconds" in str(error.value)
    assert not deadline.left()
