from contextlib import closing

import pytest

from fleet.providers.jupyterhub import jobs
from fleet.providers.utils.http import Http
from tests.standins.jupyterhub import JupyterHub


@pytest.fixture
def hub(add_provider, monkeypatch):
    """The stand-in, added and not yet polled."""
    monkeypatch.setattr(jobs, "LISTEN_SECONDS", 0.05)
    monkeypatch.setattr(jobs, "SETTLE_SECONDS", 0)
    request = Http.request

    def until_answered(*given, **options):
        """A busy machine can use up so short a time before the stand-in's first event arrives."""
        for _ in range(200):
            reply = request(*given, **options)
            if reply.body or not reply.cut or server.fault:
                break
        return reply

    monkeypatch.setattr(Http, "request", until_answered)
    with closing(JupyterHub()) as server:
        server.provider = add_provider(server.settings(), "hub", "jupyterhub")
        yield server
