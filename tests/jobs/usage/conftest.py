from types import SimpleNamespace

import pytest
from django.utils import timezone

from fleet.models import Feed, Provider
from jobs.sync.ingest import store_jobs
from tests.jobs.usage.helpers import HOUR, at
from tests.support import kube_objects as make


@pytest.fixture
def store(script):
    def run(*reports, seen=None, provider="cloud"):
        store_jobs(Provider.objects.get(name=provider), reports, at(seen) if seen else timezone.now())

    return run


@pytest.fixture
def clock(monkeypatch):
    def set_to(text):
        monkeypatch.setattr("django.utils.timezone.now", lambda: at(text))

    return set_to


@pytest.fixture
def hours_ago(monkeypatch):
    def set_to(number):
        now = make.ago(number * HOUR)
        monkeypatch.setattr("django.utils.timezone.now", lambda: now)
        monkeypatch.setattr("fleet.providers.slurm.jobs.time", SimpleNamespace(time=now.timestamp))

    return set_to


@pytest.fixture
def look(poll, hours_ago):
    """Polls the feeds in order, as if that many hours ago."""

    def run(when, *feeds):
        hours_ago(when)
        for feed in feeds or ("jobs",):
            poll(feed)
        assert list(Feed.objects.filter(failures__gt=0).values_list("error")) == []

    return run
