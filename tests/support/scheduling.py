"""A pytest plug-in that decides which tests run on which database, and which must share a test process."""

import os

import pytest

INTEGRATION = ("tests/integration/", "tests/releases/")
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
    parser.addoption("--share", choices=["in-process", "embedded", "scaled"], help="run one share of `make test`")


def is_integration(item):
    return item.nodeid.startswith(INTEGRATION)


def shares_of(item):
    on_sqlite = "embedded" if is_integration(item) else "in-process"
    if item.get_closest_marker("embedded"):
        return {on_sqlite}
    if item.get_closest_marker("scaled"):
        return {"scaled"}
    if item.get_closest_marker("both_databases"):
        return {on_sqlite, "scaled"}
    return {"scaled" if is_integration(item) else "in-process"}


def is_chosen(item, share):
    """Without a share, every test that the database in use can run."""
    if share:
        return share in shares_of(item)
    return not item.get_closest_marker("embedded" if os.environ.get("GPUDECK_TEST_DATABASE_URL") else "scaled")


def server_of(item):
    if "each_lab" in item.fixturenames:
        return SLURM_CLUSTERS[item.callspec.params["each_lab"]]
    return next((server for fixture, server in SERVERS.items() if fixture in item.fixturenames), None)


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in this hook too
def pytest_collection_modifyitems(config, items):
    for item in items:
        if not is_integration(item) and (used := NOT_IN_PROCESS.intersection(item.fixturenames)):
            raise pytest.UsageError(f"{item.nodeid} uses {used.pop()}, so it belongs in tests/integration")
        item.add_marker(pytest.mark.xdist_group(server_of(item) or item.nodeid.partition("::")[0]))
    chosen = {item: is_chosen(item, config.option.share) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not chosen[item]])
    # The longest first, or one test process is left running alone at the end.
    items[:] = sorted(filter(chosen.get, items), key=lambda item: (not server_of(item), not is_integration(item)))
