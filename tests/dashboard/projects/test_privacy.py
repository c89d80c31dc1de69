import re

import pytest
from django.utils import timezone

from fleet.models import ProjectSource, Provider
from jobs.sync.ingest import store_jobs
from jobs.usage import ledger
from jobs.usage.figures import HOUR
from jobs.usage.models import Budget, UsageRun
from tests.dashboard.pages import OpenPage
from tests.jobs.usage.helpers import past
from tests.support.projects import make_lead, remove_lead, state_project
from tests.support.web import words

pytestmark = [pytest.mark.usefixtures("campus", "private")]

NAMES = {"alice", "bob", "ivy", "kim", "sam", "zoe", "carol", "dana", "speech", "zoology", "kube", "centre7"}


def all_idle(run):
    run.measured = run.idle = HOUR


@pytest.mark.parametrize(
    ("reader", "known"),
    [
        ("nobody", ""),
        ("ivy", "ivy"),
        ("alice", "alice"),
        ("kim", "kim kube"),
        ("carol", "carol dana alice bob ivy"),
        ("dana", "dana carol alice bob ivy sam speech centre7"),
        ("named", "carol dana alice bob ivy kim kube centre7"),
    ],
)
def test_what_each_reader_learns(reader, known, browse, api_of, person):
    make_lead(person("viewer", "named"), "vision")
    state_project("cs", cost_centre="centre7")
    ledger.amend(UsageRun.objects.values_list("pk", flat=True), all_idle)
    client, api = browse("researcher", reader), api_of("researcher", reader).client
    texts = [client.get(f"/projects/{path}").text for path in ("", "cs/", "vision/")]
    texts += [api.get(f"/api/v1/projects{path}").text for path in ("", "/cs", "/vision")]
    texts += [client.get("/search/", {"q": letter}).text for letter in "aeiouz"]
    assert NAMES.intersection(re.findall(r"\w+", " ".join(texts))) == set(known.split())


@pytest.mark.parametrize(
    ("reader", "extent", "hours", "running", "failed"), [("alice", "own", 10, 2, 0), ("carol", "part", 16, 2, 6)]
)
def test_figures_hold_only_what_they_may_see(reader, extent, hours, running, failed, api_of):
    api = api_of("researcher", reader)
    details = [api.get(f"projects/{name}") for name in ("cs", "vision")]
    for found in (*api.items("projects"), *details):
        assert (found["extent"], found["gpu_hours"], found["running_gpus"]) == (extent, hours, running)
        assert found["cost"] == {"EUR": 2 * hours}
    for found in details:
        assert (found["waste"]["failed_gpu_hours"], found["statements"][0]["gpu_hours"]) == (failed, hours)
        assert found["settings"] is None


def test_the_page_says_when_it_is_a_part(browse):
    assert "You see only a part of this project" in words(browse("researcher", "carol").get("/projects/vision/"))
    assert "only your own jobs and hours" in words(browse("researcher", "alice").get("/projects/vision/"))
    assert "You see only" not in words(browse("researcher", "dana").get("/projects/speech/"))


def test_a_hidden_project_is_like_a_missing_one(browse, api_of):
    state_project("zoology", joined_to="vision")
    client, api = browse("researcher", "alice"), api_of("researcher", "alice").client
    for get in (
        lambda name: client.get(f"/projects/{name}/"),
        lambda name: client.get(f"/projects/{name}/?from=bad"),
        lambda name: client.get(f"/projects/?below={name}", headers={"HX-Request": "true"}),
        lambda name: client.get(f"/projects/?q={name}", headers={"HX-Request": "true"}),
        lambda name: api.get(f"/api/v1/projects/{name}"),
        lambda name: api.get(f"/api/v1/projects?q={name}"),
        lambda name: api.post(f"/api/v1/projects/{name}", {}, content_type="application/json"),
        lambda name: client.get(f"/project-settings/?project={name}"),
    ):
        replies = [get(name) for name in ("speech", "SPEECH", "zoology", "missing")]
        assert len({(it.status_code, re.sub(r"\w{64}", "", it.text)) for it in replies}) == 1


def test_a_member_sees_the_budget_but_not_its_days(browse):
    Budget.objects.create(project="vision", gpu_hours=50)
    page = browse("researcher", "alice").get("/projects/vision/")
    assert "20.0 of 50 GPU-hours" in words(page) and "burn-down" not in page.text
    assert "of 50" not in words(browse("researcher", "carol").get("/projects/vision/"))


def test_whoever_has_run_in_it_can_open_it(browse):
    store_jobs(Provider.objects.get(name="hpc"), [past("old", owner="olga", project="zoology")], timezone.now())
    assert "olga not a member now" in words(browse("viewer", "olga").get("/projects/zoology/"))


def test_the_lead_of_an_empty_department_can_open_it(browse, person):
    make_lead(person("viewer", "fay"), "Faculty")
    assert "Faculty You lead it" in words(browse("viewer", "fay").get("/projects/Faculty/"))


def test_an_open_page_ends_with_the_right(cached_pages, browse, person):
    ProjectSource.objects.filter(name="Vision").delete()
    page = OpenPage(browse("researcher", "carol"), "/projects/vision/")
    assert "bob-waits" in page.html
    remove_lead(person("researcher", "carol"))
    assert page.refresh().status_code == 404


def test_a_new_account_does_not_list_each_member_twice(cached_pages, browse, person):
    carol = browse("researcher", "carol")
    assert words(carol.get("/projects/vision/")).count("Nothing ran in these days") == 1
    person("viewer", "newcomer")
    page = words(carol.get("/projects/vision/"))
    assert page.count("Nothing ran in these days") == 1 and "not a member now" not in page
