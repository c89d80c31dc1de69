from contextlib import closing

import pytest
from django.apps import apps

from tests.standins.kubernetes import Kubernetes


@pytest.fixture
def kube():
    with closing(Kubernetes()) as server:
        yield server


@pytest.fixture
def connect(kube, add_provider, poll):
    """Adds the stand-in as a provider in the site hpc, and polls it."""

    def run(**settings):
        provider = add_provider(kube.settings(site="hpc", same_usernames=True, **settings), "k8s", "kubernetes")
        poll("nodes", "jobs")
        poll("quotas")
        assert [feed.error for feed in provider.feeds.all() if feed.failures] == []
        return provider

    return run


@pytest.fixture
def named(api):
    return lambda name: next(item for item in api.items("jobs?limit=1000") if item["name"] == name)


@pytest.fixture(autouse=True)
def nothing_planted_is_kept(db, caplog):
    yield
    rows = [list(model._base_manager.values_list()) for model in apps.get_models()]
    assert "PLANTED-" not in repr(rows) + repr([record.getMessage() for record in caplog.get_records("call")])
