"""What keeps pages quick at any size. How quick is for benchmarks/pages.py to say."""

import gzip
import html
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.core.cache import cache
from django.db import connection
from django.db.models import F
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from dashboard import pagination, refresh_queue
from dashboard.cli.processes import WEB_THREADS
from dashboard.views import jobs
from dashboard.wall.models import Display
from fleet import capacity
from fleet.models import ChangeCounter, Feed, Machine, Node
from jobs.models import Job
from tests.support.fake_slurm import job, node
from tests.support.readings import card

pytestmark = pytest.mark.usefixtures("provider")

PAGES = ["/", "/jobs/", "/jobs/?state=all&q=train&mine=1", "/jobs/?node=gpu01", "/servers/", "/nodes/?model=a100"]
PAGES += ["/find/", "/search/?q=train", "/quotas/", "/usage/", "/actions/", "/providers/", "/alerts/"]
API_LISTS = ["jobs", "nodes", "gpus", "faults", "free", "actions", "quotas", "providers", "usage", "alerts"]
API_LISTS += ["gpus?health=ok", "gpus?health=unknown"]


def refresh(client, path, version, **headers):
    return client.get(path, headers={"HX-Request": "true", "X-Live-Version": version, **headers})


def test_no_view_asks_more_as_the_fleet_grows(browse, api, slurm, poll, measure, monkeypatch):
    monkeypatch.setattr("dashboard.wall.rendering.REUSE_FACTOR", 0)
    monkeypatch.setattr("dashboard.api.nodes.NODES_AT_FIRST", 2)
    client, wall = browse("operator", "alice"), Display.add("hall")

    def grow(numbers):
        for number in numbers:
            name, owner = f"n{number}", ("alice", f"user{number}")[number % 2]
            slurm.nodes += [node(name, "MIXED", used="gpu:a100:2(IDX:0-1)"), node(f"off{number}", "DOWN")]
            for offset, state in enumerate(("RUNNING", "PENDING", "FAILED"), 1):
                slurm.jobs.append(job(100 * offset + number, state, node=name, user_name=owner))
            slurm.jobs.append(job(400 + number, "COMPLETED"))
        poll()
        for ago in (30, 0):
            cards = [card(0, 0), card(1), card(2, remap_failed=True), card(3)]
            measure({item["name"]: cards for item in slurm.nodes}, ago)
        Job.objects.filter(native_id__in=[str(300 + number) for number in numbers]).update(kind="server")
        for number in numbers:
            assert api.ask(100 + number, "stop").status_code == 202

    def counts():
        own = [f"/jobs/{Job.objects.get(native_id='1').pk}/", f"/nodes/{Node.objects.current().get(name='gpu01').pk}/"]
        found = {}
        for path in [*PAGES, *own, wall, *(f"/api/v1/{name}" for name in API_LISTS)]:
            ChangeCounter.bump("providers")  # so that nothing shared hides a query
            cache.clear()
            with CaptureQueriesContext(connection) as queries:
                assert (api.client if "/api/" in path else client).get(path).status_code == 200
            found[path] = len(queries)
        return found

    grow(range(2))
    few = counts()
    grow(range(2, 10))
    assert {path: (few[path], count) for path, count in counts().items() if count > few[path]} == {}


@pytest.fixture
def long_list(provider, monkeypatch):
    """Longer than is counted, with ties and unknown values in every column that can have them."""
    monkeypatch.setattr(pagination, "COUNT_LIMIT", 3)
    monkeypatch.setattr(jobs, "PAGE_SIZE", 3)
    now = timezone.now()
    Job.objects.bulk_create(
        Job(
            provider=provider,
            native_id=str(number),
            label=str(number),
            state="running" if number % 5 else "failed",
            gpus=(None, 1, 8)[number % 3],
            submitted_at=now - timedelta(hours=number % 4) if number % 2 else None,
            observed_at=now,
        )
        for number in range(10, 26)
    )


def follow(client, address, link):
    """Each page from there on, by one of the pager's links, and the last address."""
    pages = []
    while True:
        response = client.get(f"/jobs/{address}")
        pages.append(response.context["page"])
        if not (found := re.search(rf'id="{link}" class="button" href="([^"]+)"', response.text)):
            return pages, address
        address = html.unescape(found[1])


@pytest.mark.parametrize(
    ("state", "sort"), [("all", "gpus"), ("all", "-submitted"), ("all", "-state"), ("active", "-gpus")]
)
def test_a_long_list_pages_the_same_by_links_and_by_numbers(state, sort, long_list, browse):
    client, column = browse("viewer"), F(jobs.SORTS[sort.removeprefix("-")])
    order = (column.desc(nulls_last=True), "-pk") if "-" in sort else (column.asc(nulls_last=True), "pk")
    wanted = list(Job.objects.exclude(state="failed" if state == "active" else "").order_by(*order))
    start = f"?state={state}&sort={sort}"
    pages, last = follow(client, start, "next")
    assert [row for page in pages for row in page.rows] == wanted and "after=" in last
    assert [page.capped for page in pages] == [True] * (len(pages) - 1) + [False] and pages[-1].total == len(wanted)
    assert follow(client, last, "previous")[0] == pages[::-1]
    for number, page in [*enumerate(pages, 1), (99, pages[-1])]:
        assert client.get(f"/jobs/{start}&page={number}").context["page"] == page


