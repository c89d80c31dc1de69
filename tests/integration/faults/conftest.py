import os
import sys
from contextlib import ExitStack, closing

import pytest

from tests.integration.faults.disk import Disk
from tests.integration.faults.installation import Installation
from tests.support.services import Postgres, Redis
from tests.support.tools import unavailable

SCALED = bool(os.environ.get("GPUDECK_TEST_DATABASE_URL"))


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    if sys.platform != "linux":
        unavailable("the fault tests read /proc")
    folder = tmp_path_factory.mktemp("faults")
    with ExitStack() as stack:
        kinds = {"postgres": Postgres, "redis": Redis} if SCALED else {"disk": lambda: Disk(folder / "home")}
        parts = {name: stack.enter_context(closing(make())) for name, make in kinds.items()}
        running = stack.enter_context(closing(Installation(folder, **parts)))
        running.begin()
        yield running


@pytest.fixture
def site(installation):
    """The shared installation, which must be sound again after each fault."""
    yield installation
    installation.assert_recovers()
