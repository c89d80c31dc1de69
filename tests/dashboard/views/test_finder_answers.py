"""What the finder answers to one person, for one length of time. gpu01 has two A100s free, and gpu02 four."""

import shlex
from datetime import datetime, timedelta

import msgspec
import pytest
from django.utils import timezone

from fleet.models import ChangeCounter, Provider, Reservation
from jobs.models import Job
from jobs.queue.finder import Need, find
from jobs.queue.models import StoredOutlook
from jobs.queue.outlook import Outlook, RequestWaits
from jobs.queue.snapshot import Pool
from jobs.queue.standing import standing_of
from tests.fleet.providers.slurm.records import association, reservation
from tests.support.fake_slurm import boxed, job, node, partition
from tests.support.web import words

HOUR = 3600


def gpus(count, model=""):
    return [{"type": "gres", "name": f"gpu:{model}" if model else "gpu", "count": count}]


def qos(name, wall=None, **per):
    limits = {"tres": {"total": [], "minutes": {"total": []}, "per": per}, "wall_clock": {"per": {"job": boxed(wall)}}}
    return {"name": name, "flags": [], "limits": {"max": limits}}


def booked(start, hours=2, nodes="gpu[01-02]", **fields):
    """It begins so many hours from now, however long the suite has run."""
    begins = int(timezone.now().timestamp() + start * HOUR) + 20
    return reservation(nodes, start_time=boxed(begins), end_time=boxed(begins + hours * HOUR), **fields)


def maintenance(start, **more):
    return booked(start, name="firmware", users="root", flags=["MAINT"], **more)


def answer(place):
    return place["answer"], place["for_minutes"], place["reason"]


@pytest.fixture
def ask(slurm, add_provider, poll, api_of):
    slurm.jobs = [job(1, tres_alloc_str="gres/gpu=2,gres/gpu:a100=2")]
    slurm.qos = [qos("normal")]
    slurm.associations = [association("vision", parent="lab"), association("vision", "alice")]
    add_provider(slurm.settings(same_usernames=True))
    people = {}

    def run(query, name="alice"):
        poll("nodes", "jobs", "quotas")
        if name not in people:
            people[name] = api_of("researcher", name)
        return people[name].items(f"free?{query}")[0]

    return run


@pytest.mark.both_databases
def test_maintenance_leaves_gpus_free_only_until_it_begins(ask, slurm, browse):
    slurm.reservations = [maintenance(6)]
    why = "Maintenance firmware begins in 6 h."
    long, short, unstated = ask("gpus=4&minutes=720"), ask("gpus=4&minutes=300"), ask("gpus=4")
    assert (answer(long), long["fits_now"]) == (("waits", 350, why), False)
    assert datetime.fromisoformat(long["not_before"]) - timezone.now() > timedelta(hours=7, minutes=59)
    assert answer(short) == answer(unstated) == ("free", 350, why)
    line = "sbatch --partition=gpu --account=vision --gpus=a100:4 --time={} job.sh"
    assert [item["snippet"]["text"] for item in (short, unstated)] == [line.format("05:00:00"), line.format("05:50:00")]
    viewer = browse("viewer")
    assert f"Free now, for up to 5 h 50 min {why}" in words(viewer.get("/find/?gpus=4"))
    page = viewer.get("/find/?gpus=4&hours=12")
    assert "Free now only for a shorter job" in words(page) and 'href="?gpus=4&amp;hours=5.83"' in page.text
    assert "Free now in 1 place For 4 GPUs, for 5 h 50 min" in words(viewer.get("/find/?gpus=4&hours=5.83"))


def test_maintenance_that_the_scheduler_does_not_know_would_cut_a_job_short(ask, browse):
    start, why = timezone.now() + timedelta(hours=6, seconds=20), "Maintenance cabling begins in 6 h"
    times = {"starts_at": start, "ends_at": start + timedelta(hours=2)}
    plan = {"name": "cabling", "nodes": ["gpu02"], "maintenance": True, "listed": False}
    Reservation.objects.create(provider=Provider.objects.get(), **plan, **times)
    ChangeCounter.bump("nodes")
    assert answer(ask("gpus=4&minutes=720")) == ("cut_short", 350, f"{why}.")
    assert answer(ask("gpus=4&minutes=300")) == answer(ask("gpus=4")) == ("free", 350, f"{why}.")
    assert "--time=05:50:00" in ask("gpus=4")["snippet"]["text"] and ask("gpus=4")["doubts"] == []
    beside = ask("gpus=2&minutes=720")
    assert (beside["answer"], beside["doubts"]) == ("free", [f"{why} on some of these nodes, so ask for the others."])
    assert "Would be cut short" in words(browse("viewer").get("/find/?gpus=4&hours=12"))


