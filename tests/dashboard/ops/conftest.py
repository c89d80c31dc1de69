from tests.dashboard.ops.fixtures import alive, home, no_rebuild  # noqa: F401
