from contextlib import closing

import pytest

from tests.fleet.providers.kubernetes.helpers import assert_nothing_planted_is_kept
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
        poll("quotas", "projects")
        assert [feed.error for feed in provider.feeds.all() if feed.failures] == []
        return provider

    return run


@pytest.fixture(autouse=True)
def nothing_planted_is_kept(db, caplog):
    yield
    assert_nothing_planted_is_kept(caplog)