def test_nodes_outside_the_window_serve_longer(ask, slurm):
    slurm.reservations = [maintenance(6, nodes="gpu02")]
    assert answer(ask("gpus=2")) == ("free", 2880, "The time limit of partition gpu is 2 d.")
    assert answer(ask("gpus=3"))[:2] == ("free", 350)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"users": "alice"}, ("waits", "Reservation course begins in 1 h.")),
        ({"flags": ["TIME_FLOAT"]}, ("waits", "Reservation course keeps them from jobs longer than 1 h.")),
        (
            {"cores": {"gpu02": "0-3"}, "nodes": "gpu02", "tres": "cpu=4,gres/gpu=3"},
            ("may_wait", "Reservation course begins in 1 h, and may take these GPUs."),
        ),
        ({"cores": {"gpu02": "0-3"}, "nodes": "gpu02", "tres": "cpu=4,gres/gpu=2"}, ("free", "The time limit")),
        ({"cores": {"gpu02": "0-3"}, "nodes": "gpu02"}, ("free", "The time limit")),
        ({"start": -23, "flags": ["DAILY"]}, ("waits", "Reservation course begins in 1 h.")),
    ],
)
def test_kinds_of_reservation(ask, slurm, fields, expected):
    slurm.reservations = [booked(**{"start": 1, "users": "bob"} | fields)]
    place = ask("gpus=4&minutes=120")
    assert (place["answer"], place["reason"][: len(expected[1])]) == expected


def test_a_private_site_names_only_maintenance(ask, slurm, settings, browse):
    settings.PRIVATE_JOBS = True
    slurm.reservations = [booked(1, name="thesis-of-bob", users="bob")]
    assert ask("minutes=120")["reason"] == "A reservation begins in 1 h."
    assert "thesis" in browse("operator").get("/find/").text and "thesis" not in browse("viewer").get("/find/").text


def test_my_reservation_serves_until_its_end_with_the_account_that_it_admits(ask, slurm):
    slurm.associations += [association("art", parent="root"), association("art", "alice", is_default=True)]
    slurm.reservations = [booked(-1, hours=4, nodes="gpu02", accounts="vision")]
    inside = ask("gpus=4&one_node=true")
    assert answer(inside) == ("free", 170, "Your reservation course ends in 3 h.")
    options = "--account=vision --reservation=course --nodes=1 --gres=gpu:a100:4 --time=02:50:00"
    assert options in inside["snippet"]["text"]
    assert answer(ask("gpus=4&minutes=240")) == ("waits", 170, "Only 2 are free. Your reservation course ends in 3 h.")
    assert (ask("gpus=1")["reservation"], ask("gpus=4", "bob")["answer"]) == ("", "waits")


def test_time_limits_and_another_qos(ask, slurm):
    slurm.qos = [qos("normal", wall=240), qos("long", wall=10_000)]
    refused = ask("minutes=300")
    assert (answer(refused), refused["snippet"]) == (("refused", 240, "The time limit of QOS normal is 4 h."), None)
    slurm.associations[1]["qos"] = ["long", "normal"]
    assert "--qos" not in ask("minutes=240")["snippet"]["text"]
    assert "--qos=long --nodes=1 --gres=gpu:a100:1 --time=1-01:00:00" in ask("minutes=1500")["snippet"]["text"]
    assert ask("minutes=3000")["answer"] == "refused"


