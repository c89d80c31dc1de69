"""Storing a provider's projects, and how long its coordinators keep their rights."""

from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from dashboard.tasks import prune
from fleet import config, projects
from fleet.models import ChangeCounter, ProjectSource
from fleet.polling import projects as store
from fleet.providers import Cause, ProjectListing, ProjectReport, ProviderError, Share
from fleet.providers.slurm.adapter import SlurmAdapter
from tests.support.ports import free_port

pytestmark = pytest.mark.both_databases


def account(name, **fields):
    return ProjectReport(name=name, kind="account", **fields)


SCIENCE = account("science", coordinators=("carol",))
VISION = account("vision", parent="science", members=("bob", "alice"), shares=(Share(used=0.25),))


@pytest.fixture
def hpc(slurm, add_provider):
    return add_provider(slurm.settings())


@pytest.fixture
def lists(hpc, poll, monkeypatch):
    """Polls a listing or an error, and returns the topics that this bumps."""

    def run(*reports, error=None, **caveats):
        def fetch(adapter, feed):
            if error:
                raise ProviderError(error, "No.")
            return ProjectListing(projects=list(reports), **caveats)

        monkeypatch.setattr(SlurmAdapter, "fetch", fetch)
        before = ChangeCounter.current()
        poll("projects")
        return {topic for topic, count in ChangeCounter.current().items() if before.get(topic) != count}

    run(SCIENCE, VISION)
    return run


def led(hpc):
    return projects.project_tree().coordinated_by(hpc.pk, ["carol"])


def stored(name):
    return store.Row(*ProjectSource.objects.values_list(*store.Row._fields).get(name=name))


def test_a_listing_is_stored_once(lists, hpc):
    assert stored("vision") == (True, "account", "", "science", ["alice", "bob"], [], [{"used": 0.25}])
    assert led(hpc) == {"science", "vision"}
    drifted = account("vision", parent="science", members=("alice", "bob", "bob"), shares=(Share(used=0.25004),))
    with CaptureQueriesContext(connection) as queries:
        assert lists(drifted, SCIENCE) == set()
    assert [query["sql"][:6] for query in queries if "fleet_projectsource" in query["sql"]] == ["SELECT"]


@pytest.mark.parametrize(
    ("change", "topics"),
    [
        ({"shares": (Share(used=0.3),)}, {"shares"}),
        ({"members": ("alice",)}, {"projects"}),
        ({"description": "Seeing"}, {"projects"}),
        ({"parent": ""}, {"projects", "providers"}),
        ({"coordinators": ("bob",)}, {"projects", "providers"}),
    ],
)
def test_a_change_outdates_only_what_it_concerns(lists, change, topics):
    usual = {name: getattr(VISION, name) for name in ("parent", "members", "shares")}
    assert lists(SCIENCE, account("vision", **usual | change)) == topics


def test_an_unlisted_project_keeps_only_its_name(lists, hpc):
    assert "providers" in lists(SCIENCE)
    assert (stored("vision"), led(hpc)) == (store.UNLISTED, {"science"})
    assert lists(SCIENCE) == set()
    lists(SCIENCE, VISION)
    assert (ProjectSource.objects.count(), led(hpc)) == (2, {"science", "vision"})


def test_pruning_keeps_the_listed_projects_and_those_that_jobs_have_had(hpc, poll):
    poll("jobs")
    ProjectSource.objects.bulk_create(
        ProjectSource(provider=hpc, name=name, listed=name == "new") for name in ("new", "gone")
    )
    assert projects.project_tree().get("gone")
    prune()
    assert [project.name for project in projects.project_tree().projects] == ["new", "vision"]


def test_a_name_that_jobs_brought_first_keeps_its_row(lists, hpc):
    projects.note_names([(hpc.pk, "nlp")])
    row = ProjectSource.objects.get(name="nlp")
    assert lists(SCIENCE, VISION, account("nlp")) == {"projects"}
    assert ProjectSource.objects.get(name="nlp", listed=True) == row


@pytest.mark.parametrize("trouble", [{"complete": False}, {"unreadable": {"vision"}}, {"error": Cause.SERVER}])
def test_a_partial_or_failed_listing_keeps_the_last_good_data(lists, hpc, trouble):
    assert lists(SCIENCE, **trouble) == set()
    assert (stored("vision").members, led(hpc)) == (["alice", "bob"], {"science", "vision"})


@pytest.mark.parametrize(("cause", "hours"), [(Cause.FORBIDDEN, 0), (Cause.NOT_OFFERED, 0), (Cause.AUTH, 25)])
def test_rights_end_when_the_list_is_refused_or_long_unread(lists, hpc, cause, hours):
    hpc.feeds.update(succeeded_at=timezone.now() - timedelta(hours=hours))
    assert "providers" in lists(error=cause)
    assert (stored("vision"), led(hpc)) == (store.Row(True, "account", parent="science"), set())
    assert lists(error=cause) == set()
    lists(SCIENCE, VISION)
    assert led(hpc) == {"science", "vision"}


def test_rights_end_when_the_provider_is_archived(lists, hpc):
    assert led(hpc)
    config.set_archived(hpc, True)
    assert (stored("vision"), led(hpc)) == (store.UNLISTED, set())


def test_rights_end_with_another_address_but_not_with_another_setting(lists, hpc, slurm, add_provider):
    add_provider(slurm.settings(interval=60, token="renewed"))
    assert led(hpc)
    add_provider(slurm.settings(url=f"http://127.0.0.1:{free_port()}"))
    assert (stored("vision"), led(hpc)) == (store.UNLISTED, set())


def test_text_is_cleaned_and_a_name_is_never_repaired_into_another(lists, hpc):
    odd = ("", "carol\0", " carol", "carol\u202e", "c" * 300, "carol\ud800\n")
    shares = (Share(shares=-1, due=7.0, used=float("nan"), factor=0.00012345), Share(user="carol\0"))
    nlp = account("nlp", description="a\0b" + "c" * 999, parent="nlp", members=odd, coordinators=odd, shares=shares)
    lists(nlp, account("nlp\0", coordinators=("carol",)), account(""))
    assert stored("nlp") == (True, "account", "a b" + "c" * 251 + "…", "", [], [], [{"factor": 0.00012}])
    assert (ProjectSource.objects.filter(listed=True).count(), led(hpc)) == (1, set())


@pytest.mark.parametrize("limit", ["MAX_PROJECTS", "MAX_ENTRIES"])
def test_a_listing_past_a_limit_is_refused_whole(lists, hpc, monkeypatch, limit):
    monkeypatch.setattr(store, limit, 2)
    assert lists(SCIENCE, VISION, account("nlp")) == set()
    assert "over 2 " in hpc.feeds.get(name="projects").error


def test_a_provider_from_before_the_feed_gets_it(hpc):
    hpc.feeds.filter(name="projects").delete()
    config.sync_feeds(hpc)
    assert hpc.feeds.get(name="projects").due_at <= timezone.now()
