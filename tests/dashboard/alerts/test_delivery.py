import json
import runpy
import ssl
import subprocess
from contextlib import closing

import pytest
from aiosmtpd.smtp import AuthResult
from django.core.exceptions import ImproperlyConfigured

from dashboard.alerts import notifications
from dashboard.alerts.models import Delivery, Destination
from dashboard.alerts.notifications import Message, needs_sender, send_due
from dashboard.alerts.transports import BadAddress, service_of
from dashboard.runtime import environment
from fleet import leases
from tests.support.loopback import LoopbackServer, send
from tests.support.mail import MailServer
from tests.support.ports import free_port
from tests.support.scripted import quota
from tests.support.tools import ROOT, program
from tests.support.web import words

SECRET = "planted-hook-secret"
UNTRUSTED = "No TLS connection to the mail server could be made (CERTIFICATE_VERIFY_FAILED)."


@pytest.fixture
def hook(browse):
    """A webhook on loopback, added as a destination."""

    def respond(handler):
        server.posts.append((handler.path, json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))))
        send(handler, server.status, {"echo": handler.path}, {"Location": f"{server.url}/elsewhere"})

    with closing(LoopbackServer(respond)) as server:
        server.posts, server.status = [], 200
        given = {"name": "chat", "address": f"{server.url.replace('http', 'json')}/{SECRET}", "topics": "quota"}
        assert browse("admin").post("/alerts/destinations/add/", given | {"enabled": "on"}).status_code == 302
        yield server


@pytest.fixture
def to_alice(mail, person):
    return lambda subject="Hello": notifications.post(Message("idle", subject, "Body"), [person("researcher", "alice")])


def test_a_webhook_hears_its_topics_and_provider_text_is_inert(clock, hook, script, wait):
    script.quotas = [quota("<!channel> @all [x](http://bad.example)", limit=1, used=1, accumulates=True)]
    wait(2)
    ((path, sent),) = hook.posts
    assert (path, sent["type"], sent["title"].startswith("Quota at 100%")) == (f"/{SECRET}", "failure", True)
    assert not any(sign in sent["title"] for sign in ("<", "@", "](", "://"))
    assert "See: http://127.0.0.1:8000/quotas/?provider=cloud" in sent["message"]


@pytest.mark.parametrize(("status", "outcome"), [(200, "Delivered"), (500, "HTTP 500"), (307, "HTTP 307")])
def test_the_test_button_fills_the_log_and_the_address_shows_nowhere(hook, browse, caplog, status, outcome):
    admin, destination, hook.status = browse("admin"), Destination.objects.get(), status
    admin.post(f"/alerts/destinations/{destination.pk}/", {"name": "room"})  # keeps its address
    admin.post(f"/alerts/destinations/{destination.pk}/test/")
    send_due()
    pages = [admin.get(f"/alerts/destinations/{page}") for page in ("", f"{destination.pk}/")]
    assert (outcome in words(pages[0]), [path for path, _ in hook.posts]) == (True, [f"/{SECRET}"])
    assert SECRET not in f"{[page.content for page in pages]} {caplog.text} {list(Destination.objects.values())}"


@pytest.mark.parametrize(
    "address",
    ["syslog://", "dbus://", "mailto://u:p@example.org", "json://", "json://127.0.0.1/?redirect=yes", "a b", "nobody"],
)
def test_only_known_kinds_of_address_are_taken(address):
    with pytest.raises(BadAddress):
        service_of(address)


def test_a_services_own_address_is_understood():
    assert service_of("https://hooks.slack.com/services/T0000/B0000/abcdefghijklmnopqrstuvwx") == "Slack"
    assert service_of("ops@example.org") == "E-mail"


def test_a_refused_mail_is_tried_again_and_sent_once(clock, mail, to_alice):
    to_alice()
    mail.refusal = "450 alice@example.org is busy"
    send_due()
    assert Delivery.objects.values_list("state", "error").get() == (
        "waiting",
        "The mail server refused the address (450).",
    )
    mail.refusal = ""
    for seconds, sent in ((29, 0), (2, 1), (600, 1)):
        clock.advance(seconds=seconds)
        send_due()
        assert len(mail.messages) == sent


def test_it_gives_up_after_five_tries(clock, settings, to_alice):
    settings.EMAIL_PORT = free_port()
    to_alice()
    while due := Delivery.objects.get().due_at:
        clock.now = due
        send_due()
    state, tries, error = Delivery.objects.values_list("state", "tries", "error").get()
    assert (state, tries, error) == ("failed", 5, "The mail server did not answer (Connection refused).")


def test_a_message_that_waited_for_a_worker_is_sent_and_says_that_it_is_late(clock, mail, to_alice):
    to_alice("Old")
    clock.advance(hours=5)
    send_due()
    assert (mail.subjects("alice"), "This message was delayed" in mail.messages[0].get_content()) == (["Old"], True)


