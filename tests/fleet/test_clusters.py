"""Recognising a cluster that is connected twice, and never taking two for one."""

from contextlib import closing, contextmanager
from importlib import import_module

import pytest
from django.apps import apps

from dashboard.wall.models import Display
from fleet import clusters, config
from fleet.models import Machine, Node, Provider
from fleet.providers.identity import normal_url
from jobs.models import GpuUse
from tests.fleet.providers.stand_ins import STAND_INS
from tests.support.fake_slurm import FakeSlurm
from tests.support.readings import card
from tests.support.web import words


def play(slurm, controller="head", started=1_700_000_000):
    slurm.overrides["GET slurm/ping"] = (200, {"pings": [{"hostname": controller}]})
    for node in slurm.nodes:
        node["slurmd_start_time"] = started
    return slurm


@pytest.fixture
def other():
    with closing(FakeSlurm()) as server:
        yield server


@contextmanager
def joins():
    heard = []

    def note(cluster, **signal):
        heard.append(cluster)

    config.providers_joined.connect(note)
    yield heard
    config.providers_joined.disconnect(note)


def grouped(field="cluster"):
    found = {}
    for name, key in Provider.objects.values_list("name", field):
        found.setdefault(key, []).append(name)
    return sorted(found.values())


def test_an_address_is_compared_in_its_normal_form():
    assert normal_url("https://LocalHost.:443/a/") == normal_url("https://localhost/a")
    assert len({normal_url(f"https://localhost{end}") for end in ("", ":444", "/a", "/A")}) == 4


@pytest.mark.parametrize("kind", STAND_INS)
def test_each_kind_added_twice_shows_everything_once(kind, add_provider, poll, api):
    def counts():
        return {route: len(api.items(route)) for route in ("jobs", "nodes", "gpus", "quotas")}

    with closing(STAND_INS[kind]()) as server:
        add_provider(server.settings(), "a", kind)
        poll()
        alone = counts()
        add_provider(server.settings(), "b", kind)
        assert grouped() == grouped("site") == [["a", "b"]]
        poll()
        assert (counts(), grouped()) == (alone, [["a", "b"]])


@pytest.mark.parametrize("kind", ["nosana", "dhbw", "lightning"])
def test_a_hosted_platform_goes_by_the_account(kind, add_provider, poll):
    with closing(STAND_INS[kind]()) as server:
        first = add_provider(server.settings(), "a", kind)
        poll()
        settings = {name: value for name, value in server.settings(token="another").items() if name != "user_id"}
        second = add_provider(settings, "b", kind)
        assert grouped() == [["a"], ["b"]]
        first.refresh_from_db()
        second.facts = first.facts  # as if its token turned out to be of the same account
        clusters.identify(second, clusters.read_identity(second))
        assert grouped() == [["a", "b"]]


def test_machines_go_by_host(add_provider):
    for name, hosts in {"a": ["me@127.0.0.[1-2]"], "b": ["you@127.0.0.2"], "c": ["127.0.0.3"]}.items():
        add_provider({"hosts": hosts}, name, "nvidia-smi")
    assert grouped() == [["a", "b"], ["c"]]


def test_another_address_is_recognised_at_its_first_poll(slurm, other, add_provider, poll, browse):
    first = add_provider(play(slurm).settings())
    poll()
    overview = words(browse("operator").get("/jobs/")).count("train")
    with joins() as heard:
        add_provider(play(other).settings(), "again")
        assert grouped() == [["again"], ["hpc"]]
        poll()
        poll()
    assert (heard, grouped("site")) == ([first.cluster], [["again", "hpc"]])
    assert Node.objects.current().count() == len(slurm.nodes)
    assert words(browse("operator").get("/jobs/")).count("train") == overview
    assert "The same cluster as hpc" in words(browse("viewer").get("/providers/"))
    play(slurm, started=1_800_000_000)  # the proof passes, and they stay joined
    poll()
    assert grouped() == [["again", "hpc"]]


