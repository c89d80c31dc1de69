from datetime import datetime

import pytest
from msgspec.structs import replace

from fleet.providers.reports import Dependency, Priorities
from jobs.models import Job
from jobs.queue.outlook import outlook_of
from tests.jobs.queue.waiting_fixtures import alice, cluster  # noqa: F401
from tests.support.planned_cluster import hours
from tests.support.projects import make_lead
from tests.support.scripted import quota
from tests.support.web import words

# ruff: noqa: F811


def blockers(cluster):
    cluster.poll()
    return {job.label: outlook_of(job).blocker for job in Job.objects.filter(state="queued")}


def test_a_job_that_would_run_into_maintenance_names_it(cluster, alice, browse):
    window = cluster.reserve("firmware", ["a1"], 6, 10)
    cluster.queue("long", "nodes")
    cluster.queue("short", "resources", limit=5)
    cluster.poll()

    blocker = cluster.detail(alice, "long")["blocker"]
    assert (blocker["kind"], blocker["name"], blocker["place"]) == ("reservation", "firmware", 1)
    assert datetime.fromisoformat(blocker["not_before"]) == window.ends_at
    assert cluster.detail(alice, "short")["blocker"]["kind"] == "resources"
    client = browse("researcher", "alice")
    assert "With a limit of 12 h, it would run into the maintenance firmware" in words(client.get(cluster.page("long")))
    assert "Maintenance firmware is in its way" in words(client.get("/jobs/"))


def test_it_waits_for_the_last_of_windows_that_leave_no_room_between_them(cluster):
    cluster.reserve("first", ["a1"], 6, 10)
    second = cluster.reserve("second", ["a1"], 20, 24)
    cluster.reserve("third", ["a1"], 40, 44)
    cluster.queue("1", "nodes")
    found = blockers(cluster)["1"]
    assert (found.name, found.not_before) == ("second", second.ends_at)


@pytest.mark.parametrize("fields", [{"repeats": "daily"}, {"floating": True}])
def test_no_start_is_promised_after_a_window_that_always_comes_back(cluster, fields):
    cluster.reserve("nightly", ["a1"], 6, 20, **fields)
    cluster.queue("1", "nodes")
    found = blockers(cluster)["1"]
    assert (found.kind, found.name) == ("reservation", "nightly")
    assert found.not_before is None and found.never


def test_a_window_on_the_only_free_node_is_named_but_sets_no_earliest_start(cluster):
    cluster.node("a2")
    cluster.run("busy", "a2", 4, ends=3)
    cluster.reserve("firmware", ["a1"], 6, 10)
    cluster.queue("1")
    found = blockers(cluster)["1"]
    assert (found.kind, found.name, found.not_before) == ("reservation", "firmware", None)


@pytest.mark.parametrize("nodes, fields", [(["a2"], {}), (["a1"], {"whole_nodes": False, "cores": {"a1": 2}})])
def test_a_reservation_that_leaves_it_room_is_not_blamed(cluster, nodes, fields):
    cluster.node("a2")
    cluster.reserve("other", nodes, 6, 10, **fields)
    cluster.queue("1", wait={"excluded_nodes": ("a2",)})
    assert blockers(cluster)["1"].kind == "resources"


def test_a_job_waits_for_its_own_reservation_to_begin(cluster, browse):
    own = cluster.reserve("paper", ["a1"], 6, 30, maintenance=False, users=["alice"])
    cluster.queue("1", "reservation", wait={"reservation": "paper"})
    assert blockers(cluster)["1"].not_before == own.starts_at
    assert "It runs in the reservation paper , which begins" in words(browse("viewer").get(cluster.page("1")))


def test_under_privacy_another_persons_reservation_has_no_name(cluster, alice, browse, settings):
    settings.PRIVATE_JOBS = True
    cluster.reserve("bobs-thesis", ["a1"], 6, 10, maintenance=False, users=["bob"])
    cluster.queue("1", "nodes")
    cluster.poll()
    client = browse("researcher", "alice")
    seen = [str(cluster.detail(alice, "1")), words(client.get(cluster.page("1"))), words(client.get("/jobs/"))]
    assert all("eservation" in text and "bob" not in text for text in seen)


def test_nodes_that_are_out_of_service_are_named(cluster, alice):
    cluster.node("a1", state="drained")
    cluster.queue("1", "resources")
    cluster.poll()
    blocker = cluster.detail(alice, "1")["blocker"]
    assert (blocker["kind"], blocker["name"], blocker["never"]) == ("nodes", "a1", False)


