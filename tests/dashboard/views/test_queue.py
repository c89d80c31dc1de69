"""The page of the queue, and its API."""

from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from django.utils import timezone

from fleet.models import ChangeCounter, Reservation
from jobs.queue.models import StoredOutlook
from jobs.queue.outlook import Comparison, Outlook, TrackRecord
from jobs.queue.worker import update_outlook
from tests.fleet.providers.slurm.records import reservation
from tests.support.fake_slurm import NOW, boxed, job, node, partition
from tests.support.projects import make_lead
from tests.support.web import words


def waiting(number, gpus, model="", **fields):
    typed = f",gres/gpu:{model}={gpus}" if model else ""
    return job(number, "PENDING", tres_req_str=f"gres/gpu={gpus}{typed}", **{"priority": boxed(1000 - number)} | fields)


@pytest.fixture
def look(provider, poll):
    def run():
        poll("nodes", "jobs")
        provider.refresh_from_db()
        update_outlook(provider)

    return run


@pytest.fixture
def crowd(slurm, look):
    """gpu01 is in two partitions. Job 3 takes any model, and job 5 is held."""
    slurm.nodes[0]["partitions"] = ["gpu", "debug"]
    slurm.nodes.append(node("gpu03", gres="gpu:h100:2", used=""))
    slurm.partitions.append(partition("debug"))
    slurm.jobs += [
        waiting(2, 8, "a100", user_name="bob", name="secret-of-bob"),
        waiting(3, 2),
        waiting(4, 4, "a100", priority=boxed(5000), user_name="chen"),
        waiting(5, 16, "a100", state_reason="JobHeldUser"),
        waiting(6, 0),
    ]
    window = {"start_time": boxed(NOW + 50_000), "end_time": boxed(NOW + 60_000)}
    slurm.reservations = [reservation(name="thesis-of-bob", users="bob", **window)]
    look()


@pytest.mark.both_databases
def test_each_pool_has_its_line_and_totals_count_once(crowd, api_of):
    (queue,) = api_of("researcher", "alice").items("queue")
    assert (queue["free"], queue["demand"]) == (
        8,
        {"waiting_jobs": 3, "asked_gpus": 14, "unsized_jobs": 0, "held_jobs": 1, "held_gpus": 16},
    )
    assert [
        (pool["partition"], pool["model"], pool["free"], pool["demand"]["asked_gpus"], pool["shared_gpus"])
        for pool in queue["pools"]
    ] == [("gpu", "a100", 6, 14, 2), ("gpu", "h100", 2, 2, 2), ("debug", "a100", 2, 0, 0)]
    first, _, debug = queue["pools"]
    assert [(item["owner"], item["place"]) for item in first["next"]] == [("chen", 1), ("bob", 2), ("alice", 3)]
    assert (first["own"]["name"], debug["own"]) == ("train-3", None)
    (release,) = first["releases"]
    assert release["gpus"] == 2 and 0 <= datetime.fromisoformat(release["at"]).timestamp() - (NOW + 6600) < 60
    assert [(item["name"], item["gpus"]) for item in first["reservations"]] == [("thesis-of-bob", 4)]
    assert (debug["releases"], debug["reservations"]) == (first["releases"], [])


def test_the_page(crowd, browse):
    alice, viewer = browse("researcher", "alice"), browse("viewer")
    page = words(alice.get("/queue/"))
    assert "Your waiting jobs train-3" in page and "Your waiting jobs" not in words(viewer.get("/queue/"))
    assert "hpc 3 jobs wait for 14 GPUs. 8 GPUs are free. 1 job is held." in page
    assert "Free 6 of 8 GPUs Asked for 14 by 3 jobs Also asked for 16 by 1 held job" in page and "8 in 24 h" in page
    assert "not enough history" in page
    alone = words(viewer.get("/queue/?provider=hpc&partition=debug&model=A100"))
    assert "Nobody is in line" in alone and "H100" not in alone
    assert "No pool matches" in words(viewer.get("/queue/?model=none"))


