import pytest
from django.utils import timezone

from tests.support.node_polls import SETTINGS, at


@pytest.fixture
def clock(monkeypatch):
    """It stands at hour 100 until it is set."""

    def set_to(hour):
        monkeypatch.setattr(timezone, "now", lambda: at(hour))

    set_to(100)
    return set_to


@pytest.fixture
def hpc(add_provider, clock):
    return add_provider(SETTINGS, "hpc")
