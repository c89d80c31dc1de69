"""Invitations, and the mail of those who never sign in, through a real SMTP server."""

import logging
import re

import pytest
from django.test import Client

from dashboard.accounts.models import User
from dashboard.alerts.models import Delivery
from dashboard.alerts.notifications import NO_PASSWORD, send_due
from dashboard.people.models import Invitation
from dashboard.reclaim.models import Case, Exemption
from dashboard.runtime.logging import LineFormatter
from fleet.models import Action, AuditEntry, Identity
from tests.support.deck import PASSWORD
from tests.support.fake_slurm import boxed
from tests.support.scripted import ago, batch
from tests.support.web import words

LIST = "/accounts/people/invitations/"
BY_PATTERN = {"provider": "hpc", "pattern": "{name}@example.org"}
TWICE = {"new_password1": PASSWORD, "new_password2": PASSWORD}


def link_in(message):
    return re.search(r"https://deck.example.org(/\S+)", message.get_content())[1]


def states(campus):
    return {item["account"]: item["state"] for item in campus.api.items("accounts/invitations")}


@pytest.fixture
def invited(campus, mail, clock):
    campus.run("dana")
    campus.apply(**BY_PATTERN, invite=True)
    return User.objects.get(username="dana")


@pytest.mark.both_databases
def test_one_mail_has_a_link_that_sets_a_password_once(campus, invited, mail):
    assert states(campus) == {"dana": "waiting"}
    for _ in range(2):
        send_due()
        campus.apply(**BY_PATTERN, invite=True)
    assert mail.subjects("dana") == ["You are invited to gpudeck"] and states(campus) == {"dana": "sent"}
    link, browser = link_in(mail.messages[0]), Client()
    secret = link.split("/")[-2]
    assert secret not in repr([list(model.objects.values()) for model in (Delivery, Invitation, AuditEntry)])
    assert secret not in LineFormatter().format(logging.makeLogRecord({"msg": f"Not Found: {link}"}))
    assert NO_PASSWORD not in mail.messages[0].get_content()

    assert "Your user name is dana" in words(browser.get(link))
    assert "too common" in words(browser.post(link, dict.fromkeys(TWICE, "password")))
    assert browser.post(link, TWICE).url == "/" and "dana-in-vision" in words(browser.get("/jobs/?mine=1&state=all"))
    assert Client().post(link, dict.fromkeys(TWICE, "another-long-phrase")).status_code == 404
    assert Client().login(username="dana", password=PASSWORD) and states(campus) == {}
    assert AuditEntry.objects.values_list("actor", "verb", "target_id").latest("pk") == ("dana", "change", invited.pk)
    assert "dana can sign in already" in campus.api.post("accounts/invite", {"account": "dana"}).text


def save(user, **values):
    vars(user).update(values)
    user.save()


@pytest.mark.parametrize(
    "end",
    [
        lambda campus, user, clock: clock.advance(days=14, seconds=1),
        lambda campus, user, clock: campus.api.post("accounts/invite", {"account": "dana"}),
        lambda campus, user, clock: campus.api.post("accounts/uninvite", {"account": "dana"}),
        lambda campus, user, clock: save(user, email="right@example.org"),
        lambda campus, user, clock: (save(user, is_active=False), save(user, is_active=True)),
        lambda campus, user, clock: save(user, uses_sso=True),
        lambda campus, user, clock: user.delete(),
        lambda campus, user, clock: (save(user, email="right@example.org"), save(user, email="dana@example.org")),
        lambda campus, user, clock: (save(user, uses_sso=True), save(user, uses_sso=False)),
    ],
    ids=[
        *("expired", "replaced", "withdrawn", "new address", "deactivated", "single sign-on", "deleted"),
        *("address and back", "single sign-on and back"),
    ],
)
def test_what_ends_a_link(campus, invited, mail, clock, end):
    send_due()
    link = link_in(mail.messages[0])
    assert Client().get(link).status_code == 200
    end(campus, invited, clock)
    assert Client().post(link, TWICE).status_code == 404 and not Client().login(username="dana", password=PASSWORD)


def test_a_withdrawn_link_stays_dead_when_a_backup_brings_its_row_back(campus, invited, mail):
    send_due()
    row = Invitation.objects.get()
    campus.api.post("accounts/uninvite", {"account": "dana"})
    row.save()
    assert Client().get(link_in(mail.messages[0])).status_code == 404


def test_a_mail_that_no_longer_applies_is_not_sent(invited, mail):
    save(invited, email="right@example.org")
    send_due()
    assert mail.messages == []


def test_a_failure_shows_and_can_be_sent_again(campus, invited, mail, clock):
    mail.refusal = "450 Try later"
    send_due()
    assert "Waiting The mail server refused the address (450). The next try" in words(campus.admin.get(LIST))
    mail.refusal = "550 No such user"
    clock.advance(minutes=1)
    send_due()
    assert "Failed The mail server refused the address (550)." in words(campus.admin.get(LIST))
    mail.refusal = ""
    for _ in range(2):
        campus.admin.post(f"{LIST}repeat/")
        send_due()
    assert len(mail.messages) == 1 and Client().get(link_in(mail.messages[0])).status_code == 200


