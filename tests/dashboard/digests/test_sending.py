import re
from datetime import date

import pytest
from django.db import OperationalError
from django.test import Client

from dashboard.accounts.models import User
from dashboard.alerts import notifications
from dashboard.alerts.models import Delivery
from dashboard.digests import sending, tasks
from dashboard.digests.models import Progress
from dashboard.digests.subscriptions import stop_link
from dashboard.ops.backup.restore import make_safe_to_run
from fleet.models import AuditEntry
from jobs.usage.reports import NotReady
from tests.support.projects import WAYS, make_lead, remove_lead
from tests.support.web import words

SUBJECT = "Your GPU week, 25 Mar to 31 Mar 2024"


@pytest.fixture
def sent(cloud, mail):
    """Does the workers' part, at a site that was installed some time ago. Gives who has had a mail."""
    Progress.objects.create(last_week=date(2024, 3, 18))

    def run():
        tasks.write()
        notifications.send_due()
        return [message["To"].partition("@")[0] for message in mail.messages]

    return run


@pytest.fixture
def bob_asks(cloud, api_of):
    assert api_of("researcher", "bob").post("digest", {"subscribed": True}).status_code == 200


@pytest.mark.both_databases
def test_leads_and_those_who_ask_get_it_once_on_monday_morning(sent, mail, clock, bob_asks):
    clock("2024-04-01 04:59")
    assert sent() == []

    clock("2024-04-01 05:00")
    assert sent() == ["alice", "bob"]
    assert mail.subjects("alice") == [SUBJECT]
    assert "With links: https://deck.example.org/digest/?week=2024-03-25" in mail.messages[0].get_content()

    clock("2024-04-07 21:00")
    assert sent() == ["alice", "bob"]

    clock("2024-04-08 05:00")  # only the lead's project ran into that week
    assert sent() == ["alice", "bob", "alice"]


@pytest.mark.parametrize("way", WAYS)
def test_it_follows_the_lead(sent, cloud, person, way):
    remove_lead(person("researcher", "alice"))
    make_lead(person("researcher", "bob"), "law", cloud, way)

    assert sent() == ["bob"]


def test_a_site_that_was_down_on_monday_sends_it_late(sent, mail, clock):
    Progress.objects.update(last_week=date(2024, 2, 5))
    clock("2024-04-04 12:00")

    assert sent() == ["alice"]
    assert mail.subjects("alice") == [SUBJECT]


def test_a_new_installation_begins_with_the_next_week(sent, clock):
    Progress.objects.all().delete()
    assert sent() == sent() == []

    clock("2024-04-08 05:00")
    assert sent() == ["alice"]


def test_a_restored_backup_does_not_repeat_the_week_that_has_gone_out_since(sent, clock):
    make_safe_to_run({})
    assert sent() == []

    clock("2024-04-08 05:00")
    assert sent() == ["alice"]


@pytest.mark.parametrize("error", [OperationalError, SystemExit])
def test_a_worker_that_dies_half_way_neither_repeats_nor_loses_one(sent, bob_asks, monkeypatch, error):
    post = notifications.post

    def dies_at_bob(message, people):
        post(message, people)
        if people[0].username == "bob":
            raise error

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(notifications, "post", dies_at_bob)
        tasks.write()
    assert Delivery.objects.count() == 1

    assert sent() == ["alice", "bob"]


def test_two_workers_at_once_send_one(sent, monkeypatch):
    read = sending.digest_for

    def overtaken(*arguments):
        monkeypatch.setattr(sending, "digest_for", read)
        tasks.write()
        return read(*arguments)

    monkeypatch.setattr(sending, "digest_for", overtaken)

    assert sent() == ["alice"]


def test_a_long_round_frees_its_worker_and_goes_on(sent, bob_asks, monkeypatch, enqueued):
    monkeypatch.setattr(sending, "RUN_SECONDS", -1)
    enqueued.clear()

    assert sent() == ["alice"]
    assert len(enqueued) == 1
    assert sent() == ["alice", "bob"]


@pytest.mark.parametrize(("error", "meanwhile"), [(NotReady, []), (ValueError, ["bob"])])
def test_one_that_cannot_be_written_yet_is_written_later(sent, bob_asks, monkeypatch, error, meanwhile):
    read = sending.digest_for

    def not_for_alice(actor, week):
        if actor.name == "alice":
            raise error
        return read(actor, week)

    with monkeypatch.context() as patch:
        patch.setattr(sending, "digest_for", not_for_alice)
        assert sent() == meanwhile

    assert sorted(sent()) == ["alice", "bob"]


@pytest.mark.parametrize("gone", [{"is_active": False}, {"sso_refused": True}, {"email": ""}])
def test_someone_who_has_left_gets_none(sent, gone):
    User.objects.filter(username="alice").update(**gone)

    assert sent() == []


def test_its_link_stops_it_with_no_sign_in_and_only_when_pressed(sent, mail, clock, browse):
    sent()
    address = re.search(r"Stop these mails: https://deck.example.org(\S+)", mail.messages[0].get_content())[1]
    assert mail.messages[0]["List-Unsubscribe"].strip() == f"<https://deck.example.org{address}>"
    assert mail.messages[0]["List-Unsubscribe-Post"] == "List-Unsubscribe=One-Click"
    reader = Client(enforce_csrf_checks=True)

    for _ in range(2):
        assert "Stop the weekly digest?" in words(reader.get(address))
    assert "You get no more digests" in words(reader.post(address, {"List-Unsubscribe": "One-Click"}))

    assert AuditEntry.objects.filter(target_type="notification").get().actor == "alice"
    clock("2024-04-08 05:00")
    assert sent() == ["alice"]
    assert "Mail it to me" in words(browse("researcher", "alice").get("/digest/"))


def test_a_link_fits_nobody_else(sent, person, client):
    alice, bob = person("researcher", "alice"), person("researcher", "bob")
    signature = stop_link(bob).split("/")[-2]

    for pk in (alice.pk, 10**30):
        assert client.post(f"/digest/stop/{pk}/{signature}/").status_code == 404
    assert sent() == ["alice"]
