import html
import re
from datetime import timedelta

import pytest

from fleet.providers.base import Ceiling
from jobs.models import Job
from tests.jobs.queue.waiting_fixtures import alice, cluster  # noqa: F401
from tests.support.planned_cluster import hours
from tests.support.projects import make_lead
from tests.support.scripted import batch, quota
from tests.support.web import form_values

# ruff: noqa: F811


def suggested(cluster, api, label="1"):
    cluster.poll()
    return cluster.detail(api, label)["suggestions"]


def texts(cluster, api):
    return [item["text"] for item in suggested(cluster, api)]


def ran(cluster, *minutes, state="succeeded", **fields):
    for each in minutes:
        times = {"submitted_at": hours(-50), "started_at": hours(-48), "ended_at": hours(-48) + timedelta(minutes=each)}
        usual = {"name": "train", "gpus": 4, "time_limit": 720}
        cluster.jobs.append(batch(f"old{len(cluster.jobs)}", state, **times | usual | fields))


def test_shortening_to_fit_before_maintenance_can_be_pressed_once(cluster, alice, browse, work):
    cluster.reserve("firmware", ["a1"], 6, 10)
    cluster.queue("1", "nodes")
    [item] = suggested(cluster, alice)
    assert item["text"] == "Shorten to 5 h 50 min and it can start now."

    client = browse("researcher", "alice")
    address = re.search(r'id="suggestion-1"[^>]*hx-get="([^"]+)"', client.get(cluster.page("1")).content.decode())[1]
    assert "370" in form_values(client.get(html.unescape(address), headers={"HX-Request": "true"})).values()

    assert work(alice.ask("1", item["verb"], item["body"])).state == "confirmed"
    assert cluster.calls[0].params["minutes"] == 370
    cluster.jobs[0].time_limit = 350
    assert suggested(cluster, alice) == []
    assert alice.ask("1", item["verb"], item["body"]).status_code == 409


def test_only_those_who_may_act_get_suggestions(cluster, api_of):
    cluster.reserve("firmware", ["a1"], 6, 10)
    cluster.queue("1", "nodes")
    counts = [len(suggested(cluster, api_of(role))) for role in ("viewer", "researcher", "operator")]
    assert counts == [0, 0, 1]


@pytest.mark.parametrize("doubt", ["features", "quota", "cores"])
def test_a_start_is_not_promised_where_something_else_may_stop_it(cluster, alice, doubt):
    cluster.reserve("firmware", ["a1"], 6, 10)
    cluster.queue("1", "nodes", wait={"constrained": doubt == "features"}, project="vision")
    cluster.quotas = [quota("vision", limit=4, used=int(doubt == "quota"), project="vision")]
    if doubt == "cores":
        cluster.reserve("course", ["a1"], 1, 2, maintenance=False, whole_nodes=False, cores={"a1": 8})
    assert texts(cluster, alice) == ["Shorten to 5 h 50 min and it may start now."]


def test_free_gpus_without_the_memory_that_it_needs_are_no_gap(cluster, alice):
    cluster.node("a1", mem_total_mib=100_000, mem_allocated_mib=90_000)
    cluster.reserve("firmware", ["a1"], 6, 10)
    cluster.queue("1", "nodes", wait={"mem_mib": 50_000})
    assert texts(cluster, alice) == []


def test_the_gap_begins_when_running_jobs_end(cluster, alice):
    cluster.run("busy", "a1", 4, ends=2)
    cluster.reserve("firmware", ["a1"], 6, 10)
    cluster.queue("1", "nodes")
    assert texts(cluster, alice) == ["Shorten to 3 h 50 min and it may still run first, once GPUs come free."]


def test_a_small_job_is_offered_the_gap_before_a_large_one(cluster, alice):
    cluster.run("busy", "a1", 2, ends=3)
    cluster.queue("large", estimated_start=hours(3))
    cluster.queue("1", "priority", gpus=1)
    assert texts(cluster, alice) == [
        "Shorten to 2 h 50 min and it may start now, in a gap before the jobs ahead of it."
    ]


def test_a_window_that_is_minutes_away_leaves_no_gap(cluster, alice):
    cluster.reserve("firmware", ["a1"], 0.1, 10)
    cluster.queue("1", "nodes")
    assert texts(cluster, alice) == []


def test_a_limit_that_earlier_runs_passed_comes_with_a_warning(cluster, alice):
    ran(cluster, 540)
    cluster.reserve("firmware", ["a1"], 6, 10)
    cluster.queue("1", "nodes", name="train")
    assert texts(cluster, alice) == [
        "Shorten to 5 h 50 min and it can start now. Your runs of this name took up to 9 h."
    ]


@pytest.mark.parametrize(
    "other, expected",
    [
        ({}, "Your 4 runs of this name took at most 2 h. Shorten to 2 h 30 min, and it fits into more gaps."),
        ({"state": "failed", "time_limit": 60}, None),  # it timed out
        ({"owner": "bob"}, "Your 3 runs"),
        ({"gpus": 1}, "Your 3 runs"),
        ({"name": "other"}, "Your 3 runs"),
    ],
)
def test_a_limit_far_above_earlier_runs_is_pointed_out(cluster, alice, other, expected):
    ran(cluster, 30, 90, 120)
    ran(cluster, 60, **other)
    cluster.run("busy", "a1", 4)
    cluster.queue("1", name="train")
    assert [text[: len(expected or "")] for text in texts(cluster, alice)] == ([expected] if expected else [])


