import pytest

from dashboard.runtime.environment import oidc
from tests.dashboard.alerts.fixtures import clock, mail, mail_server, run_worker, wait  # noqa: F401
from tests.dashboard.people.campus import Campus
from tests.dashboard.reclaim.conftest import make_site  # noqa: F401
from tests.dashboard.reservations.conftest import hpc  # noqa: F401


@pytest.fixture
def campus(add_script, poll, api_of, browse):
    return Campus(add_script, poll, api_of("admin", "boss"), browse("admin", "boss"))


@pytest.fixture
def sso(monkeypatch, settings):
    def configure(**options):
        usual = {"ISSUER": "https://id.invalid/", "CLIENT_ID": "deck", "CLIENT_SECRET": "s3cret", "NAME": "Campus"}
        for name, value in (usual | {"RESEARCHER_GROUPS": "lab"} | options).items():
            monkeypatch.setenv(f"GPUDECK_OIDC_{name}", value)
        settings.OIDC = oidc()
        return settings.OIDC

    return configure
