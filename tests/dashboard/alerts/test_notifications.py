import json
from contextlib import closing

import pytest
from django.core.exceptions import ImproperlyConfigured

from dashboard.alerts.models import Delivery, Destination
from dashboard.alerts.notifications import needs_sender, send_due
from dashboard.runtime import environment
from fleet import leases
from tests.support.loopback import LoopbackServer, send
from tests.support.ports import free_port
from tests.support.scripted import quota
from tests.support.web import words

SECRET = "planted-hook-secret"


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


def test_a_webhook_gets_its_topics_and_provider_text_is_inert(clock, hook, script, wait):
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


@pytest.mark.both_databases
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


def test_a_person_who_is_deactivated_while_a_message_waits_is_not_notified(mail, to_alice):
    (delivery,) = to_alice()
    delivery.user.is_active = False
    delivery.user.save()
    send_due()
    assert (mail.messages, Delivery.objects.get().error) == ([], "The account alice is switched off.")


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