@pytest.mark.parametrize("differs", [{"controller": "other"}, {"started": 1_700_000_001}])
def test_two_clusters_with_the_same_jobs_and_nodes_stay_apart(differs, slurm, other, add_provider, poll, api):
    add_provider(play(slurm).settings())
    add_provider(play(other, **differs).settings(), "clone")
    poll()
    assert (grouped(), len(api.items("jobs"))) == ([["clone"], ["hpc"]], 2)


def test_an_admin_can_join_lookalikes(slurm, other, add_provider, poll, browse):
    first = add_provider(play(slurm).settings())
    second = add_provider(play(other, started=1_800_000_000).settings(), "moved")
    poll()
    assert "It may be the same cluster as hpc" in words(browse("admin").get("/providers/"))
    with joins() as heard:
        browse("admin").post(f"/providers/{second.pk}/join/{first.pk}/")
    poll()
    assert (heard, grouped()) == ([first.cluster], [["hpc", "moved"]])


def test_an_address_that_went_to_another_cluster_is_told_apart(slurm, add_provider, poll):
    old = add_provider(play(slurm).settings())
    poll()
    config.set_archived(old, True)
    add_provider(play(slurm, "elsewhere").settings(), "new")
    poll()
    assert grouped() == grouped("site") == [["hpc"], ["new"]]
    add_provider(slurm.settings(), "third")  # it has learned nothing, and must not bridge the two
    assert grouped() == [["hpc"], ["new", "third"]]


def test_twins_take_their_sites_along_and_part_again(slurm, other, add_provider, measure):
    add_provider(slurm.settings())
    measure({"gpu01": [card(0)]})
    add_provider(slurm.settings(site="campus"), "again")
    assert set(Provider.objects.values_list("site", flat=True)) == {"hpc"}  # the exporter named it first
    assert Provider.objects.get(name="again").settings["site"] == "campus"
    add_provider(other.settings(site="campus"), "again")
    assert dict(Provider.objects.values_list("name", "site")) == {"hpc": "hpc", "gpus": "hpc", "again": "campus"}
    assert (len(grouped()), Machine.objects.get().site) == (3, "hpc")


def test_a_job_shows_to_whoever_is_linked_at_either_twin(provider, slurm, add_provider, poll, api_of, person, client):
    add_provider(slurm.settings(), "again").identities.create(username="alice", user=person("researcher", "al"))
    poll()
    for name in ("alice", "al"):
        assert len(api_of("researcher", name).items("jobs?mine=true")) == 1
    both, second = Display.add("both"), Display.add("second", [Provider.objects.get(name="again")])
    assert words(client.get(both)).count("train") == words(client.get(second)).count("train") > 0


def test_a_gpu_is_not_shared_between_two_copies_of_its_job(provider, slurm, add_provider, poll, measure):
    add_provider(slurm.settings(), "again")
    poll()
    measure({"gpu01": [card(index) for index in range(4)]})
    use = GpuUse.objects.get()
    assert (use.attempt.job.provider, {summary.shared for summary in use.summaries}) == (provider, {False})


@pytest.mark.both_databases
def test_the_upgrade_finds_twins_in_stored_settings(slurm, other, add_provider, poll, settings, monkeypatch):
    add_provider(slurm.settings())
    add_provider(other.settings(), "again")
    poll()
    Provider.objects.filter(name="again").update(settings=Provider.objects.get(name="hpc").settings)
    for name in ("x", "y"):
        add_provider({"url": slurm.url, "token": name}, name, "nosana")
    Provider.objects.create(name="plug", kind="gone", site="plug")
    Provider.objects.update(cluster="as the new column has it", cluster_identity={})
    settings.ENCRYPTION_KEY = "lost"
    migration = import_module("fleet.migrations.0009_provider_cluster")
    monkeypatch.setattr(migration, "same_past", lambda *_: set())  # it reads a table that has since gone
    migration.find_twins(apps, None)
    assert grouped() == grouped("site") == [["again", "hpc"], ["plug"], ["x"], ["y"]]
    assert Node.objects.current().count() == len(slurm.nodes)
