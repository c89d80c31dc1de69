import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from fleet.models import Action, Node
from jobs.models import Job
from tests.support.campus import populate
from tests.support.fake_slurm import job, node, partition

HTMX = {"HX-Request": "true"}
pytestmark = pytest.mark.usefixtures("provider")


@pytest.fixture
def campus(slurm, poll):
    def fill():
        populate(slurm)
        poll()

    return fill


def live_paths():
    details = [f"/jobs/{Job.objects.first().pk}/", f"/nodes/{Node.objects.first().pk}/"]
    return ["/", "/jobs/", "/nodes/", "/actions/", "/providers/", *details]


def refresh(client, path, version):
    return client.get(path, headers={**HTMX, "X-Live-Version": version})


def test_an_unchanged_refresh_sends_no_body_and_asks_no_provider(browse, slurm):
    client = browse("operator")
    slurm.requests.clear()
    for path in live_paths():
        version = client.get(path).context["live"]["version"]
        response = refresh(client, path, version)
        assert (response.status_code, response.content) == (204, b"") and response["X-Live-As-Of"]
    assert slurm.requests == []


def test_a_refresh_has_a_body_only_if_this_view_changed(browse, slurm, poll):
    client = browse("operator")
    versions = {path: client.get(path).context["live"]["version"] for path in ("/jobs/", "/jobs/?owner=alice")}
    slurm.jobs.append(job(2, user_name="bob"))
    poll("jobs")
    changed, same = (refresh(client, path, version) for path, version in versions.items())
    assert "train-2" in changed.text and "<html" not in changed.text
    assert same.status_code == 204


def test_a_lapsed_sign_in_never_lands_in_a_fragment(client):
    response = client.get("/jobs/", headers={**HTMX, "HX-Current-URL": "http://testserver/jobs/?q=a"})
    assert (response.status_code, response.content) == (401, b"")
    assert response["HX-Redirect"] == "/accounts/login/?next=/jobs/%3Fq%3Da"


def test_queries_do_not_grow_with_the_rows(browse, api, campus, work):
    client = browse("operator", "alice")

    def counts():
        found = []
        for path in [*live_paths()[:5], "/api/v1/jobs", "/api/v1/nodes", "/api/v1/actions"]:
            with CaptureQueriesContext(connection) as queries:
                assert (api.client if "api" in path else client).get(path).status_code == 200
            found.append(len(queries))
        return found

    work(api.ask(1, "extend", {"minutes": 1}))
    few = counts()
    campus()
    for number in range(48_210, 48_215):
        api.ask(number, "stop")
    assert all(after <= before + 1 for before, after in zip(few, counts(), strict=True))  # one for reservations


def test_free_gpus_by_model_and_partition(slurm, poll, browse):
    slurm.partitions = [partition("gpu"), partition("short"), partition("closed", state="DOWN")]
    slurm.nodes = [
        node("a", "MIXED", used="gpu:a100:1(IDX:0)", partitions=["gpu", "short"]),
        node("b", partitions=["gpu", "closed"]),
        node("c", "IDLE+DRAIN"),
        node("d", gres="gpu:h100:8,gpu:a100:1", used="gpu:0"),
    ]
    poll("nodes")
    a100, h100 = browse("viewer").get("/").context["pools"]
    assert [(pool.model, pool.free, pool.most_on_one_node, pool.total) for pool in (a100, h100)] == [
        ("a100", 8, 4, 13),
        ("h100", 8, 8, 8),
    ]
    assert {part.partition: part.free for part in a100.partitions.values()} == {"gpu": 8, "short": 3, "closed": 0}


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("", "123"),
        ("state=all", "1234"),
        ("state=ended", "4"),
        ("state=queued", "3"),
        ("q=LLAMA+bob", "2"),
        ("q=gpu02", "2"),
        ("q=3", "3"),
        ("mine=1&state=all", "134"),
        ("gpu=1", "12"),
        ("node=gpu01&state=all", "14"),
        ("provider=other", ""),
    ],
)
def test_pages_and_api_share_their_filters(query, wanted, slurm, poll, browse, api_of):
    slurm.jobs += [job(2, name="llama", user_name="bob", node="gpu02"), job(3, "PENDING", gpus=0), job(4, "FAILED")]
    poll("jobs")
    shown = browse("researcher", "alice").get(f"/jobs/?{query}").context["page"].rows
    assert "".join(sorted(item.native_id for item in shown)) == wanted
    listed = api_of("researcher", "alice").items(f"jobs?state=active&{query}")
    assert "".join(sorted(item["native_id"] for item in listed)) == wanted


