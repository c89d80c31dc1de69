from contextlib import closing

import pytest

from fleet.providers.jupyterhub import jobs
from fleet.providers.utils.http import Http
from tests.standins.jupyterhub import FakeHub


@pytest.fixture
def hub(add_provider, monkeypatch):
    """The stand-in, added and not yet polled."""
    monkeypatch.setattr(jobs, "LISTEN_SECONDS", 0.3)
    monkeypatch.setattr(jobs, "SETTLE_SECONDS", 0)
    request = Http.request

    def until_heard(*given, **options):
        """A busy machine can use up so short a time before the stand-in, which always says something, is heard."""
        for _ in range(30):
            reply = request(*given, **options)
            if reply.body or not reply.cut or server.fault:
                break
        return reply

    monkeypatch.setattr(Http, "request", until_heard)
    with closing(FakeHub()) as server:
        server.provider = add_provider(server.settings(), "hub", "jupyterhub")
        yield server
