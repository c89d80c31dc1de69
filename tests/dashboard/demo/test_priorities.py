import json

from dashboard.demo.simulation.planning import WEIGHTS
from fleet.config import sync_feeds
from fleet.models import Provider
from fleet.providers.registry import kinds
from fleet.providers.slurm.simulated import DemoSlurmAdapter
from jobs.queue.models import StoredPriorities


def test_the_demo_shows_what_a_priority_is_made_of(connect, poll, monkeypatch):
    world = connect(64).world
    monkeypatch.setitem(kinds(), "slurm", DemoSlurmAdapter)
    campus = Provider.objects.get(kind="slurm")
    campus.settings |= {"simulated_logs": True}
    campus.save()
    sync_feeds(campus)
    poll("priorities")
    stored = json.loads(StoredPriorities.objects.get().text)
    points = {int(job_id): sum(parts.values()) for job_id, parts in stored["parts"].items()}
    assert len(points) > 5 and points == {job_id: world.jobs[job_id].points for job_id in points}
    assert set(stored["parts"]) < set(campus.jobs.filter(state="queued").values_list("native_id", flat=True))
    assert stored["weights"] == WEIGHTS
