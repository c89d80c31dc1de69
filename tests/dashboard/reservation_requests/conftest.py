import pytest

from tests.dashboard.alerts.fixtures import clock, mail, mail_server, run_worker  # noqa: F401
from tests.dashboard.cli.server import gpudeck  # noqa: F401
from tests.dashboard.reservation_requests.helpers import wish
from tests.dashboard.reservations.conftest import hpc, settle  # noqa: F401
from tests.fleet.providers.slurm.records import association


@pytest.fixture
def alice(hpc, slurm, poll, mail, api_of):  # noqa: F811
    """Her API. She is in the project vision, and her job holds two GPUs of gpu01 for under two hours."""
    slurm.associations = [association("vision", parent="root"), association("vision", "alice")]
    poll()
    return api_of("researcher", "alice")


@pytest.fixture
def ask(alice):
    def run(**changes):
        reply = alice.post("reservation_requests", wish(**changes))
        assert reply.status_code == 201, reply.content
        return f"reservation_requests/{reply.json()['id']}"

    return run


@pytest.fixture
def approved(ask, api, settle):  # noqa: F811
    route = ask()
    assert api.post(f"{route}/approve", {}).status_code == 202
    settle()
    return route
