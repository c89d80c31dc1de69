from contextlib import closing

import pytest

from fleet.providers.jupyterhub import reading
from tests.standins.jupyterhub import FakeHub


@pytest.fixture
def hub(add_provider, monkeypatch):
    """The stand-in, added and not yet polled."""
    monkeypatch.setattr(reading, "LISTEN_SECONDS", 0.3)
    monkeypatch.setattr(reading, "SETTLE_SECONDS", 0)
    with closing(FakeHub()) as server:
        server.provider = add_provider(server.settings(), "hub", "jupyterhub")
        yield server