@pytest.mark.parametrize(
    "gpus, wait, never",
    [
        (8, {"max_nodes": 1}, True),
        (8, {"max_nodes": None}, False),
        (9, {"max_nodes": None}, True),
        (6, {"max_nodes": None, "gpus_per_node": 6}, True),
        (8, {"max_nodes": None, "gpus_per_node": 1}, False),  # pods may share a node
        (3, {"max_nodes": 3, "min_nodes": 3, "gpus_per_node": 1}, True),
    ],
)
def test_a_job_that_is_too_large_can_never_start(cluster, gpus, wait, never):
    cluster.node("a2", state="down")
    cluster.queue("1", gpus=gpus, wait=wait)
    assert blockers(cluster)["1"].never is never


def test_never_is_not_said_while_a_node_is_being_added(cluster):
    cluster.queue("1", gpus=8, wait={"node_coming": True})
    assert blockers(cluster)["1"].kind == "resources"


def test_never_is_not_said_while_some_gpus_are_not_counted(cluster):
    cluster.node("a2", gpus_counted=False)
    cluster.queue("1", gpus=8)
    assert not blockers(cluster)["1"].never


def test_places_count_only_jobs_that_compete_for_the_same_nodes(cluster):
    cluster.node("t1", model="t4")
    cluster.queue("held", "held", wait={"held_by": "owner"})
    cluster.queue("quota1", "quota", waits_on="q")
    cluster.queue("quota2", "quota", waits_on="q")
    cluster.queue("t4", gpu_model="t4")
    cluster.queue("array", gpus=1, tasks=3, gpu_model="A100")
    cluster.queue("any", "priority", gpus=2, gpu_model="")
    cluster.queue("last", "priority")
    cluster.queue("urgent", gpu_model="t4", wait={"priority": 5000})
    cluster.queue("unranked", wait={"priority": None})
    found = blockers(cluster)
    assert {label: item.place for label, item in found.items()} == {
        "held": None,
        "quota1": 1,
        "quota2": 2,
        "urgent": 1,
        "t4": 2,
        "array": 1,
        "any": 6,
        "last": 5,
        "unranked": None,
    }
    assert found["last"].ahead_gpus == 5


def test_it_says_when_enough_gpus_come_free_on_one_node(cluster):
    cluster.node("a2")
    for label, node, ends in [("r1", "a1", 1), ("r2", "a2", 2), ("r3", "a2", 3), ("r4", "a1", None)]:
        cluster.run(label, node, 2, ends)
    cluster.queue("one node")
    cluster.queue("any nodes", wait={"max_nodes": None})
    cluster.queue("all", gpus=8, wait={"max_nodes": None})
    deadlines = {job.native_id: job.deadline for job in cluster.jobs}
    assert [item.free_by for item in blockers(cluster).values()] == [deadlines["r3"], deadlines["r2"], None]


@pytest.mark.parametrize("private, users", [(False, [("bob", 3), ("alice", 1)]), (True, [(None, 3), ("alice", 1)])])
def test_a_quota_is_named_with_those_who_use_it(cluster, alice, browse, settings, private, users):
    settings.PRIVATE_JOBS = private
    cluster.node("a2")
    cluster.quotas = [quota("vision", limit=4, used=4, project="vision")]
    cluster.run("r1", "a1", 3, project="vision")
    cluster.run("r2", "a1", 1, project="vision", owner="alice")
    cluster.run("r3", "a2", 1, project="nlp")
    cluster.queue("1", "quota", gpus=1, waits_on="vision", project="vision")
    cluster.poll()
    blocker = cluster.detail(alice, "1")["blocker"]
    assert (blocker["kind"], blocker["name"]) == ("quota", "GPUs at once of vision")
    assert [(item["owner"], item["gpus"]) for item in blocker["used_by"]] == users
    page = words(browse("researcher", "alice").get(cluster.page("1")))
    assert "4 of 4 GPUs are used" in page and f"{'Other people' if private else 'bob'} 3 GPUs in 1 job" in page


