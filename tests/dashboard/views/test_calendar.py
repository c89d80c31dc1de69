"""The calendar, as a page and in the API, and what other pages say is coming."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dashboard.calendar_rows import MAX_BARS, PAGE_ROWS
from dashboard.wall.models import Display
from fleet.models import ChangeCounter, Node, Reservation
from jobs.models import Job
from tests.dashboard.pages import OpenPage
from tests.fleet.providers.slurm.records import reservation
from tests.support.fake_slurm import NOW, boxed, job, node
from tests.support.web import words

HOUR = 3600


def window(name, nodes, start, hours=2, **fields):
    times = {"start_time": boxed(NOW + round(start * HOUR)), "end_time": boxed(NOW + round((start + hours) * HOUR))}
    return reservation(nodes, name=name, **times, **fields)


def maintenance(nodes="gpu01", start=1, **fields):
    return window("firmware", nodes, start, flags=["MAINT"], users="root", **fields)


def at(hours):
    return datetime.fromtimestamp(NOW + hours * HOUR, UTC)


def stamp(hours):
    return at(hours).strftime("%Y-%m-%dT%H:%M:%SZ")


@pytest.fixture
def site(slurm, add_provider, poll):
    """Alice's job on gpu01 has under two hours left, Zelda's beside it a day, and Zelda's on gpu02 no deadline."""
    slurm.nodes = [node("gpu01"), node("gpu02"), node("gpu03", "DOWN", gres="gpu:t4:2", used="", reason="<b>fans")]
    zelda = {"user_name": "zelda", "name": "zelda-run"}
    slurm.jobs += [
        job(2, gpus=1, first=2, limit=1450, **zelda),
        job(3, node="gpu02", time_limit={"set": False, "infinite": True}, end_time=boxed(0), **zelda),
        job(4, "PENDING"),
    ]
    added = add_provider(slurm.settings(same_usernames=True, racks={"A2": "gpu[01-02]", "A10": "gpu03"}))
    poll()
    return added


def rows_of(page):
    sections = page.context["drawing"].sections
    return {summary["group"].name: (summary, {row["node"].name: row for row in rows}) for summary, rows in sections}


def hours_at(page, percent):
    axis = page.context["axis"]
    return round((axis.since + (axis.until - axis.since) * percent / 100 - at(0)) / timedelta(hours=1), 1)


@pytest.mark.both_databases
def test_jobs_reach_to_their_deadlines_and_a_rack_sums_up_its_nodes(site, browse):
    page = browse("viewer").get("/calendar/")
    racks = rows_of(page)
    assert list(racks) == ["A2", "A10"]
    summary, nodes = racks["A2"]
    bars = [(bar.hold.label, hours_at(page, sum(bar.stretch)), bar.height) for bar in nodes["gpu01"]["bars"]]
    assert bars == [("2", 24.0, 13), ("1", 1.8, 27)]
    assert [round(sum(bar.stretch)) for bar in nodes["gpu02"]["bars"]] == [100]
    assert (summary["held"], summary["endless"], summary["last_deadline"]) == (5, 2, at(24))
    steps = re.findall(r"V(\d+)H([\d.]+)", summary["outline"])
    assert [level for level, _ in steps] == ["5", "3", "2"] and 24 <= hours_at(page, float(steps[1][1]) / 2) <= 24.4
    for said in ("5 of 8 GPUs held", "Jobs hold 2 GPUs, some with no deadline.", "Out of service: <b>fans."):
        assert said in words(page)
    assert "<b>fans" not in page.text
    assert list(rows_of(browse("viewer").get("/calendar/?group=model"))) == ["A100", "T4"]


def test_a_later_span_has_only_what_lasts_into_it_and_none_is_in_the_past(site, browse):
    get = browse("viewer").get
    later = get(f"/calendar/?span=day&since={stamp(12)}")
    assert [bar.hold.label for bar in rows_of(later)["A2"][1]["gpu01"]["bars"]] == ["2"]
    assert (later.context["earlier"], later.context["later"]) == ("", f"{at(36):%Y-%m-%dT%H:%MZ}")
    assert get("/calendar/?since=2020-01-01").context["at_present"]
    assert "must be a date or time" in words(get("/calendar/?since=soon"))
    assert "reaches 366 days ahead" in words(get("/calendar/?since=2999-12-31"))
    assert "names more than 1,000 nodes" in words(get("/calendar/?q=gpu[1-5000]"))
    assert "No node matches" in words(get("/calendar/?rack=none&span=x&group=y&page=-1&state=z"))