def test_sorting_and_paging(campus, browse):
    campus()
    client = browse("viewer")
    pages = [client.get(f"/jobs/?state=all&sort=-gpus&page={number}").context["page"] for number in (1, 2)]
    rows = [item for page in pages for item in page.rows]
    assert len({item.pk for item in rows}) == Job.objects.count() > 50
    assert [item.gpus for item in rows] == sorted((item.gpus for item in rows), reverse=True)
    assert client.get("/jobs/?state=all&page=999").context["page"].number == 2


def test_the_api_pages_through_everything_once(campus, api):
    campus()
    seen, cursor = [], ""
    while cursor is not None:
        reply = api.get(f"jobs?limit=40&cursor={cursor}")
        seen, cursor = seen + [item["id"] for item in reply["items"]], reply["next"]
    assert seen == list(Job.objects.order_by("-pk").values_list("pk", flat=True))


@pytest.mark.parametrize("query", ["limit=0", "limit=1001", "cursor=x", "cursor=" + "9" * 30, "state=flying"])
def test_the_api_names_a_bad_parameter(query, api):
    response = api.client.get(f"/api/v1/jobs?{query}")
    assert response.status_code == 422 and query.partition("=")[0] in response.json()["detail"]


@pytest.mark.parametrize("query", ["page=-1", "page=" + "9" * 40, "sort=password", "state=x", "q=%00", "q=%ff%25"])
def test_odd_addresses_break_no_page(query, browse):
    statuses = {browse("admin").get(f"{path}?{query}").status_code for path in live_paths()}
    assert statuses == {400 if "%00" in query else 200}


def test_the_grid_has_a_cell_for_each_gpu(browse):
    cells = re.findall(r'<i class="gpu (\w+)" title', browse("viewer").get("/nodes/").text)
    assert cells == ["allocated"] * 2 + ["free"] * 6


def test_a_blocked_action_is_shown_disabled_with_its_reason(browse):
    page = browse("researcher", "bob").get("/jobs/").text
    assert page.count('aria-disabled="true" title="Only its owner or an operator') == 3


def fields_of(page):
    fields = {}
    for name, value in re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', page.text):
        fields.setdefault(name, []).append(value)
    return fields


def test_a_selection_is_confirmed_and_a_double_click_acts_once(slurm, poll, browse):
    slurm.jobs += [job(2), job(3, "COMPLETED"), job(4, user_name="bob")]
    poll("jobs")
    client = browse("researcher", "alice")
    dialog = client.get("/jobs/act/extend/", {"id": list(Job.objects.values_list("pk", flat=True))}, headers=HTMX)
    assert all(words in dialog.text for words in ("Extend 2 jobs?", "already ended", "Only its owner"))
    assert not Action.objects.exists()
    for _ in range(2):
        reply = client.post("/jobs/act/extend/", {**fields_of(dialog), "amount": "1.5", "unit": 60}, headers=HTMX)
        assert reply.status_code == 200
    assert list(Action.objects.order_by("target_label").values_list("target_label", "params")) == [
        ("1 train-1", {"minutes": 90}),
        ("2 train-2", {"minutes": 90}),
    ]


def test_rerunning_a_running_job_warns_that_the_run_is_killed(browse):
    assert "current run is killed" in browse("operator").get(f"/jobs/act/rerun/?id={Job.objects.get().pk}").text


def test_django_admin_actions_take_the_same_door_and_the_trail_shows_it(browse):
    client = browse("operator")
    page = client.post("/admin/jobs/job/", {"action": "stop", "_selected_action": [Job.objects.get().pk]})
    assert "Stop job 1 train-1?" in page.text and not Action.objects.exists()
    client.post("/jobs/act/stop/", {**fields_of(page), "reason": "runaway"})
    trail = browse("viewer").get("/actions/").text
    assert all(words in trail for words in ("operator", "through admin", "runaway", "1 train-1", "Requested"))


def test_the_api_browser_loads_nothing_from_elsewhere(browse):
    addresses = re.findall(r'(?:src|href)="([^"]+)"', browse("viewer").get("/api/v1/docs").text)
    assert any("swagger" in address for address in addresses) and all(re.match("#|/(?!/)", item) for item in addresses)
