import re
from datetime import date
from urllib.parse import quote

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from dashboard.projects.views import CHILDREN_SHOWN
from fleet.models import Identity, Provider, Quota
from jobs.sync.ingest import store_jobs
from jobs.usage import ledger
from jobs.usage.figures import HOUR
from jobs.usage.models import Budget, UsageRun
from jobs.usage.reports import NotReady
from tests.dashboard.pages import OpenPage
from tests.jobs.usage.helpers import at, past
from tests.support.projects import list_project, make_lead, state_project
from tests.support.scripted import quota
from tests.support.web import words

pytestmark = [pytest.mark.usefixtures("campus")]


def part(client, path, name):
    """The words of one card."""
    html = re.search(rf'<section id="{name}".*?</section>', client.get(path).text, re.S)[0]
    return " ".join(re.sub(r"<[^>]+>", " ", html).split())


def figures(item, *names):
    return [item[name] for name in names]


@pytest.mark.both_databases
def test_the_list_rolls_up_the_tree(api):
    found = {item["name"]: item for item in api.items("projects")}
    names = ("parent", "members", "leads", "running_gpus", "waiting_jobs", "waiting_gpus", "gpu_hours", "cost")
    assert list(found) == ["cs", "speech", "vision", "zoology"]
    everyone = ["alice", "bob", "ivy", "kim", "sam"]
    assert figures(found["cs"], *names) == [None, everyone, ["dana"], 10, 3, 12, 40, {"EUR": 80}]
    assert figures(found["vision"], *names) == ["cs", everyone[:4], ["carol", "dana"], 2, 3, 12, 20, {"EUR": 40}]
    assert found["vision"].items() <= api.get("projects/VISION").items()
    assert api.items("projects?from=2024-02-01&to=2024-02-29")[0]["gpu_hours"] == 1


def test_the_api_pages_and_filters(api, api_of):
    first = api.get("projects?limit=3")
    state_project("added")
    rest = api.get(f"projects?limit=3&cursor={first['next']}")
    assert ([item["name"] for item in rest["items"]], rest["next"]) == (["zoology"], None)
    assert [item["name"] for item in api.items("projects?provider=kube")] == ["vision"]
    assert [item["name"] for item in api_of("viewer", "sam").items("projects?mine=true")] == ["speech"]
    for query in ("cursor=xyz", "limit=0", "from=2024-03-02&to=2024-03-01"):
        assert api.client.get(f"/api/v1/projects?{query}").status_code == 422


def test_the_page_lists_ones_own_first_and_then_the_tree(browse):
    carol = browse("researcher", "carol")
    assert "vision You lead In cs 4 2 12 20.0 40.00 EUR \N{EN DASH} carol" in part(carol, "/projects/", "own-projects")

    def order(query):
        return re.findall(r'(?s)depth-(\d).*?">(\w+)</a>', browse("viewer").get(f"/projects/?{query}").text)

    assert order("") == [("0", "cs"), ("1", "speech"), ("1", "vision"), ("0", "zoology")]
    assert [name for _, name in order("sort=-waiting")] == ["cs", "vision", "speech", "zoology"]
    assert order("q=VIS") == order("below=vision") == [("0", "cs"), ("1", "vision")]
    assert order("top=1") == [("0", "cs"), ("0", "zoology")]
    assert "No project matches" in words(carol.get("/projects/?q=nothing"))


def test_a_person_with_two_names_has_one_row(api, browse, person):
    Identity.objects.create(provider=Provider.objects.get(name="kube"), username="kim", user=person("viewer", "alice"))
    rows = api.get("projects/vision")["usage"]
    assert [figures(row, "name", "gpu_hours", "failed") for row in rows] == [["alice", 14, 0], ["bob", 6, 1]]
    text = part(browse("viewer"), "/projects/vision/", "members")
    assert text.startswith("Members 3") and text.endswith("ivy Nothing ran in these days")


def test_each_lead_comes_with_the_reason(browse, person):
    make_lead(person("researcher", "carol"), "vision")
    make_lead(person("viewer", "gina"), "cs", way="group")
    dana = person("researcher", "dana")
    assert part(browse("viewer"), "/projects/vision/", "leads").startswith(
        "Leads carol Named by an admin Coordinator of vision on hpc dana Coordinator of cs on hpc "
        "gina In the sign-on group cs-leads, which leads cs"
    )
    dana.is_active = False
    dana.save()
    assert "dana" not in part(browse("viewer"), "/projects/vision/", "leads")


