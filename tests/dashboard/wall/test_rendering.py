"""What a wall shows, and what it costs."""

import re
import time
from types import SimpleNamespace

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dashboard.alerts.models import Alert
from dashboard.wall import panels
from dashboard.wall.models import Display, Panel
from dashboard.wall.panels import Scope
from dashboard.wall.rendering import screens
from fleet.models import ChangeCounter, Provider
from fleet.polling.freshness import freshness
from fleet.providers.base import Adapter
from fleet.providers.reports import Event, Incident, Stage
from tests.dashboard.wall.fleets import make_fleet
from tests.support.fake_slurm import job, node
from tests.support.readings import card
from tests.support.scripted import ago, batch, quota, server
from tests.support.web import words


@pytest.fixture
def wall(db, client):
    """The text of a new display of the named providers."""

    def text(*names, **choices):
        providers = list(Provider.objects.filter(name__in=names))
        return words(client.get(Display.add(f"Wall {Display.objects.count()}", providers, **choices)))

    return text


@pytest.mark.both_databases
def test_every_panel(provider, slurm, script, poll, measure, wall):
    slurm.jobs.append(job(2, "PENDING", gpus=1, array_job_id=2, array_task_string="0-23"))
    slurm.nodes.append(node("gpu03", "DOWN", reason="No power"))
    script.jobs = [server(progress=40, events=(Event("pulling x", stage=Stage.PULLING),))]
    script.quotas = [quota("roomy", limit=10, used=1), quota("tight", limit=10, used=8, reserved=1)]
    poll()
    measure({"gpu01": [card(0, 93.0), card(1), card(2, 0.0), card(3, 0.0, xid=79)]})
    text = wall()
    for expected in (
        "5 of 12 free 2 running 24 waiting",
        "5 A100 of 12 · 4 on one node",
        "gpu01 93% 90% Free Out",
        "GPUs held peak 2",
        "Mean use peak 46%",
        "24 × train-2",  # noqa: RUF001
        "alice/ 40% Pulling the image",
        "tight 90% GPUs at once · cloud 1 GPU left roomy 10%",
        "GPU 3 of gpu01 has a fault",
        "gpu03 is down",
    ):
        assert expected in text
    only = wall(panels=["quotas"])
    assert "tight" in only and not re.search("free|running|gpu0", only)


@pytest.mark.parametrize("hidden_by", ["choice", "privacy"])
def test_hidden_names_are_not_sent(hidden_by, provider, slurm, script, poll, client, monkeypatch, settings):
    about = {"owner": "SECRET-owner", "project": "SECRET-project", "partition": "SECRET-partition"}
    script.jobs = [
        batch("SECRET-running", label="SECRET-label", **about),
        batch("SECRET-waiting", "queued", reason="SECRET-reason", **about),
        server("SECRET-server", events=(Event("SECRET-message", stage=Stage.PULLING),), **about),
    ]
    script.quotas = [quota("SECRET-subject", title="SECRET-title", window="SECRET-window", limit=4, used=3)]
    slurm.nodes.append(node("gpu03", "DOWN", reason="SECRET-drain"))
    monkeypatch.setattr(Adapter, "incidents", lambda self: [Incident("SECRET-incident", "SECRET-more")])
    poll()
    provider.feeds.update(failures=1, error="SECRET-error")
    path = Display.add("Office")
    shown = client.get(path).content.decode()
    expected = {"running", "waiting", "server", "owner", "reason", "subject", "title", "drain", "incident"}
    assert set(re.findall(r"SECRET-(\w+)", shown)) == expected
    if hidden_by == "privacy":  # the same display, whose picture with names is still in the cache
        settings.PRIVATE_JOBS = True
        assert "SECRET-owner" in client.get(Display.add("Staff", names="show")).text
    else:
        path = Display.add("Lobby", names="hide")
    for response in (client.get(path), client.get(path, headers={"X-Wall-Version": "old"})):
        assert not re.search("SECRET|alice|train-1|vision", response.content.decode())
        assert all(part in words(response) for part in ("3 running", "Batch job", "One project 75%", "gpu03 is down"))