def test_a_far_page_outlasts_the_row_that_its_link_names(long_list, browse):
    client = browse("viewer")
    by_number, by_link = (client.get(f"/jobs/?state=all&page=3{more}").context["page"] for more in ("", "&after=99999"))
    assert by_link == by_number


def test_a_refresh_that_is_put_off_keeps_the_age_of_what_it_shows(browse, slurm, poll, monkeypatch):
    client = browse("viewer")
    Feed.objects.update(succeeded_at=timezone.now() - timedelta(seconds=20))
    shown = client.get("/jobs/").context["live"]
    slurm.jobs.append(job(2))
    poll()
    monkeypatch.setattr(refresh_queue, "LONG_WAIT", 1000)
    with refresh_queue.turn(0):
        put_off = refresh(client, "/jobs/", shown["version"])
        assert (put_off.status_code, put_off["X-Live-As-Of"]) == (204, shown["as_of"])
        assert "train-2" in refresh(client, "/jobs/?q=train", "").text  # someone is waiting for a filter
        monkeypatch.setattr(refresh_queue, "LONG_WAIT", 0)
        overdue = refresh(client, "/jobs/", put_off["X-Live-Version"])
    assert "train-2" in overdue.text and overdue["X-Live-As-Of"] > shown["as_of"]


def test_places_in_the_line_go_to_those_who_have_waited(browse, monkeypatch, django_assert_num_queries):
    client = browse("viewer")
    shown, urgent = (client.get(path).context["live"]["version"] for path in ("/jobs/", "/actions/outcome/"))
    with monkeypatch.context() as patch, refresh_queue.turn(0):
        patch.setattr(refresh_queue, "PLACES_OPEN_AFTER", (0, 1000))
        with django_assert_num_queries(0):
            assert refresh(client, "/jobs/", shown)["X-Live-Version"] == shown
        assert refresh(Client(), "/actions/outcome/", urgent).status_code == 401
    monkeypatch.setattr(refresh_queue, "_line", {1, 2})
    assert [refresh_queue.must_wait(waited) for waited in (0, 7, 8)] == [True, True, False]
    assert len(refresh_queue.PLACES_OPEN_AFTER) + 1 < WEB_THREADS


def test_one_who_stands_in_line_gets_the_next_turn(monkeypatch):
    monkeypatch.setattr(refresh_queue, "PATIENCE", 60)

    def stand_in_line():
        with refresh_queue.turn(refresh_queue.PLACES_OPEN_AFTER[1]) as mine:
            return mine

    with ThreadPoolExecutor(1) as pool:
        with refresh_queue.turn(0):
            waiting = pool.submit(stand_in_line)
            while len(refresh_queue._line) < 2 and not waiting.done():
                time.sleep(0.01)
            assert not waiting.done() and refresh_queue.must_wait(refresh_queue.PLACES_OPEN_AFTER[1])
        assert waiting.result()
    assert not refresh_queue.must_wait(0)


def test_gpus_of_unknown_health_are_found_beyond_the_first_nodes(api, slurm, poll, measure, monkeypatch):
    slurm.nodes = [node(name) for name in ("a", "all", "stale", "silent", "short", "unread", "z")]
    poll("nodes")
    well = [card(index, xid=0) for index in range(4)]
    measure({"a": well, "all": well, "stale": well, "silent": [*well[:3], card(3)], "short": well[:3], "z": well})
    Machine.objects.filter(key="stale").update(gpus_until=timezone.now())
    wanted = [gpu for gpu in api.items("gpus") if gpu["health"] == "unknown"]
    assert Counter(gpu["node"] for gpu in wanted) == {"stale": 4, "silent": 1, "short": 1, "unread": 4}
    monkeypatch.setattr("dashboard.api.nodes.NODES_AT_FIRST", 1)
    assert api.items("gpus?health=unknown") == wanted


def test_a_refresh_is_packed_for_a_browser_that_can_unpack_it(browse):
    packed = refresh(browse("viewer"), "/jobs/", "", **{"Accept-Encoding": "gzip, br"})
    assert packed["Content-Encoding"] == "gzip" and b"train-1" in gzip.decompress(packed.content)


def test_a_shared_view_is_shared_within_a_role_and_until_a_change(browse, slurm, poll):
    assert ">Drain<" in browse("operator").get("/nodes/").text
    assert ">Drain<" not in browse("researcher", "alice").get("/nodes/").text
    slurm.nodes.append(node("gpu03"))
    poll("nodes")
    assert "gpu03" in browse("researcher", "bob").get("/nodes/").text


def test_pools_of_alike_nodes_are_those_of_the_nodes_one_by_one(slurm, poll, measure):
    slurm.nodes += [node(f"n{number}", partitions=["gpu", "short"][: 1 + number % 2]) for number in range(6)]
    poll("nodes")
    measure({"n0": [card(0, remap_failed=True), card(1), card(2), card(3)]})
    (pool,) = capacity.fleet_pools(frozenset())
    assert [pool] == capacity.pools(Node.objects.current(), ()) and (pool.free, pool.unavailable) == (29, 1)


def test_rows_escape_what_a_provider_says(browse, slurm, poll):
    markup = '<b x="y">'
    slurm.jobs.append(job(2, name=markup, user_name=markup, account=markup))
    slurm.nodes.append(node("gpu03", "DOWN", reason=markup, partitions=[markup]))
    poll()
    for path in ("/jobs/", "/nodes/"):
        page = browse("operator").get(path).text
        assert "&lt;b x=" in page and "<b x=" not in page