@pytest.mark.both_databases
def test_waste(api, browse):
    def measured(run):
        run.measured, run.used, run.idle = 10 * HOUR, 3 * HOUR, 4 * HOUR

    ledger.amend(UsageRun.objects.filter(name="alice-1").values_list("pk", flat=True), measured)
    across = past("over", "2024-02-29 22:00", "2024-03-01 01:00", "failed", project="speech", gpus=2)
    store_jobs(Provider.objects.get(name="hpc"), [across], timezone.now())
    found = api.get("projects/cs")
    assert (found["idle_gpu_hours"], found["waste"]["idle_cost"]) == (4, {"EUR": 8})
    assert [figures(run, "name", "owner", "idle_gpu_hours") for run in found["waste"]["idlest"]] == [
        ["alice-1", "alice", 4]
    ]
    assert found["waste"]["failed_gpu_hours"] == 6 + 2
    before = api.get("projects/cs?from=2024-02-01&to=2024-02-29")
    assert (before["idle_gpu_hours"], before["waste"]["failed_gpu_hours"], before["waste"]["idlest"]) == (None, 4, [])
    assert "They cost about 8.00 EUR" in part(browse("viewer"), "/projects/vision/", "waste")
    assert "idle hours are not known" in part(browse("viewer"), "/projects/speech/", "waste")


def test_a_budget_burns_down_and_binds_those_below(api, browse):
    Budget.objects.create(project="Vision", gpu_hours=50)
    Budget.objects.create(project="cs", money=9000, currency="eur", period="dates", **GRANT)
    own, above = api.get("projects/vision")["allocations"]
    # 20 hours in the last two days, so the other 30 take three.
    assert figures(own, "used", "state", "runs_out_at") == [20, "runs out", "2024-03-14T00:00:00Z"]
    assert figures(above, "project", "used", "state") == ["cs", 82, "lasts"]
    page = browse("viewer").get("/projects/vision/")
    assert "At the recent rate it runs out in 3 d" in words(page) and "of cs, which it shares" in words(page)
    # The axis ends at 60 hours and on 1 April.
    assert re.search(r'"burn-past" d="M0.0 16.7L.*L290.3 16.7L322.6 50.0"', page.text)
    assert '"burn-ahead" d="M322.6 50.0L419.4 100.0"' in page.text
    assert (
        "9,000.0&quot;,&quot;9,000.0&quot;,&quot;8,998.0&quot;,&quot;8,918.0"
        in browse("viewer").get("/projects/cs/").text
    )
    assert "40% used · runs out in 3 d" in words(browse("viewer").get("/projects/"))


GRANT = {"first_day": date(2024, 1, 1), "last_day": date(2024, 12, 31)}


def test_a_nearly_spent_limit_with_no_forecast_comes_first(campus, poll, browse):
    Budget.objects.create(project="vision", gpu_hours=50)
    campus.quotas = [quota("vision", project="vision", limit=100, used=96, accumulates=True)]
    poll("quotas")
    assert "96% used" in part(browse("viewer"), "/projects/", "project-tree")


def test_a_limit_on_gpu_minutes_is_an_allocation(campus, poll, api, browse):
    minutes = {"title": "GPU time", "unit": "GPU-minutes", "accumulates": True, "project": "vision"}
    campus.quotas = [
        quota("time", subject="vision", limit=6000, used=3000, **minutes),
        quota("namesake", subject="vision", scope="user", limit=60, used=60, **minutes),
        quota("cs", project="cs", limit=16, used=10),
        quota("sam", scope="user", project="cs", limit=16, used=10),
    ]
    poll("quotas")
    [found] = api.get("projects/vision")["allocations"]
    assert figures(found, "unit", "limit", "used", "state") == ["GPU-hours", 100, 50, "unknown"]
    Quota.objects.filter(key="time").update(trail=[[at("2024-03-10 00:00").timestamp(), 1500]])
    assert api.get("projects/vision")["allocations"][0]["runs_out_at"] == "2024-03-13T00:00:00Z"
    assert '"burn-past" d="M0.0 25.0L333.3 50.0"' in browse("viewer").get("/projects/vision/").text
    quotas = part(browse("viewer"), "/projects/vision/", "project-quotas")
    assert "10 of 16" in quotas and "Used up" in quotas and "sam" not in quotas and "of 100" not in quotas


def test_fair_share_is_told_within_the_parent_and_with_what_is_above(api, browse):
    [found] = api.get("projects/vision")["fair_shares"]
    assert figures(found, "due", "used", "standing") == [0.5, pytest.approx(0.2), "under"]
    assert [(it["name"], it["standing"]) for it in (*found["siblings"], *found["inside"])] == [
        ("speech", "over"),
        ("alice", "over"),
        ("bob", "under"),
    ]
    text = part(browse("viewer"), "/projects/vision/", "fair-share-1")
    assert "vision has had less than its share. It is due 50% of cs, and had 20% of the recent use there." in text
    assert "Above it, cs has had more than its share" in text


@pytest.mark.parametrize(
    ("shares", "said"),
    [([], "No scheduler reports a fair-share"), ([{"used": 0.2}], "does not say how zoology stands")],
)
def test_a_fair_share_that_is_not_given_is_not_made_up(shares, said, browse):
    list_project(Provider.objects.get(name="hpc"), "zoology", shares=shares)
    assert said in words(browse("viewer").get("/projects/zoology/"))