def test_open_alerts_are_listed_within_the_displays_providers_and_names(provider, wall):
    for key, values in {
        "open": {},
        "budget": {"provider": None, "severity": "critical", "unknown": True},
        "waiting": {"raised_at": None},
        "over": {"resolved_at": ago(1)},
        "silenced": {"silenced_until": ago(-60)},
        "twice": {"kind": "gpu_fault"},
    }.items():
        usual = {"kind": "idle", "severity": "warning", "provider": provider, "seen_at": ago(9), "raised_at": ago(9)}
        texts = {"title": f"SECRET-{key}", "anonymous_title": f"plain-{key}", "detail": "SECRET-detail"}
        Alert.objects.create(key=key, **texts, **usual | values)
    titles = re.compile(r"(?:SECRET|plain)-\w+|No current data|\d+ problems?").findall
    assert titles(wall()) == ["2 problems", "SECRET-budget", "No current data", "SECRET-open"]
    assert titles(wall(names="hide")) == ["2 problems", "plain-budget", "No current data", "plain-open"]
    assert titles(wall("hpc")) == ["1 problem", "SECRET-open"]


def test_drawing_takes_as_many_queries_for_a_large_fleet(db, client):
    counts = []
    for gpus in (80, 1000):
        provider = make_fleet(gpus, f"hpc-{gpus}")
        path = Display.add(provider.name)
        with CaptureQueriesContext(connection) as queries:
            client.get(path)
        counts.append(len(queries))
        provider.delete()
    assert counts[0] == counts[1]


def test_a_stale_provider_has_no_free_gpu_even_while_a_picture_is_reused(provider, client, cached_pages):
    path = Display.add("Lobby")
    assert "6 of 8 free" in words(client.get(path))
    provider.feeds.update(failures=1)
    response = client.get(path)
    assert re.search(r"No update since .{10,30} from hpc \N{EN DASH} of 8 free", words(response))
    assert "6 unknown" in words(response) and "train-1 stale" in words(response)
    assert "All clear" not in words(response)
    assert response.content.count(b"cell free") == 1  # the legend's


def test_a_display_shows_only_its_providers_even_once_they_are_deleted(provider, script, poll, client):
    script.jobs = [batch("elsewhere")]
    script.quotas = [quota("theirs", limit=2, used=1)]
    poll()
    path = Display.add("Lobby", [provider])
    assert re.findall("train-1|elsewhere|theirs", words(client.get(path))) == ["train-1"]
    provider.delete()
    text = words(client.get(path))
    assert "No provider to show" in text and not re.search("elsewhere|theirs", text)


def test_a_site_counts_once_whichever_of_its_providers_are_shown(provider, add_script, poll, measure, wall):
    measure({"gpu01": [card(index) for index in range(4)]})
    assert "of 8 free" in wall() and "of 8 free" in wall("hpc", "gpus") and "of 4 free" in wall("gpus")
    assert "90%" not in wall("hpc")
    hub, pods = add_script("hub"), add_script("pods")
    hub.jobs = [server("notebook", "running", runs_as=("pod-1",), started_at=ago(5))]
    pods.jobs = [batch("pod-1")]
    poll()
    for names, title in ((("hub", "pods"), "notebook"), (("hub",), "notebook"), (("pods",), "pod-1")):
        text = wall(*names)
        assert "1 running" in text and "GPUs held peak 1" in text
        assert re.findall("notebook|pod-1", text) == [title]


def test_a_starting_server_and_its_pod_are_one_row(add_script, poll, wall):
    hub, pods = add_script("hub"), add_script("pods")
    hub.jobs, pods.jobs = [server("notebook", runs_as=("pod-1",))], [server("pod-1")]
    poll()
    for names, title in (((), "notebook"), (("pods",), "pod-1")):
        assert re.findall("notebook|pod-1", wall(*names, panels=["servers"])) == [title]


