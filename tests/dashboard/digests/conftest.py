import pytest
from django.utils import timezone

from fleet.models import Provider
from jobs.sync.ingest import store_jobs
from jobs.usage.models import Price
from tests.dashboard.alerts.fixtures import mail, mail_server  # noqa: F401
from tests.jobs.usage.helpers import at, past
from tests.support.projects import list_project, make_lead

MONDAY = "2024-04-01 05:00"  # 07:00 in Berlin, where the clocks went forward the day before


@pytest.fixture
def clock(monkeypatch, settings):
    settings.TIME_ZONE = "Europe/Berlin"

    def set_to(text):
        monkeypatch.setattr(timezone, "now", lambda: at(text))

    set_to(MONDAY)
    return set_to


@pytest.fixture
def cloud(clock, script, poll, mail, person):  # noqa: F811
    """alice leads science, which has vision and speech. Nobody leads law."""
    poll()
    provider = Provider.objects.get(name="cloud")
    for name in ("vision", "speech"):
        list_project(provider, name, parent="science")
    make_lead(person("researcher", "alice"), "science", provider)
    Price.objects.create(model="a100", per_hour=2, currency="EUR")
    jobs = [
        past("1", "2024-03-26 08:00", "2024-03-26 18:00", owner="bob", project="vision", gpus=4),
        past("2", "2024-03-27 08:00", "2024-03-27 10:00", "failed", owner="carol", project="speech"),
        past("3", "2024-03-19 08:00", "2024-03-19 13:00", owner="bob", project="vision"),
        past("4", "2024-03-26 08:00", "2024-03-26 11:00", owner="bob", project="law"),
        past("5", "2024-03-26 08:00", "2024-03-26 09:00", "failed", owner="dave", project="law"),
        past("6", "2024-03-31 21:00", "2024-03-31 23:00", owner="carol", project="speech"),  # half of it is on Monday
    ]
    store_jobs(provider, jobs, timezone.now())
    return provider