def test_a_repeating_reservation_comes_again_and_a_floating_one_never_begins(site, slurm, poll, browse, api):
    slurm.reservations = [
        window("course", "gpu02", 5, flags=["DAILY"], users="zelda"),
        window("ahead", "gpu01", 1, flags=["TIME_FLOAT"], users="root"),
        maintenance("gpu[01-03]", 200),
    ]
    poll()
    page = browse("viewer").get("/calendar/")
    course = Reservation.objects.get(name="course")
    shapes = page.context["drawing"].shapes
    assert {pk: [hours_at(page, it.x) for it in shape] for pk, shape in shapes.items()} == {course.pk: [5, 29, 53]}
    assert "Reserved: course (1 of 2 nodes)" in page.text and f'href="/reservations/{course.pk}/"' in page.text
    assert [it.row.name for it in page.context["coming"]] == ["course", "firmware", "ahead"]
    assert "never begins" in words(page) and "repeating daily" in words(page)
    assert [it.row.name for it in browse("viewer").get("/calendar/?rack=A10").context["coming"]] == ["firmware"]
    reply = api.get(f"calendar?since={stamp(24)}&until={stamp(72)}")
    assert [[it["starts_at"] for it in found["occurrences"]] for found in reply["reservations"]] == [
        [stamp(29), stamp(53)]
    ]
    assert [item["reservation_ids"] for item in reply["items"]] == [[], [course.pk], []]


def test_other_peoples_work_is_only_load(site, slurm, poll, browse, api_of, settings):
    settings.PRIVATE_JOBS = True
    slurm.reservations = [window("zelda-paper", "gpu01", 1, users="zelda"), window("ours", "gpu02", 1, users="alice")]
    poll()
    alice, api = browse("researcher", "alice"), api_of("researcher", "alice")
    page = alice.get("/calendar/")
    assert "Other people · 1 GPU" in page.text and "train-1" in page.text and "Reserved: ours" in page.text
    assert "5 of 8 GPUs held" in words(page)
    own = [f"/jobs/{Job.objects.get(label='1').pk}/", f"/nodes/{Node.objects.get(name='gpu01').pk}/"]
    for path in ("/calendar/", "/", "/nodes/", *own, Display.add("hall")):
        assert "zelda" not in alice.get(path).text and "eserv" in alice.get(path).text, path
    assert "zelda" not in str([api.get("calendar"), api.get("nodes")])
    held = [(it["label"], it["gpus"], it["deadline"]) for it in api.items("calendar?q=gpu01")[0]["jobs"]]
    assert held[0] == (None, 1, stamp(24)) and held[1][:2] == ("1", 2)
    assert "zelda-paper" in browse("operator").get("/calendar/").text


def test_a_private_reservation_that_is_under_way_names_nobody(site, slurm, poll, browse, api_of, settings):
    settings.PRIVATE_JOBS = True
    slurm.nodes[1] = node("gpu02", "MIXED+RESERVED", reservation="zelda-paper")
    slurm.reservations = [window("zelda-paper", "gpu02", -1, users="zelda")]
    slurm.reservations += [window(f"zelda-{n}", "gpu01", 3 * n, users="zelda") for n in range(1, 5)]
    slurm.reservations += [window("ours", "gpu01", 50, users="alice")]
    poll()
    only = f"/calendar/?reservation={Reservation.objects.get(name='zelda-paper').pk}&span=day"
    for client in (browse("researcher", "alice"), browse("viewer")):
        for path in (only, "/", "/nodes/", f"/nodes/{Node.objects.get(name='gpu02').pk}/", "/search/?q=gpu02"):
            assert "zelda" not in client.get(path).text, path
    assert api_of("researcher", "alice").items("calendar?q=zelda") == []
    assert "Reserved: ours for you" in words(browse("researcher", "alice").get("/"))


def test_a_large_fleet_is_paged_and_asks_no_more_queries(site, slurm, add_provider, poll, browse, api):
    client = browse("operator")

    def queries():
        ChangeCounter.bump("providers")
        with CaptureQueriesContext(connection) as asked:
            client.get(f"/calendar/?open={key}")
            api.get("calendar")
        return len(asked)

    slurm.reservations = [maintenance(), window("first", "gpu03", 30, users="bob")]
    poll()
    key = rows_of(client.get("/calendar/"))["A2"][0]["group"].key
    few = queries()
    slurm.nodes += [node(f"n{number}", gres="gpu:a100:32") for number in range(100)]
    slurm.jobs += [job(100 + number, node="n0", gpus=1, first=number) for number in range(30)]
    slurm.reservations += [window(f"r{number}", f"n{number}", 1, users="bob") for number in range(5)]
    add_provider(slurm.settings(racks={"A2": "gpu01,n[0-99]", "A10": "gpu[02-03]"}))
    poll()
    assert queries() <= few
    closed = client.get("/calendar/")
    assert [len(nodes) for _, nodes in rows_of(closed).values()] == [0, 0]
    assert len(re.search(r'data-ids="([^"]*)"', closed.text)[1].split(",")) == 101
    first, second = (rows_of(client.get(f"/calendar/?open={key}&page={number}")) for number in (1, 9))
    assert (len(first["A2"][1]), len(second["A2"][1]), list(second)) == (PAGE_ROWS - 1, 102 - PAGE_ROWS, ["A2", "A10"])
    assert "22 more nodes of A2 on the next page" in words(client.get(f"/calendar/?open={key}"))
    bars = first["A2"][1]["n0"]["bars"]
    assert (len(bars), sum(bar.hold.gpus for bar in bars)) == (MAX_BARS, 30)
    assert rows_of(client.get(f"/calendar/?rack=A2&shut={key}"))["A2"][1] == {}
    assert "pick" not in browse("researcher").get("/calendar/").text