@pytest.mark.both_databases
def test_held_gpus_are_not_known_before_the_first_run_nor_while_stale(script, poll):
    script.jobs = [
        batch("long", gpus=2, submitted_at=ago(40_000), started_at=ago(36_000)),
        batch("over", "succeeded", gpus=4, submitted_at=ago(30_000), started_at=ago(21_600), ended_at=ago(18_000)),
    ]
    poll()
    now = int(time.time())
    window = SimpleNamespace(start=now - 12 * 3600 - 600, step=3600, count=13)
    assert panels._gpus_held(Scope(freshness(), True, False), window, now) == [None] * 3 + [
        2,
        2,
        2,
        2,
        6,
        2,
        2,
        2,
        2,
        2,
    ]
    Provider.objects.get().feeds.update(succeeded_at=ago(7200))
    assert panels._gpus_held(Scope(freshness(), True, False), window, now)[-3:] == [2, None, None]


@pytest.mark.parametrize(("gpus", "title"), [(640, "Every GPU"), (800, "A square is a node"), (3200, "is 2 nodes")])
def test_the_grid_groups_without_losing_a_gpu(gpus, title, db, client):
    make_fleet(gpus)
    response = client.get(Display.add("Lobby", panels=[Panel.GRID]))
    grid = response.content.decode().partition('class="bands')[2]
    assert title in words(response)
    for look, total in (("free", re.search(r"(\d+) free", words(response).partition(title)[2])[1]), (r"\w+", gpus)):
        layers = re.findall(rf'<rect class="{look}"[^>]* height="(\d+)"', grid)
        assert sum(map(int, layers)) + len(re.findall(rf'"cell {look}"', grid)) == int(total)


def test_a_large_fleet_looks_the_same_whether_or_not_its_provider_is_named(db):
    make_fleet(3200)
    for panel in (panels.grid_panel, panels.alerts_panel):
        grouped, one_by_one = (panel(Scope(freshness(), everything, False)) for everything in (True, False))
        assert grouped == one_by_one
    assert grouped["total"]


def test_an_unchanged_refresh_sends_nothing(provider, slurm, poll, client, cached_pages, django_assert_num_queries):
    path = Display.add("Lobby")
    seen = {"X-Wall-Version": client.get(path)["X-Wall-Version"]}
    with django_assert_num_queries(4):
        response = client.get(path, headers=seen)
    assert (response.status_code, response.content) == (204, b"")
    ChangeCounter.bump("metrics")  # of nothing that it shows
    assert client.get(path, headers=seen).status_code == 204
    slurm.jobs.append(job(2))
    poll()
    assert "train-2" in words(response := client.get(path, headers=seen))
    Display.objects.update(theme="light")
    assert client.get(path, headers={"X-Wall-Version": response["X-Wall-Version"]}).status_code == 200


def test_displays_that_show_the_same_share_one_drawing(provider, slurm, poll, client, cached_pages):
    named, also_named = Display.add("Lobby"), Display.add("Hall")
    nameless = Display.add("Street", names="hide")
    assert "train-1" in words(client.get(named))
    assert "wall/picture.html" not in [template.name for template in client.get(also_named).templates]
    assert "train-1" not in words(client.get(nameless))
    slurm.jobs.append(job(2))
    poll()
    assert "train-2" in words(client.get(also_named))


@pytest.mark.parametrize("starting", [[], ["servers"]])
def test_long_lists_keep_their_screen_as_servers_come_and_go(starting):
    chosen = ["free", "grid", "use", "jobs", *starting, "quotas", "alerts"]
    assert screens(chosen, rotating=True, short_lists=False)[1:] == [[["jobs"]], [[*starting, "quotas"], ["alerts"]]]
