from tests.dashboard.cli.server import gpudeck  # noqa: F401
from tests.dashboard.ops.fixtures import home, no_rebuild  # noqa: F401
