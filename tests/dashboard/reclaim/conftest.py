import pytest

from dashboard.alerts import evaluation
from dashboard.reclaim.models import Mode, Policy
from fleet.actions import engine
from tests.dashboard.alerts.fixtures import clock, grow, mail, mail_server, run_worker, wait  # noqa: F401
from tests.dashboard.reclaim.idle_site import LATER, WINDOWS, Site
from tests.support.ports import free_port


@pytest.fixture
def make_site(clock, slurm, add_provider, wait, mail, monkeypatch):  # noqa: F811
    def make(**fields):
        monkeypatch.setattr(engine, "FIRST_CHECK_DELAYS", [0])
        monkeypatch.setattr(evaluation, "STEPS", [])  # leaves only reclaim's
        slurm.jobs = []
        site = Site(slurm, wait, clock)
        site.run(1, **fields)
        site.provider = add_provider(slurm.settings(same_usernames=True))
        add_provider({"targets": [f"http://127.0.0.1:{free_port()}/metrics"], "site": "hpc"}, "gpus", "exporter")
        site.policy = Policy.objects.create(provider=site.provider, mode=Mode.ENFORCE, **WINDOWS, **LATER)
        return site

    return make


@pytest.fixture
def site(make_site):
    return make_site()