@pytest.mark.parametrize(
    ("of_account", "of_qos", "query", "expected"),
    [
        ({"total": gpus(5)}, {}, "gpus=3", ("free", "The time limit of partition gpu is 2 d.")),
        ({"total": gpus(5)}, {}, "gpus=4", ("waits", "GPUs at once, for account vision: 3 of 5 left.")),
        ({"total": gpus(5)}, {}, "gpus=6", ("refused", "GPUs at once, for account vision: the limit is 5.")),
        ({"total": gpus(0, "h100")}, {}, "gpus=6", ("free", "The time limit of partition gpu is 2 d.")),
        ({"each_job": gpus(1)}, {}, "gpus=2", ("refused", "GPUs for one job, for account vision: the limit is 1.")),
        ({"each_job": gpus(1)}, {"job": gpus(2)}, "gpus=2", ("free", "The time limit of partition gpu is 2 d.")),
        ({}, {"user": gpus(3)}, "gpus=2", ("waits", "GPUs at once, for each user in QOS normal: 1 of 3 left.")),
        ({}, {"node": gpus(2)}, "gpus=3&one_node=true", ("refused", "You may use at most 2 GPUs on a node.")),
        (
            {"minutes": gpus(600)},
            {},
            "gpus=2&minutes=301",
            ("refused", "GPU time, for account vision: the limit is 10.0 GPU-hours."),
        ),
    ],
)
def test_my_quotas(ask, slurm, of_account, of_qos, query, expected):
    slurm.associations[0], slurm.qos = association("vision", parent="root", **of_account), [qos("normal", **of_qos)]
    assert answer(ask(query))[::2] == expected


def test_a_qos_that_may_limit_gpu_time_does_not_hide_the_accounts_limit(ask, slurm):
    del slurm.qos[0]["limits"]["max"]["tres"]["minutes"]  # as before Slurm 24.11
    slurm.associations[0] = association("vision", parent="root", minutes=gpus(600))
    place = ask("gpus=2&minutes=301")
    assert place["answer"] == "refused" and "GPU time, for QOS normal: what is left is not known." in place["doubts"]


def test_what_is_not_known_is_said_and_people_do_not_share_a_page(ask, slurm, browse):
    slurm.associations[0] = association("vision", parent="root", total=gpus(2), minutes=gpus(6000))
    assert ask("gpus=1")["doubts"] == ["GPU time, for account vision: what is left is not known."]
    stranger = ask("gpus=1", "zoe")
    assert (stranger["fits_now"], stranger["limits_checked"]) == (True, False)
    alice, zoe = (words(browse("researcher", name).get("/find/")) for name in ("alice", "zoe"))
    assert "0 of 2 left" in alice and "vision" not in zoe and "Your quota and access in hpc are not known" in zoe


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"accounts": {"allowed": "nlp"}}, ("refused", "Partition gpu is closed to your account vision.")),
        ({"accounts": {"deny": "lab"}}, ("refused", "Partition gpu is closed to your account vision.")),
        ({"accounts": {"allowed": "lab"}}, ("free", "The time limit of partition gpu is 2 d.")),
        ({"qos": {"allowed": "high"}}, ("refused", "Partition gpu is closed to your QOS normal.")),
        ({"maximums": {"nodes": boxed(1)}}, ("refused", "Partition gpu gives a job at most 1 node.")),
    ],
)
def test_my_access(ask, slurm, fields, expected):
    slurm.partitions = [partition("gpu", **fields)]
    assert answer(ask("gpus=5"))[::2] == expected


def test_only_jobs_in_line_compete_and_a_short_job_goes_before_them(ask, slurm, browse):
    idle = ("JobHeldUser", "Dependency", "DependencyNeverSatisfied", "BeginTime")
    slurm.jobs += [job(10 + number, "PENDING", gpus=8, state_reason=why) for number, why in enumerate(idle)]
    assert [ask("gpus=4")[name] for name in ("waiting_jobs", "fits_now")] == [0, True]
    slurm.jobs.append(job(2, "PENDING", gpus=8))
    undated = "These GPUs may be kept for 1 job ahead in line."
    assert answer(ask("gpus=4&minutes=60")) == ("may_wait", None, undated) and undated in ask("gpus=4")["doubts"]
    page = words(browse("viewer").get("/find/?gpus=4"))
    assert "Free, but others wait" in page and "To start now" not in page and "Free now" not in page
    slurm.jobs[-1]["start_time"] = boxed(int(timezone.now().timestamp()) + 2 * HOUR + 20)
    why = "These GPUs may be kept for 1 job ahead in line, expected to start in 2 h."
    assert [answer(ask(f"gpus=4&minutes={n}")) for n in (60, 180)] == [("free", 115, why), ("may_wait", 115, why)]
    rival = Job.objects.get(native_id="2")
    (place,) = find(Need(4, minutes=180), {rival.provider_id}, standing_of({}), instead_of=rival)
    assert (place.fits_now, place.waiting_jobs) == (True, 0)


