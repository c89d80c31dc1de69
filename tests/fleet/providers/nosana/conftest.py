from contextlib import closing

import pytest

from tests.standins.nosana import Nosana


@pytest.fixture
def feeds():
    """Those that `nosana` polls: all, unless a test file names fewer."""
    return ()


@pytest.fixture
def nosana(add_provider, poll, feeds):
    """Polled once: the deployment whisper has the jobs running, queued and done."""
    with closing(Nosana()) as server:
        server.provider = add_provider(server.settings(), "market", "nosana")
        poll(*feeds)
        server.requests.clear()
        yield server