def test_on_a_private_site_others_are_only_load(crowd, settings, browse, api_of):
    settings.PRIVATE_JOBS = True
    assert "secret-of-bob" in browse("operator").get("/queue/").text
    assert "secret-of-bob" in browse("researcher", "bob").get("/queue/").text
    page, api = browse("researcher", "alice").get("/queue/"), api_of("researcher", "alice")
    assert "Someone else's job 8 GPUs" in words(page)
    for text in (page.text, str(api.items("queue"))):
        assert "train-3" in text and "bob" not in text and "chen" not in text
    assert [item["id"] is None for item in api.items("queue")[0]["pools"][0]["next"]] == [True, True, False]


def test_a_lead_sees_who_waits_in_their_project(crowd, slurm, look, provider, settings, person, browse):
    settings.PRIVATE_JOBS = True
    slurm.jobs[1]["account"] = "audio"
    look()
    make_lead(person("researcher", "lena"), "audio", provider)
    page = browse("researcher", "lena").get("/queue/").text
    assert "secret-of-bob" in page and "train-3" not in page and "chen" not in page and "thesis-of-bob" not in page


def test_gpus_of_a_drained_node_do_not_come_free_and_many_deadlines_are_thinned(slurm, look, api):
    busy = {"gres": "gpu:a100:1", "used": "gpu:a100:1(IDX:0)"}
    slurm.nodes = [node(f"n{number}", "MIXED+DRAIN" if number == 1 else "MIXED", **busy) for number in range(1, 201)]
    slurm.jobs = [job(number, gpus=1, node=f"n{number}", limit=60 + number) for number in range(1, 201)]
    look()
    counts = [item["gpus"] for item in api.items("queue")[0]["pools"][0]["releases"]]
    assert counts[:3] == [1, 2, 3] and counts[-1] == 199 and counts == sorted(counts) and len(counts) <= 48


@pytest.mark.parametrize("listed", [True, False], ids=["in Slurm", "only in gpudeck"])
def test_gpus_are_not_free_during_maintenance(provider, slurm, look, api, browse, listed):
    """Job 1 holds two GPUs of gpu01 until after the window there has begun."""
    start, end = (datetime.fromtimestamp(NOW - NOW % 600 + seconds, UTC) for seconds in (6000, 36_000))
    if listed:
        times = {"start_time": boxed(int(start.timestamp())), "end_time": boxed(int(end.timestamp()))}
        slurm.reservations = [reservation("gpu01", users="root", flags=["MAINT"], **times)]
    else:
        plan = {"name": "course", "nodes": ["gpu01"], "maintenance": True, "listed": False}
        Reservation.objects.create(provider=provider, starts_at=start, ends_at=end, **plan)
    look()
    (pool,) = api.items("queue")[0]["pools"]
    later, releases = (
        [(datetime.fromisoformat(item["at"]), item["gpus"]) for item in pool[name]]
        for name in ("free_later", "releases")
    )
    assert (pool["free"], later, releases) == (6, [(start, 4), (end, 8)], [(end, 2)])
    page = words(browse("viewer").get("/queue/"))
    assert "4 in 6 h · 8 in 24 h" in page and "Maintenance course takes 4 GPUs" in page


def test_stale_data_is_not_free_and_an_old_look_is_named(crowd, slurm, poll, api, browse):
    slurm.overrides[".*"] = (500, b"")
    poll("nodes")
    StoredOutlook.objects.update(made_at=timezone.now() - timedelta(hours=2))
    ChangeCounter.bump("queue")
    (queue,) = api.items("queue")
    assert {queue["free"], *(pool["free"] for pool in queue["pools"])} == {None}
    assert "This queue was last looked at 2 h ago" in words(browse("viewer").get("/queue/"))


def test_the_track_record_stands_beside_the_schedulers(crowd, api, browse):
    outlook = msgspec.json.decode(StoredOutlook.objects.get().text, type=Outlook)
    outlook.record = TrackRecord(28, 1200, 0.52, 0.91, 600, Comparison(800, 540, 7200, 0.9, 0.75))
    StoredOutlook.objects.update(text=msgspec.json.encode(outlook).decode())
    ChangeCounter.bump("queue")
    page = words(browse("viewer").get("/queue/"))
    assert "hpc 1,200 52% 91% 10 min 75% ours 90% on those 800 jobs 2 h ours 9 min" in page
    assert api.items("queue")[0]["track_record"]["scheduler"]["scheduler_error_seconds"] == 7200


def test_before_the_first_look(provider, api, browse):
    assert api.items("queue") == [] and "has not looked at the queues yet" in words(browse("viewer").get("/queue/"))
