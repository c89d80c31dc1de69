from contextlib import closing

import pytest

from tests.standins.nosana import Nosana


@pytest.fixture
def nosana(add_provider, poll):
    """Polled once: the deployment whisper has the jobs running, queued and done."""
    with closing(Nosana()) as server:
        server.provider = add_provider(server.settings(), "market", "nosana")
        poll()
        server.requests.clear()
        yield server