@pytest.mark.parametrize("reason", ["Priority", "ReqNodeNotAvail"])
def test_a_long_job_in_line_competes_only_for_the_nodes_outside_the_window(ask, slurm, reason):
    slurm.reservations = [maintenance(6, nodes="gpu02")]
    planned = boxed(int(timezone.now().timestamp()) + 2 * HOUR + 20)
    slurm.jobs.append(job(2, "PENDING", gpus=4, limit=720, state_reason=reason, start_time=planned))
    assert answer(ask("gpus=4&minutes=300")) == ("free", 350, "Maintenance firmware begins in 6 h.")
    assert answer(ask("gpus=5&minutes=300"))[:2] == ("may_wait", 115)
    why = "Maintenance firmware begins in 6 h, and the other nodes may be kept for others."
    assert answer(ask("gpus=2&minutes=720")) == ("may_wait", 350, why)


def test_jobs_of_another_partition_collect_the_same_nodes(ask, slurm):
    slurm.nodes[1]["partitions"] = ["gpu", "closed"]
    slurm.partitions.append(partition("closed", state="DRAIN"))
    slurm.jobs.append(job(2, "PENDING", gpus=4, partition="closed"))
    assert [ask("gpus=4&minutes=60")[name] for name in ("answer", "waiting_jobs")] == ["may_wait", 0]


def test_enough_for_those_ahead_too(ask, slurm):
    slurm.jobs.append(job(2, "PENDING", gpus=1))
    assert [ask(f"gpus={count}&minutes=60")["answer"] for count in (2, 3)] == ["free", "may_wait"]


def test_the_forecast_is_never_earlier_than_maintenance_allows(ask, slurm, browse):
    def hours_to_start(place):
        times = (datetime.fromisoformat(place["forecast"][name]) for name in ("start_p50", "start_p90"))
        return [round((at - timezone.now()) / timedelta(hours=1)) for at in times]

    assert ask("gpus=8")["forecast"] is None
    outlook = Outlook(timezone.now(), {}, [], [RequestWaits(Pool("gpu", "a100"), [8], [2880], [[(60, 600)]])])
    text = msgspec.json.encode(outlook).decode()
    StoredOutlook.objects.create(provider=Job.objects.get().provider, made_at=timezone.now(), text=text)
    ChangeCounter.bump("queue")
    place = ask("gpus=8&minutes=720")
    assert hours_to_start(place) == [1, 10]
    slurm.reservations = [maintenance(6)]
    assert [hours_to_start(ask(f"gpus=8&minutes={n}")) for n in (60, 720)] == [[1, 10], [8, 10]]
    assert "Would wait Probably by" in words(browse("viewer").get("/find/?gpus=8"))
    slurm.reservations = [maintenance(6, nodes="gpu02")]
    closed = ask("gpus=4&minutes=720")  # the pool has four free, so its forecast would be "at once"
    assert (closed["forecast"], closed["not_before"]) == (None, None)
    assert datetime.fromisoformat(closed["opens_at"]).timestamp() == slurm.reservations[0]["end_time"]["number"]


def test_the_page_shows_the_best_places_unless_asked_for_all(ask, slurm, browse):
    slurm.nodes[1]["partitions"] = [f"p{number}" for number in range(29)]
    ask("gpus=1")
    viewer = browse("viewer")
    assert [viewer.get(path).text.count('<tr id="place-') for path in ("/find/", "/find/?all=1")] == [25, 30]
    assert words(browse("researcher", "zoe").get("/find/")).count("accounting does not list you") == 1


def test_names_stay_one_word_in_the_line(ask, slurm, browse):
    name = "a;$(b)'<c>"
    slurm.nodes, slurm.partitions = [node("gpu01", partitions=[name])], [partition(name)]
    assert shlex.split(ask("gpus=1")["snippet"]["text"])[1] == f"--partition={name}"
    assert "<c>" not in browse("viewer").get("/find/").text
