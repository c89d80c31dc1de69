from contextlib import closing
from types import SimpleNamespace

import pytest
from django.utils import timezone

from fleet.models import Feed, Provider
from fleet.polling import engine
from jobs.sync.ingest import store_jobs
from tests.jobs.usage.helpers import HOUR, at
from tests.standins.jupyterhub import JupyterHub
from tests.standins.kubernetes import Kubernetes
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
        monkeypatch.setattr("fleet.providers.slurm.jobs.history.time", SimpleNamespace(time=now.timestamp))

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


@pytest.fixture
def look_at(db, hours_ago):
    """As `look`, for the providers that are named, in that order."""

    def run(when, names, *feeds):
        hours_ago(when)
        for name in names.split():
            for feed in feeds or ("jobs",):
                rows = Feed.objects.filter(provider__name=name, name=feed)
                engine.poll(rows.get().pk, force=True)
                assert rows.get().error == ""

    return run


@pytest.fixture
def kube():
    with closing(Kubernetes()) as server:
        server.clear()
        yield server


@pytest.fixture
def jupyterhub():
    with closing(JupyterHub()) as server:
        server.clear()
        server.groups["alice"] = ["speech"]
        yield server