def test_with_no_mail_server_an_admin_passes_the_links_on(campus):
    campus.run("dana")
    assert "No mail server is set up" in campus.apply(**BY_PATTERN, invite=True)["notices"][0]
    assert "No mail server is set up" in words(campus.admin.get(LIST)) and states(campus) == {"dana": "not mailed"}
    link = re.search(r"http[^\"]+", b"".join(campus.admin.get(f"{LIST}links.csv").streaming_content).decode())[0]
    assert link in words(campus.admin.get(f"/accounts/people/{User.objects.get(username='dana').pk}/"))
    assert Client().post(link, TWICE).status_code == 302


def test_with_single_sign_on_the_mail_points_to_it(campus, mail, sso):
    sso()
    campus.run("dana")
    campus.apply(**BY_PATTERN, invite=True)
    send_due()
    assert "Sign in with Campus, as dana" in mail.messages[0].get_content()
    assert link_in(mail.messages[0]) == "/accounts/login/"


def test_an_alert_reaches_someone_who_never_signed_in(campus, mail, wait):
    campus.run(batch("train", owner="dana"), batch("other", owner="alice"))
    campus.apply(**BY_PATTERN)
    wait()
    campus.scripts["hpc"].jobs = [
        batch(job.name, "failed", owner=job.owner, ended_at=ago(0)) for job in campus.scripts["hpc"].jobs
    ]
    wait(3)
    texts = {message["To"]: message.get_content() for message in mail.messages}
    assert "train" in mail.subjects("dana")[0] and texts["dana@example.org"].strip().endswith(NO_PASSWORD)
    assert NO_PASSWORD not in texts["alice@example.org"]


def test_a_reservations_notice_reaches_someone_who_never_signed_in(hpc, slurm, mail, api_of, wait, work):
    slurm.jobs[0] |= {"user_name": "dana", "end_time": boxed(int(ago(-9000).timestamp()))}
    wait()
    admin = api_of("admin")
    preview = admin.post("accounts/import/preview", BY_PATTERN).json()
    admin.post("accounts/import", BY_PATTERN | {"fingerprint": preview["fingerprint"]})
    window = {"starts_at": ago(-3600).isoformat(), "ends_at": ago(-7200).isoformat()}
    work(admin.post("reservations", {"name": "fix", "nodes": ["gpu01"], "maintenance": True} | window))
    wait(2, feeds=())
    (text,) = [message.get_content() for message in mail.messages if message["To"] == "dana@example.org"]
    assert "Have it save its work" in text and NO_PASSWORD in text


@pytest.fixture
def warned(make_site, mail, api_of):
    """Reclaim holds back until the idle job's owner is linked. Returns the site, and the link in their warning."""
    site, admin = make_site(user_name="dana"), api_of("admin")
    site.wait(4)
    assert "cannot be warned" in Case.objects.get().held_back
    body = {"csv": "username,email,gpudeck_account\ndana,dana@example.org,d.smith"}
    preview = admin.post("accounts/import/preview", body).json()
    admin.post("accounts/import", body | {"fingerprint": preview["fingerprint"]})
    site.wait()
    assert "Reclaim is enforced" in preview["notices"][0]
    assert mail.subjects("dana") == ["Warning: Job 1 train-1 is idle and will be stopped"]
    return site, link_in(mail.messages[-1])


def test_someone_with_no_password_keeps_their_job_by_the_warnings_link(warned):
    (site, link), browser = warned, Client()
    assert "Do you still need this job?" in words(browser.get(link)) and not Exemption.objects.exists()
    assert link.split("/")[-2] not in repr([list(model.objects.values()) for model in (Delivery, Case, AuditEntry)])
    assert browser.post(link.replace("-", "-0")).status_code == 404
    assert "Your job is kept" in words(browser.post(link))
    assert AuditEntry.objects.values_list("actor", "verb", "source").latest("pk") == ("d.smith", "keep", "mail")
    assert browser.post(link).status_code == 404 and browser.get("/jobs/").status_code == 302
    site.wait(10)
    assert not Action.objects.exists()


def test_the_job_of_someone_who_never_signed_in_is_stopped_after_two_warnings(warned, mail):
    warned[0].until_stop_is_requested()
    assert [subject.partition(":")[0] for subject in mail.subjects("dana")] == ["Warning", "Last warning"]
    assert {link_in(message) for message in mail.messages if message["To"] == "dana@example.org"} == {warned[1]}


@pytest.mark.parametrize(
    "end",
    [
        lambda: Identity.objects.all().delete(),
        lambda: User.objects.update(is_active=False),
        lambda: User.objects.update(email="another@example.org"),
    ],
)
def test_a_warnings_link_ends_with_its_holders_rights(warned, end):
    end()
    assert Client().post(warned[1]).status_code == 404 and not Exemption.objects.exists()
