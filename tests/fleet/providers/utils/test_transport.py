"""Servers and commands that misbehave."""

import gzip
import ssl
import subprocess
import sys
from contextlib import closing

import pytest

from fleet import config
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.slurm.adapter import SlurmAdapter
from fleet.providers.utils.commands import Runner, inherited_environment
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.http import Http
from tests.support.fake_slurm import FakeSlurm
from tests.support.loopback import LoopbackServer, send
from tests.support.ports import free_port
from tests.support.tools import alive, program, wait_for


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
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=lab -addext subjectAltName=IP:127.0.0.1".split()  # noqa: SIM905
    subprocess.run([program("openssl"), *request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with closing(FakeSlurm(tls=tls)) as slurm:
        assert "certificate of 127.0.0.1" in diagnosis(slurm.settings()).text
        assert diagnosis(slurm.settings(ca_file=str(certificate))).level == "ok"
        assert diagnosis(slurm.settings(ca_certificate=certificate.read_text())).level == "ok"


def runner(seconds=20.0):
    return Runner(Deadline(seconds), inherited_environment(), {}, max_bytes=2**20)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_hanging_command_is_ended_with_its_children(tmp_path):
    with pytest.raises(ProviderError, match="did not finish"):
        runner(1).run(["sh", "-c", f"sleep 300 & echo $! > {tmp_path}/pid; wait"])
    wait_for(lambda: not alive((tmp_path / "pid").read_text().strip()), "the child to end")


@pytest.mark.parametrize(("command", "said"), [(["yes"], "printed more than"), (["no-such-program"], "Cannot run")])
def test_command_failures(command, said):
    with pytest.raises(ProviderError, match=said):
        runner().run(command)


def test_commands_do_not_inherit_our_secrets(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://planted")
    monkeypatch.setenv("SLURM_CONF", "kept")
    printed = runner().run(["env"]).text
    assert "planted" not in printed and "SLURM_CONF=kept" in printed