def test_all_groups_open_or_close_at_once_and_one_can_then_differ(site, browse):
    get = browse("viewer").get
    key = rows_of(get("/calendar/"))["A2"][0]["group"].key
    for query, opened in {"shut=all": [], f"shut=all&open={key}": ["A2"], f"open=all&shut={key}": ["A10"]}.items():
        assert [name for name, (_, nodes) in rows_of(get(f"/calendar/?{query}")).items() if nodes] == opened


def test_gpus_that_no_listed_job_holds_do_not_look_free(site, slurm, poll, browse, api):
    slurm.nodes[0] = node("gpu01", "ALLOCATED", used="gpu:a100:4(IDX:0-3)")
    poll()
    Node.objects.filter(name="gpu03").update(state="up", gpus_allocated=None)
    page = browse("viewer").get("/calendar/")
    summary, nodes = rows_of(page)["A2"]
    assert [(bar.hold.gpus, bar.unlisted) for bar in nodes["gpu01"]["bars"]] == [(1, True), (1, False), (2, False)]
    assert (summary["held"], summary["endless"]) == (6, 3)
    for said in ("Work that is not listed holds 1 GPU.", "What holds its GPUs is not known.", "0+ of 2 GPUs held"):
        assert said in words(page)
    assert "No job runs here" not in words(page)
    assert [item["gpus_unlisted"] for item in api.items("calendar")] == [1, 0, None]


@pytest.mark.both_databases
def test_the_jobs_of_two_providers_of_one_cluster_are_all_drawn_once(site, slurm, add_provider, poll, browse, settings):
    add_provider(slurm.settings(), name="twin")
    poll()
    Job.objects.filter(provider=site, label="2").delete()  # as with a token that sees only some of the jobs
    summary, nodes = rows_of(browse("viewer").get("/calendar/"))["A2"]
    assert ([bar.hold.label for bar in nodes["gpu01"]["bars"]], summary["held"]) == (["2", "1"], 5)
    settings.PRIVATE_JOBS = True
    add_provider(slurm.settings(same_usernames=False))
    add_provider(slurm.settings(same_usernames=True), name="twin")
    (item, *_) = rows_of(browse("researcher", "alice").get("/calendar/?q=gpu01")).values()
    own = Job.objects.get(provider__name="twin", label="1")
    assert [bar.hold.job for bar in item[1]["gpu01"]["bars"]] == [None, own.pk]


def test_jobs_that_run_into_maintenance_are_marked(site, slurm, poll, browse):
    slurm.reservations = [maintenance("gpu[01-02]", 3), window("theirs", "gpu01", 1, users="bob")]
    poll()
    nodes = rows_of(browse("viewer").get("/calendar/"))["A2"][1].values()
    assert {bar.hold.label: bar.cut_short for row in nodes for bar in row["bars"]} == {"1": False, "2": True, "3": True}


@pytest.mark.parametrize(("start", "span"), [(3, "day"), (30, "3days"), (400, "month"), (2400, "week")])
def test_a_reservation_leads_to_its_nodes_and_its_time(site, slurm, poll, browse, start, span):
    slurm.reservations = [maintenance("gpu[02-03]", start)]
    poll()
    client, pk = browse("viewer"), Reservation.objects.get().pk
    overview = client.get("/")
    assert "2 nodes on hpc: gpu[02-03]" in words(overview)
    page = client.get(re.search(r'class="hosts" href="([^"]+)"', overview.text)[1], follow=True)
    assert [name for _, nodes in rows_of(page).values() for name in nodes] == ["gpu02", "gpu03"]
    assert (page.context["span"], list(page.context["drawing"].shapes)) == (span, [pk])
    assert "over, or was cancelled" in words(client.get(f"/calendar/?reservation={pk + 1}"))