def test_a_lead_sees_who_uses_their_projects_quota(cluster, person, api_of, settings):
    settings.PRIVATE_JOBS = True
    cluster.quotas = [quota("vision", limit=3, used=3, project="vision")]
    cluster.run("r1", "a1", 3, project="vision")
    cluster.queue("1", "quota", gpus=1, waits_on="vision", project="vision")
    cluster.poll()
    make_lead(person("researcher", "lena"), "vision")
    assert [it["owner"] for it in cluster.detail(api_of("researcher", "lena"), "1")["blocker"]["used_by"]] == ["bob"]


def test_the_schedulers_estimate_is_shown_before_the_worker_has_looked(cluster, alice, browse):
    cluster.queue("1", estimated_start=hours(2))
    cluster.poll(look_ahead=False)
    forecast = cluster.detail(alice, "1")["forecast"]
    assert (forecast["source"], forecast["start_p90"]) == ("scheduler", None)
    assert datetime.fromisoformat(forecast["start_p50"]) == cluster.jobs[0].estimated_start
    assert "The scheduler's estimate:" in words(browse("researcher", "alice").get(cluster.page("1")))


@pytest.mark.parametrize("gpus, freed_by", [(1, "r1"), (2, "r2"), (3, "r2"), (4, None)])
def test_it_says_when_the_quota_has_room(cluster, alice, gpus, freed_by):
    cluster.node("a2")
    cluster.quotas = [quota("vision", limit=4, used=4, project="vision")]
    for label, held, ends in [("r2", 2, 3), ("r1", 1, 2), ("endless", 1, None)]:
        cluster.run(label, "a1", held, ends, project="vision")
    cluster.run("another's", "a2", 4, 1, project="nlp")
    cluster.queue("1", "quota", gpus=gpus, waits_on="vision", project="vision")
    cluster.poll()
    found = cluster.detail(alice, "1")["blocker"]["free_by"]
    assert (found and datetime.fromisoformat(found)) == {job.native_id: job.deadline for job in cluster.jobs}.get(
        freed_by
    )


@pytest.mark.parametrize("private", [False, True])
def test_a_dependency_is_linked_where_the_reader_may_see_it(cluster, alice, browse, settings, private):
    settings.PRIVATE_JOBS = private
    cluster.run("7", "a1", 1, name="prepare")
    cluster.queue("8", "dependency", wait={"dependencies": (Dependency("7", "succeeds"),)}, estimated_start=hours(1))
    cluster.poll()
    detail, other = cluster.detail(alice, "8"), Job.objects.get(label="7")
    assert (detail["blocker"]["name"], detail["forecast"]) == ("7", None)
    assert detail["blocker"]["job_ids"] == ([] if private else [other.pk])
    page = browse("researcher", "alice").get(cluster.page("8"))
    assert (f'href="/jobs/{other.pk}/"' in page.content.decode()) is not private and "until it succeeds" in words(page)


def test_a_hold_counts_before_the_worker_has_seen_it(cluster, alice):
    cluster.queue("1", estimated_start=hours(1))
    cluster.poll()
    assert cluster.detail(alice, "1")["forecast"]["source"] == "scheduler"
    cluster.jobs[0].waiting = replace(cluster.jobs[0].waiting, held_by="operator")
    cluster.poll(look_ahead=False)
    detail = cluster.detail(alice, "1")
    assert (detail["blocker"]["kind"], detail["blocker"]["place"], detail["forecast"]) == ("held", None, None)


def test_the_parts_of_its_priority_are_put_in_words(cluster, alice, browse):
    cluster.queue("1", "priority")
    parts, weights = (
        {"age": 120, "fair_share": 4000, "size": 0, "qos": 0},
        {"age": 1000, "fair_share": 10000, "qos": 50},
    )
    cluster.priorities = Priorities(parts={"1": parts}, weights=weights)
    cluster.poll()
    found = [(item["name"], item["points"], item["most"]) for item in cluster.detail(alice, "1")["priority_parts"]]
    assert found == [("fair_share", 4000, 10000), ("age", 120, 1000), ("qos", 0, 50)]
    assert "Time in the queue 120 of 1,000 It grows while" in words(browse("viewer").get(cluster.page("1")))


def test_a_job_that_does_not_wait_has_no_blocker(cluster, alice):
    cluster.run("1", "a1", 1)
    cluster.poll()
    detail = cluster.detail(alice, "1")
    assert (detail["blocker"], detail["forecast"], detail["suggestions"]) == (None, None, [])


