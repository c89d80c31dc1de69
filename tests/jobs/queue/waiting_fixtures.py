import pytest

from fleet.providers.registry import kinds
from tests.support.planned_cluster import PlannedCluster


@pytest.fixture
def cluster(add_provider, monkeypatch):
    """It has one node, with four A100s."""
    made = PlannedCluster()
    made.node("a1")
    monkeypatch.setitem(kinds(), "scripted", made.kind(100))
    add_provider({"interval": 100, "same_usernames": True}, "hpc", "scripted")
    return made


@pytest.fixture
def alice(api_of):
    return api_of("researcher", "alice")
