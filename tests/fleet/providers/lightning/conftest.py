from contextlib import closing

import pytest

from tests.standins.lightning import Lightning


@pytest.fixture
def cloud(add_provider):
    """The stand-in, as the provider `lit`. Not polled yet."""
    with closing(Lightning()) as server:
        server.provider = add_provider(server.settings(), "lit", "lightning")
        server.feed = lambda name: server.provider.feeds.get(name=name)
        yield server
