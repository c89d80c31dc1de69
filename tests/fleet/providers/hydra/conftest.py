from contextlib import closing

import pytest

from tests.fleet.providers.hydra import specs
from tests.standins.hydra import Hydra


@pytest.fixture
def hydra():
    """Where the vendor's specs are at hand, all that a test sends and gets is held against them."""
    with closing(Hydra()) as server:
        server.off_spec = False  # set by a test that makes it answer with something odd
        yield server
    if specs.FOLDER.is_dir():
        assert {fault for request in server.requests for fault in specs.request_faults(request)} == set()
        if not server.off_spec:
            assert {fault for exchange in server.exchanges for fault in specs.reply_faults(*exchange)} == set()


@pytest.fixture
def connect(hydra, add_provider, poll):
    def add(*feeds, **settings):
        provider = add_provider(hydra.settings(**settings), "dce", "hydra")
        poll(*feeds)
        return provider

    return add
