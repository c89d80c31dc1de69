import logging
from contextlib import closing
from datetime import timedelta

import pytest
from django.utils import timezone

from dashboard.alerts import evaluation
from dashboard.alerts.evaluation import evaluate
from dashboard.alerts.notifications import send_due
from dashboard.reclaim.models import Mode, Policy
from fleet.actions import engine
from tests.dashboard.alerts.idle_site import LATER, WINDOWS, Site
from tests.support.mail import MailServer


class Clock:
    """Django's time, which a test moves on."""

    def __init__(self):
        self.now = timezone.now().replace(microsecond=0)

    def advance(self, **span):
        self.now += timedelta(**span)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()

    class Moved(timezone.datetime):
        @classmethod
        def now(cls, tz=None):
            clock.now += timedelta(microseconds=1)
            return clock.now

    monkeypatch.setattr(timezone, "datetime", Moved)
    return clock


@pytest.fixture(scope="module")
def mail_server():
    with closing(MailServer()) as server:
        yield server


@pytest.fixture
def mail(mail_server, settings, person):
    """Real SMTP. The researchers alice and bob and the operator olga have addresses."""
    settings.EMAIL_BACKEND = "django.core.mail.backends.smtp.EmailBackend"
    settings.EMAIL_HOST, settings.EMAIL_PORT = "127.0.0.1", mail_server.port
    settings.PUBLIC_URL = "https://deck.example.org"
    mail_server.messages, mail_server.refusal = [], ""
    for role, name in (("researcher", "alice"), ("researcher", "bob"), ("operator", "olga")):
        user = person(role, name)
        user.email = f"{name}@example.org"
        user.save()
    return mail_server


@pytest.fixture
def look(db, caplog):
    """A worker's part: evaluates, and sends what is due."""

    def run():
        evaluate(everything=True)
        send_due()
        assert [record.exc_text for record in caplog.records if record.levelno >= logging.ERROR] == []

    return run


@pytest.fixture
def wait(clock, poll, look):
    """Lets minutes pass, with a poll and an evaluation in each."""

    def run(minutes=1, each=lambda: None, feeds=("jobs", "nodes", "quotas")):
        for _ in range(minutes):
            clock.advance(minutes=1)
            poll(*feeds)
            each()
            look()

    return run


@pytest.fixture
def make_site(clock, slurm, add_provider, wait, mail, monkeypatch):
    def make(**fields):
        monkeypatch.setattr(engine, "FIRST_CHECK_DELAYS", [0])
        monkeypatch.setattr(evaluation, "STEPS", [])  # leaves only reclaim's
        slurm.jobs = []
        site = Site(slurm, wait, clock)
        site.run(1, **fields)
        site.provider = add_provider(slurm.settings(same_usernames=True))
        add_provider({"targets": ["http://127.0.0.1:1/metrics"], "site": "hpc"}, "gpus", "exporter")
        site.policy = Policy.objects.create(provider=site.provider, mode=Mode.ENFORCE, **WINDOWS, **LATER)
        return site

    return make


@pytest.fixture
def site(make_site):
    return make_site()