def test_the_api_pages_its_nodes_and_refuses_a_bad_span(site, api):
    first = api.get("calendar?limit=2")
    rest = api.get(f"calendar?limit=2&cursor={first['next']}")
    nodes = [(it["name"], it["rack"], it["out_of_service"], len(it["jobs"])) for it in first["items"] + rest["items"]]
    assert nodes == [("gpu01", "A2", False, 2), ("gpu02", "A2", False, 1), ("gpu03", "A10", True, 0)]
    assert rest["next"] is None
    refused = {"since=x": "must be a date", "until=2020-01-01": "in the future", "until=2999-01-01": "31 days at most"}
    for query, why in refused.items():
        reply = api.client.get(f"/api/v1/calendar?{query}")
        assert reply.status_code == 422 and why in reply.json()["detail"]


def test_nodes_are_found_by_their_rack(site, browse, api):
    for query in ("rack=A2", "q=a2", "q=Rack+A2"):
        assert [item["name"] for item in api.items(f"nodes?{query}")] == ["gpu01", "gpu02"]
    listed = browse("operator").get("/nodes/?rack=A10")
    assert '<option value="A10" selected>' in listed.text and "gpu03 rack A10" in words(listed)
    assert "Plan maintenance" in listed.text and "Plan maintenance" not in browse("researcher").get("/nodes/").text
    gpu03 = Node.objects.get(name="gpu03").pk
    own = browse("operator").get(f"/nodes/{gpu03}/")
    assert "rack A10" in words(own) and f"plan/?id={gpu03}" in own.text
    assert "Plan maintenance" not in browse("researcher").get(f"/nodes/{gpu03}/").text
    assert "Racks A2 2 nodes in hpc A10 1 node in hpc" in words(browse("viewer").get("/search/?q=rack+a"))


@pytest.mark.parametrize(
    ("coming", "said"),
    [
        (maintenance(), "Maintenance begins on gpu01"),
        (maintenance(start=-1), "Maintenance has begun on gpu01"),
        (window("theirs", "gpu01", 1, users="bob"), "A reservation for others begins on gpu01"),
        (maintenance(start=2), ""),
        (maintenance("gpu02"), ""),
        (window("hers", "gpu01", 1, users="alice"), ""),
        (window("perhaps-hers", "gpu01", 1, groups="staff"), ""),
        (window("a-part", "gpu01", 1, users="bob", cores={"gpu01": "0-1"}), ""),
        (window("floating", "gpu01", 1, users="root", flags=["MAINT", "TIME_FLOAT"]), ""),
    ],
)
def test_a_job_is_warned_only_of_what_takes_its_nodes_before_it_ends(site, slurm, poll, browse, coming, said):
    slurm.reservations = [coming]
    poll()
    alice = browse("researcher", "alice")
    page = alice.get(f"/jobs/{Job.objects.get(label='1').pk}/")
    assert said in words(page) and ('id="clash"' in page.text) == bool(said)
    assert ("train-1 runs into" in words(alice.get("/"))) == bool(said)


def test_nodes_the_overview_and_the_wall_show_what_is_coming(site, slurm, poll, browse, api):
    slurm.reservations = [window(f"r{n}", "gpu02", 1 + 3 * n, users="bob") for n in range(5)] + [maintenance(start=30)]
    poll()
    get = browse("viewer").get
    assert "Maintenance in 1 d" in words(get("/nodes/?q=gpu01"))
    assert "Maintenance: firmware" in words(get(f"/nodes/{Node.objects.get(name='gpu01').pk}/"))
    assert [it.row.name for it in get("/").context["bookings"]] == ["r0", "r1", "r2", "firmware"]
    assert re.search(
        rf"Reserved: r0 from .*? 1 node Maintenance: firmware from {at(30):%d %b}", words(get(Display.add("hall")))
    )
    assert [(it["name"], it["starts_at"]) for it in api.node("gpu01")["reservations"]] == [("firmware", stamp(30))]
    assert "this job has no deadline" in words(get(f"/jobs/{Job.objects.get(label='3').pk}/"))


def test_open_pages_follow_a_reservation(site, slurm, poll, browse, cached_pages):
    own = [f"/jobs/{Job.objects.get(label='1').pk}/", f"/nodes/{Node.objects.get(name='gpu01').pk}/"]
    client = browse("researcher", "alice")
    pages = [OpenPage(client, path) for path in ("/", "/calendar/", "/nodes/", *own)]
    for coming in ([maintenance()], [maintenance(start=1.5)], []):
        slurm.reservations = coming
        poll("nodes")
        assert [page.refresh().status_code for page in pages] == [200] * len(pages)
        assert ("runs into maintenance" in pages[0].html) == bool(coming)
