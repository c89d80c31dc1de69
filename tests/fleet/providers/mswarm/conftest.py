from contextlib import closing

import pytest

from tests.standins.mswarm import MswarmNode


@pytest.fixture
def feeds():
    """Those that `node` polls: all, unless a test file names fewer."""
    return ()


@pytest.fixture
def node(add_provider, poll, feeds):
    """Polled once: `render` runs on 2 of 4 GPUs in the only slot, and `next` waits."""
    with closing(MswarmNode()) as stand_in:
        stand_in.provider = add_provider(stand_in.settings(), "box", "mswarm")
        poll(*feeds)
        yield stand_in