@pytest.mark.parametrize("project, warning", [("vision", " Its owner's runs of this name took up to 9 h."), ("x", "")])
def test_a_lead_learns_only_of_runs_in_the_project(cluster, person, api_of, settings, project, warning):
    settings.PRIVATE_JOBS = True
    make_lead(person("researcher", "lena"), "vision")
    ran(cluster, 540, project=project)
    cluster.reserve("firmware", ["a1"], 6, 10)
    cluster.queue("1", "nodes", name="train", project="vision")
    assert texts(cluster, api_of("researcher", "lena")) == [f"Shorten to 5 h 50 min and it can start now.{warning}"]


def test_a_job_over_its_partitions_limit_is_offered_that_limit(cluster, alice):
    cluster.ceiling = Ceiling(480, "partition gpu")
    cluster.queue("1", "request", wait={"never": True})
    [item] = suggested(cluster, alice)
    assert (item["text"], item["body"]["minutes"]) == ("Shorten to 8 h, the most that partition gpu allows.", 240)


@pytest.mark.parametrize("held_by, verbs", [("owner", ["unhold"]), ("operator", [])])
def test_an_owner_is_offered_to_lift_only_their_own_hold(cluster, alice, held_by, verbs):
    cluster.queue("1", "held", wait={"held_by": held_by})
    assert [item["verb"] for item in suggested(cluster, alice)] == verbs


def test_other_partitions_models_and_sizes_are_offered_where_they_are_free(cluster, alice, browse):
    cluster.node("s1", partition="short")
    cluster.node("t1", model="t4")
    cluster.node("h1", model="h100")
    cluster.run("busy", "a1", 2)
    cluster.queue("1")
    found = suggested(cluster, alice)
    assert [item["text"] for item in found] == [
        "It can start now with 4 \N{MULTIPLICATION SIGN} A100 in partition short.",
        "It can start now with 4 \N{MULTIPLICATION SIGN} H100 in partition gpu.",
        "With 2 GPUs instead of 4, it can start now. It will then need more time.",
    ]
    assert {item["verb"] for item in found} == {None}
    page = browse("researcher", "alice").get(f"/jobs/{Job.objects.get(label='1').pk}/").content.decode()
    assert "/find/?gpus=2&amp;hours=12&amp;one_node=on" in page


def test_a_place_that_closes_too_soon_is_not_offered(cluster, alice):
    cluster.node("s1", partition="short")
    cluster.reserve("firmware", ["s1"], 6, 10)
    cluster.run("busy", "a1", 4)
    cluster.queue("1")
    assert texts(cluster, alice) == []


def test_a_place_without_the_memory_that_it_needs_is_not_offered(cluster, alice):
    cluster.node("s1", partition="short", mem_total_mib=100_000, mem_allocated_mib=90_000)
    cluster.run("busy", "a1", 4)
    cluster.queue("1", wait={"mem_mib": 50_000})
    assert texts(cluster, alice) == []


def test_another_place_is_not_promised_to_a_job_that_asks_for_features(cluster, alice):
    cluster.run("busy", "a1", 2)
    cluster.queue("1", wait={"constrained": True})
    assert texts(cluster, alice) == ["With 2 GPUs instead of 4, it may start now. It will then need more time."]


def test_the_overview_says_what_holds_my_jobs_and_which_can_never_start(cluster, alice, browse):
    cluster.reserve("firmware", ["a1"], 6, 10)
    cluster.queue("1", "nodes", estimated_start=hours(10))
    cluster.queue("2", "resources", gpus=64)
    cluster.poll()
    page = html.unescape(browse("researcher", "alice").get("/").content.decode())
    assert "Maintenance firmware is in its way" in page and "The scheduler's estimate" in page
    assert page.count("It will wait until it is changed or stopped.") == 1


@pytest.mark.parametrize("limit, ceiling", [(None, None), (12, Ceiling(60, "partition short"))])
def test_a_job_that_cannot_be_shortened_is_told_the_limit_that_would_fit(cluster, alice, limit, ceiling):
    cluster.ceiling = ceiling
    ran(cluster, 540)
    cluster.reserve("firmware", ["a1"], 6, 10)
    cluster.queue("1", "nodes", limit=limit, name="train")
    [item] = suggested(cluster, alice)
    assert item["text"] == "With a time limit of 5 h 50 min, it can start now. Your runs of this name took up to 9 h."
    assert item["verb"] is None


def test_no_limit_is_offered_below_the_least_that_it_asks_for(cluster, alice):
    cluster.reserve("firmware", ["a1"], 6, 10)
    cluster.queue("1", "nodes", wait={"min_minutes": 600})
    assert texts(cluster, alice) == []


def test_short_runs_say_nothing_while_a_longer_one_still_runs(cluster, alice):
    ran(cluster, 2, 2, 2)
    cluster.run("real", "a1", 4, owner="alice", name="train", submitted_at=hours(-10), started_at=hours(-9))
    cluster.queue("1", name="train")
    assert texts(cluster, alice) == []


def test_trials_with_a_lower_limit_come_with_a_warning(cluster, alice):
    ran(cluster, 2, 2, 2, time_limit=10)
    cluster.run("busy", "a1", 4)
    cluster.queue("1", name="train")
    [text] = texts(cluster, alice)
    assert text.endswith("They asked for less time than this one, which may have more to do.")
