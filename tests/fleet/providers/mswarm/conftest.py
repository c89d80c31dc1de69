from contextlib import closing

import pytest

from tests.standins.mswarm import MswarmNode


@pytest.fixture
def node(add_provider, poll):
    """Polled once: `render` runs on 2 of 4 GPUs in the only slot, and `next` waits."""
    with closing(MswarmNode()) as stand_in:
        stand_in.provider = add_provider(stand_in.settings(), "box", "mswarm")
        poll()
        yield stand_in