def test_statements_are_rolled_up(api, admin):
    assert admin.post("statements/2024-02/close").status_code < 300
    assert api.get("projects/cs")["statements"] == [
        {"month": "2024-03", "closed": False, "gpu_hours": 40, "cost": {"EUR": 80}},
        {"month": "2024-02", "closed": True, "gpu_hours": 1, "cost": {"EUR": 2}},
    ]


def test_other_names_lead_to_the_page(browse):
    state_project("speech", joined_to="vision")
    for name in ("VISION", "Speech"):
        assert browse("viewer").get(f"/projects/{name}/?to=2024-03-05").url == "/projects/vision/?to=2024-03-05"
    assert browse("viewer").get("/projects/vision/?to=soon").status_code == 400


@pytest.mark.parametrize("name", ["a/b", "/lab", "add", "x/join", "<b>研究 100%?#</b>"])
def test_any_name_has_a_page_and_stays_text(name, api, browse):
    list_project(Provider.objects.get(name="hpc"), name, parent="cs", description="<b>")
    client = browse("admin")
    for path in ("/projects/", "/projects/cs/", f"/search/?q={quote(name)}"):
        assert f'href="/projects/{quote(name)}/"' in client.get(path).text
    for path in (f"/projects/{quote(name)}/", f"/project-settings/?project={quote(name)}"):
        assert name in words(page := client.get(path)) and "<b>研究" not in page.text
    assert api.get(f"projects/{quote(name)}")["name"] == name


def test_an_open_page_follows_its_jobs(cached_pages, campus, poll, browse):
    page = OpenPage(browse("viewer"), "/projects/vision/")
    assert "bob-waits" in page.html and "sam-now" not in page.html and page.refresh().status_code == 204
    campus.jobs[0].name = "renamed"
    poll("jobs")
    assert "renamed" in page.refresh().text


def test_pages_open_while_usage_is_counted_again(browse, monkeypatch):
    def not_ready():
        raise NotReady("Usage is being added up again.")

    Budget.objects.create(project="vision", gpu_hours=50)
    monkeypatch.setattr("jobs.usage.reports.caught_up", not_ready)
    for path in ("/projects/", "/projects/vision/"):
        assert "being added up again" in words(browse("viewer").get(path))


@pytest.mark.parametrize("hidden", [False, True])
def test_more_projects_take_no_more_queries(hidden, browse, api_of, settings):
    settings.PRIVATE_JOBS, hpc = hidden, Provider.objects.get(name="hpc")
    dana, api = browse("researcher", "dana"), api_of("researcher", "dana")

    def queries_with(names):
        for name in names:
            Budget.objects.create(project=name, gpu_hours=5)
            store_jobs(hpc, [past(name, project=name, owner=name)], timezone.now())
            list_project(hpc, name, parent="cs", members=[name], coordinators=[name], shares=[{"due": 0.01}])
        with CaptureQueriesContext(connection) as queries:
            assert all(dana.get(path).status_code == 200 for path in ("/projects/", "/projects/cs/", "/search/?q=p"))
            assert api.get("projects") and api.get("projects/cs")
        return len(queries)

    # More than a department's page shows. With fewer, it would reuse the list's budgets.
    queries_with([f"o{number}" for number in range(CHILDREN_SHOWN)])
    assert queries_with(["p1"]) == queries_with([f"p{number}" for number in range(2, 30)])


def test_search_finds_projects_and_people_by_any_name(browse, person):
    state_project("speech", joined_to="zoology")
    state_project("cs", description="Computer Science", cost_centre="K-17")
    account = person("viewer", "kwong")
    account.first_name, account.last_name = "Mei", "Ångström"
    account.save()
    Identity.objects.create(provider=Provider.objects.get(name="hpc"), username="sam", user=account)

    def found(q):
        return words(browse("viewer").get("/search/", {"q": q}, headers={"HX-Request": "true"}))

    assert found("SPEE").startswith("Projects zoology") and found("science comp").startswith("Projects cs")
    assert found("k-17").startswith("Projects cs")
    for q in ("kwong", "mei ångs", "SAM"):
        assert found(q).startswith("People kwong Mei Ångström · also sam 1 active job")
    assert found("ivy").startswith("People ivy 0 active jobs")


def test_a_provider_s_limit_binds_what_that_provider_has_below_it(campus, poll, api):
    minutes = {"unit": "GPU-minutes", "accumulates": True, "limit": 6000, "used": 3000}
    campus.quotas = [quota(name, project=name, **minutes) for name in ("cs", "zoology")]
    poll("quotas")
    Budget.objects.create(project="zoology", gpu_hours=50)
    state_project("speech", parent="zoology")
    found = api.get("projects/speech")
    assert [(it["project"], it["kind"]) for it in found["allocations"]] == [("zoology", "budget"), ("cs", "quota")]
    assert found["quota_ids"] == [Quota.objects.get(key="cs").pk]
