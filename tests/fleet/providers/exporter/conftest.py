from contextlib import closing

import pytest

from tests.standins.exporter import Pages


@pytest.fixture
def site():
    with closing(Pages()) as server:
        yield server
