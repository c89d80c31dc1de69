"""A pytest plug-in that decides which tests run on which database, and which must share a test process."""

import os

import pytest

from tests.support.tools import ROOT

INTEGRATION = (ROOT / "tests/integration", ROOT / "tests/releases")
# These take seconds to start, so all the tests that use one go to the same test process.
SLURM_CLUSTERS = {"": "slurm-system", "trixie": "slurm-trixie", "forky": "slurm-forky"}
SERVERS = {
    "system_cluster": "slurm-system",
    "hub_server": "jupyterhub",
    "installed_gpudeck": "wheel",
    "browser": "browser",
}
NOT_IN_PROCESS = {"each_lab", "system_cluster", "hub_server", "installed_gpudeck", "migrated", "empty_deck"}


def pytest_addoption(parser):
    parser.addoption("--share", action="store_true", help="leave out what `make test` runs on the other database")


def is_integration(item):
    return any(item.path.is_relative_to(folder) for folder in INTEGRATION)


def databases(item, share):
    """Where a test can run or, with `share`, where it is worth running."""
    if item.get_closest_marker("embedded"):
        return {"sqlite"}
    if item.get_closest_marker("scaled"):
        return {"postgresql"}
    if item.get_closest_marker("both_databases") or not share:
        return {"sqlite", "postgresql"}
    return {"postgresql" if is_integration(item) else "sqlite"}


def server_of(item):
    if "each_lab" in item.fixturenames:
        return SLURM_CLUSTERS[item.callspec.params["each_lab"]]
    return next((server for fixture, server in SERVERS.items() if fixture in item.fixturenames), None)


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in this hook too
def pytest_collection_modifyitems(config, items):
    for item in items:
        if not is_integration(item) and (used := NOT_IN_PROCESS.intersection(item.fixturenames)):
            raise pytest.UsageError(f"{item.nodeid} uses {used.pop()}, so it belongs in tests/integration")
        item.add_marker(pytest.mark.xdist_group(server_of(item) or str(item.path.relative_to(ROOT))))
    here = "postgresql" if os.environ.get("GPUDECK_TEST_DATABASE_URL") else "sqlite"
    chosen = {item: here in databases(item, config.option.share) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not chosen[item]])
    # The longest first, or one test process is left running alone at the end.
    items[:] = sorted(filter(chosen.get, items), key=lambda item: (not server_of(item), not is_integration(item)))
