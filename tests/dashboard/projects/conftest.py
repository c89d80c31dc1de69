import pytest
from django.utils import timezone

from fleet.models import Provider
from jobs.sync.ingest import store_jobs
from jobs.usage.models import Price
from tests.jobs.usage.helpers import at, past
from tests.support.projects import list_project
from tests.support.scripted import batch

NOW = "2024-03-11 00:00"


def share(user="", **figures):
    return {"user": user, **figures} if user else figures


@pytest.fixture
def campus(add_script, poll, monkeypatch):
    """Ten days into March. On hpc, cs (dana) holds vision (carol) and speech. kube has a vision too.

    An hour costs 2 EUR. In vision, alice has had 10 GPU-hours, bob 6 that failed, and kim 4 on kube.
    """
    monkeypatch.setattr("django.utils.timezone.now", lambda: at(NOW))
    script, _ = add_script("hpc"), add_script("kube")
    hpc, kube = (Provider.objects.get(name=name) for name in ("hpc", "kube"))
    Price.objects.create(model="a100", per_hour=2, currency="EUR")
    now = dict.fromkeys(("submitted_at", "started_at"), timezone.now())
    script.jobs = [
        batch("alice-now", project="vision", gpus=2, **now),
        batch("bob-waits", "queued", owner="bob", project="vision", gpus=4, tasks=3),
        batch("sam-now", owner="sam", project="speech", gpus=8, **now),
    ]
    poll()
    ended = [
        past("alice-1", project="vision", gpus=5),
        past("bob-1", state="failed", owner="bob", project="vision", gpus=3),
        past("sam-1", owner="sam", project="speech", gpus=10),
        past("zoe-1", owner="zoe", project="zoology", gpus=1),
        past("alice-0", "2024-02-10 10:00", "2024-02-10 11:00", project="vision"),
    ]
    store_jobs(hpc, ended, timezone.now())
    store_jobs(kube, [past("kim-1", owner="kim", project="Vision", gpus=2)], timezone.now())
    list_project(hpc, "cs", coordinators=["dana"], shares=[share(due=0.5, used=0.8)])
    shares = [share(due=0.25, used=0.16), share("alice", due=0.125, used=0.15, factor=0.3)]
    shares.append(share("bob", due=0.125, used=0.01, factor=0.7))
    list_project(hpc, "vision", parent="cs", members=["alice", "bob", "ivy"], coordinators=["carol"], shares=shares)
    list_project(hpc, "speech", parent="cs", members=["sam"], shares=[share(due=0.25, used=0.64)])
    list_project(hpc, "zoology", members=["zoe"], shares=[share(due=0.5, used=0.2)])
    return script


@pytest.fixture
def private(settings):
    settings.PRIVATE_JOBS = True


@pytest.fixture
def admin(api_of):
    return api_of("admin")