def test_more_time_is_not_advised_for_a_job_that_meets_maintenance_first(cluster, browse):
    cluster.run("1", "a1", 4, ends=0.5, owner="alice", started_at=hours(-10), submitted_at=hours(-11))
    cluster.poll()
    client = browse("researcher", "alice")
    assert "is near its time limit" in words(client.get("/"))
    cluster.reserve("firmware", ["a1"], 0.25, 4)
    cluster.poll()
    page = words(client.get("/"))
    assert "runs into maintenance" in page and "Get more time" not in page


def test_a_job_without_gpus_names_the_maintenance_of_its_nodes(cluster, alice):
    cluster.node("c1", "c2", gpus=0, partition="cpu")
    window = cluster.reserve("firmware", ["c1"], 6, 10)
    for label, nodes in [("one", 1), ("both", 2)]:
        cluster.queue(label, "nodes", 0, partition="cpu", gpu_model="", wait={"min_nodes": nodes, "max_nodes": nodes})
    found = blockers(cluster)
    assert (found["both"].name, found["both"].not_before) == ("firmware", window.ends_at)
    assert found["one"].kind == "nodes"
    [item] = cluster.detail(alice, "both")["suggestions"]
    assert item["text"] == "Shorten to 5 h 50 min and it may start now."


def test_a_job_for_several_models_names_the_maintenance(cluster):
    cluster.node("h1", model="h100")
    cluster.reserve("firmware", ["a1"], 6, 10)
    cluster.queue("1", "nodes", gpu_model="a100, t4")
    assert blockers(cluster)["1"].name == "firmware"


@pytest.mark.parametrize("least, never", [(600, False), (700, True)])
def test_a_limit_that_the_scheduler_may_cut_can_fit_between_windows(cluster, least, never):
    cluster.reserve("nightly", ["a1"], 1, 14, repeats="daily")
    cluster.queue("1", "nodes", wait={"min_minutes": least})
    assert blockers(cluster)["1"].never is never


@pytest.mark.parametrize("user, never", [("alice", False), ("bob", True)])
def test_a_magnetic_reservation_does_not_keep_its_own_people_out(cluster, user, never):
    cluster.reserve("nightly", ["a1"], 6, 20, maintenance=False, repeats="daily", magnetic=True, users=[user])
    cluster.queue("1", "nodes")
    found = blockers(cluster)["1"]
    assert (found.never, found.not_before) == (never, None)


@pytest.mark.parametrize("each, never", [(2, False), (6, True)])
def test_a_job_that_starts_in_parts_needs_room_for_only_one(cluster, each, never):
    cluster.queue("1", gpus=3 * each, wait={"in_parts": True, "gpus_per_node": each, "max_nodes": 3})
    assert blockers(cluster)["1"].never is never


@pytest.mark.parametrize("private, name", [(False, " paper"), (True, "")])
def test_its_own_reservation_is_not_said_to_be_in_its_way(cluster, alice, settings, private, name):
    settings.PRIVATE_JOBS = private
    cluster.reserve("paper", ["a1"], 6, 30, maintenance=False, users=["alice"])
    cluster.queue("1", "reservation", wait={"reservation": "paper"})
    cluster.poll()
    blocker = cluster.detail(alice, "1")["blocker"]
    assert (blocker["name"], blocker["text"]) == ("paper", f"Waits for its reservation{name}")


def test_a_job_beyond_its_whole_quota_is_told_the_limit(cluster, alice, browse):
    cluster.quotas = [quota("vision", limit=2, used=0, project="vision")]
    cluster.queue("1", "quota", waits_on="vision", project="vision", wait={"never": True})
    cluster.poll()
    assert cluster.detail(alice, "1")["blocker"]["text"].endswith("It asks for more than the whole quota")
    assert "the limit is 2 GPUs" in words(browse("researcher", "alice").get(cluster.page("1")))


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_window_on_a_node_that_it_names_holds_it_although_others_are_free(cluster, alice, gpus):
    cluster.node("a2")
    window = cluster.reserve("firmware", ["a1"], 6, 10)
    wait = {"required_nodes": ("a1",), "max_nodes": None}
    cluster.queue("1", "nodes", gpus, gpu_model="", wait=wait)
    found = blockers(cluster)["1"]
    assert (found.name, found.not_before) == ("firmware", window.ends_at)
    assert cluster.detail(alice, "1")["suggestions"][0]["text"] == "Shorten to 5 h 50 min and it may start now."