def test_a_repeated_mail_has_the_same_message_id(clock, mail, to_alice):
    to_alice()
    for _ in range(2):
        Delivery.objects.update(due_at=clock.now)  # as after a crash
        send_due()
    to_alice()
    send_due()
    first, again, other = (message["Message-ID"] for message in mail.messages)
    assert first == again != other


def test_a_dead_senders_message_is_sent_by_another(clock, mail, to_alice):
    (claimed,) = to_alice("Claimed")
    leases.claim(Delivery.objects.filter(pk=claimed.pk), 120)
    send_due()
    assert (mail.messages, needs_sender()) == ([], False)
    clock.advance(seconds=121)
    assert needs_sender()
    send_due()
    assert mail.subjects("alice") == ["Claimed"]


def test_a_burst_is_one_mail_and_a_name_adds_no_header(mail, to_alice):
    for number in range(30):
        to_alice(f"Job {number}\r\nBcc: bob@example.org")
    send_due()
    (message,) = mail.messages
    assert (message["Subject"].endswith("(and 29 more)"), message["Bcc"]) == (True, None)
    assert "Job 29" in message.get_content()


def test_a_name_cannot_hide_text_in_an_encoded_word(mail, to_alice):
    to_alice("Job =?utf-8?q?http=3A//bad.example=0D=0ABcc:_bob@example.org?= is idle")
    send_due()
    (subject,) = mail.subjects("alice")
    assert ("://" in subject, "\n" in subject, mail.messages[0]["Bcc"]) == (False, False, None)


def test_a_person_who_is_deactivated_while_a_message_waits_is_not_told(mail, to_alice):
    (delivery,) = to_alice()
    delivery.user.is_active = False
    delivery.user.save()
    send_due()
    assert (mail.messages, Delivery.objects.get().error) == ([], "The account alice is switched off.")


@pytest.fixture(scope="module")
def guarded_mail(tmp_path_factory):
    """It takes mail only after STARTTLS and the password."""
    key, certificate = (tmp_path_factory.mktemp("mail") / name for name in ("key.pem", "certificate.pem"))
    request = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=lab", "-keyout", key, "-out", certificate]
    subprocess.run([program("openssl"), *request, "-addext", "subjectAltName=IP:127.0.0.1"], check=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)

    def check(server, session, envelope, mechanism, login):
        return AuthResult(success=tuple(login) == (b"deck", b"p@ss/word"), handled=False)

    options = {"tls_context": context, "require_starttls": True, "auth_required": True, "authenticator": check}
    with closing(MailServer(**options)) as server:
        server.certificate = certificate
        yield server


@pytest.mark.filterwarnings("ignore:Session.login_data is deprecated")
@pytest.mark.parametrize(
    ("password", "server", "error"),
    [
        ("p%40ss%2Fword", "trusted", ""),
        ("wrong", "trusted", "The mail server refused the user name or password (535)."),
        ("p%C3%A4ss", "trusted", "The user name and password in GPUDECK_EMAIL_URL must be ASCII."),
        ("p%40ss%2Fword", "untrusted", UNTRUSTED),
        ("p%40ss%2Fword", "plain", "The mail server does not offer the TLS or sign-in that GPUDECK_EMAIL_URL needs."),
    ],
)
def test_starttls_with_a_password(mail, guarded_mail, to_alice, settings, monkeypatch, password, server, error):
    target = mail if server == "plain" else guarded_mail
    target.messages = []
    if server == "trusted":
        monkeypatch.setenv("SSL_CERT_FILE", str(guarded_mail.certificate))
    monkeypatch.setenv("GPUDECK_EMAIL_URL", f"smtp+tls://deck:{password}@127.0.0.1:{target.port}")
    for name, value in runpy.run_path(ROOT / "dashboard" / "settings.py").items():
        if name.startswith("EMAIL_"):
            setattr(settings, name, value)
    to_alice()
    send_due()
    assert (Delivery.objects.get().error, target.subjects("alice")) == (error, [] if error else ["Hello"])


def test_tests_are_limited_and_need_an_address(mail, browse):
    alice = browse("researcher", "alice")
    assert [alice.post("/alerts/notifications/test/").status_code for _ in range(11)] == [302] * 10 + [409]
    assert b"has no e-mail address" in browse("viewer").post("/alerts/notifications/test/").content


@pytest.mark.parametrize("value", ["http://mail", "smtp://", "smtp://user:secret@mail.example.org"])
def test_a_wrong_mail_server_stops_start_up(monkeypatch, value):
    monkeypatch.setenv("GPUDECK_EMAIL_URL", value)
    with pytest.raises(ImproperlyConfigured, match="GPUDECK_EMAIL_URL") as raised:
        environment.mail_server("GPUDECK_EMAIL_URL")
    assert "secret" not in str(raised.value)
