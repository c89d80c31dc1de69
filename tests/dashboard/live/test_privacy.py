"""Whatever the cache holds, each reader gets just what would be drawn for them alone."""

import re
import time
from dataclasses import replace

import pytest
from django.core.cache import cache
from django.utils import timezone

from dashboard.alerts import extensions
from dashboard.live import views
from fleet.models import Node
from jobs.models import Job, Sweep
from tests.dashboard.pages import OpenPage
from tests.support.fake_slurm import NOW, boxed, job
from tests.support.readings import card
from tests.support.reruns import array_with_a_bad_node

READERS = [
    ("researcher", "alice"),
    ("researcher", "bob"),
    ("researcher", "nobody"),
    ("viewer", "chen"),
    ("viewer", "guest"),
    ("operator", "dara"),
    ("operator", "ops"),
    ("admin", "root"),
]
LISTS = "/ /jobs/ /jobs/?mine=1 /jobs/?state=all /servers/ /nodes/ /quotas/ /find/ /alerts/ /alerts/requests/ /actions/"
LISTS += " /queue/ /calendar/ /reservations/ /requests/gpus/ /jobs/?state=all&each=1 /projects/ /projects/vision/"


@pytest.fixture
def paths(provider, slurm, poll, measure, person, api_of):
    """Each of four people has work, and Bob a reservation. One job has no owner.

    Alice has asked for time, and a fault has hit her job.
    """
    slurm.jobs = [
        job(1, name="secret-of-alice"),
        job(2, name="secret-of-bob", user_name="bob", first=2),
        job(3, "PENDING", name="secret-of-chen", user_name="chen"),
        job(4, "FAILED", name="secret-of-dara", user_name="dara", end_time=boxed(NOW - 60)),
        job(5, "PENDING", name="secret-of-no-one", user_name=""),
    ]
    slurm.jobs += [it | {"user_name": "bob", "name": "secret-of-bob"} for it in array_with_a_bad_node(1, 2)]
    window = {"start_time": boxed(NOW - 60), "end_time": boxed(NOW + 9000)}
    slurm.reservations = [{"name": "secret-of-bob", "node_list": "gpu02", "users": "bob", **window}]
    poll()
    for ago in range(900, -1, -60):
        measure({"gpu01": [card(index, 0) for index in range(4)]}, ago)
    measure({"gpu01": [card(index, 0, xid=79 if index == 0 else 0) for index in range(4)]}, -1)
    first = Job.objects.get(native_id="1")
    extensions.ask(person("researcher", "alice").as_actor(), first, 6000, "secret-of-alice", first.attempt)
    assert api_of("researcher", "bob").ask(2, "stop").status_code == 202
    details = [
        f"/{kind}/{item.pk}/"
        for kind, model in (("jobs", Job), ("nodes", Node), ("sweeps", Sweep))
        for item in model.objects.all()
    ]
    return [*LISTS.split(), *details]


def shown(client, path):
    page = OpenPage(client, path)
    return page.response.status_code, page.html


@pytest.mark.parametrize("private", [False, True])
def test_no_fragment_crosses_from_one_reader_to_another(private, paths, browse, cached_pages, settings, monkeypatch):
    settings.PRIVATE_JOBS = private
    now, epoch = timezone.now(), time.time()
    monkeypatch.setattr(timezone, "now", lambda: now)
    monkeypatch.setattr(time, "time", lambda: epoch)
    clients = {name: browse(role, name) for role, name in READERS}
    together = {(name, path): shown(client, path) for path in paths for name, client in clients.items()}

    draw = views._draw
    monkeypatch.setattr(views, "_draw", lambda *given: draw(*given[:2], replace(given[2], common=False), *given[3:]))
    for (name, path), (status, html) in together.items():
        cache.clear()
        assert (status, html) == shown(clients[name], path), f"{path} for {name}"
        if private and name not in ("dara", "ops", "root"):
            assert set(re.findall(r"secret-of-(\w+)", html)) <= {name}, f"{path} for {name}"
    assert "secret-of-alice" in together["alice", "/"][1] and "secret-of-bob" in together["ops", "/jobs/"][1]


def test_a_common_fragment_knows_nothing_of_its_first_reader(provider, browse, cached_pages, monkeypatch, settings):
    template = "{{ user.username }}|{{ request.user.email }}|{{ user.pk }}|{% csrf_token %}|{{ user.role }}"
    loaders = [("django.template.loaders.locmem.Loader", {"nodes/list_live.html": template})]
    engine = settings.TEMPLATES[0]
    settings.TEMPLATES = [{**engine, "APP_DIRS": False, "OPTIONS": {**engine["OPTIONS"], "loaders": loaders}}]
    assert OpenPage(browse("researcher", "alice"), "/nodes/").html == "||0||researcher"
