"""Reservations bound an extension, by every door. A rerun says what becomes of an extended limit."""

from datetime import datetime

import pytest
from django.test import override_settings

from fleet.models import Action
from fleet.providers.reports import Holding, JobReport, JobState, ReservationReport
from fleet.providers.slurm.reservation_limits import from_stored
from tests.support.fake_slurm import NOW, boxed, job
from tests.support.web import dialog, press, submit, words

END = NOW - 600 + 120 * 60  # of the stand-in's jobs
HOUR = 3600


def reservation(name="course", start=END + HOUR // 2, length=HOUR, flags="", **fields):
    window = {"start_time": boxed(start), "end_time": boxed(start + length)}
    return {"name": name, "node_list": "gpu01", "accounts": "nlp", "flags": flags.split(), **window, **fields}


def cores(reserved):
    return {"core_specializations": [{"node": "gpu01", "core": reserved}]}


@pytest.fixture
def alice(provider, api_of):
    return api_of("researcher", "alice")


OWN = {"name": "ours", "accounts": "vision", "start": NOW - HOUR, "length": 24 * HOUR}
IN_OWN = {"resv_name": "ours"}


@pytest.mark.parametrize("polled", [True, False], ids=["stored", "fresh"])
@pytest.mark.parametrize(
    ("reservations", "fields", "said"),
    [
        (
            [{}],
            {},
            "Reservation course takes gpu01 from 30 min after the job's current end, so at most 30 min can be added",
        ),
        ([{"start": END + 119}], {}, "at most 1 min"),
        ([{"start": END + HOUR}], {}, ""),
        ([{"start": END - 60}], {}, "takes gpu01 by the job's current end, so nothing can be added"),
        ([{"start": END - HOUR}], {}, ""),
        ([{"node_list": "gpu02"}], {}, ""),
        ([{"accounts": "vision"}], {}, ""),
        ([{"accounts": "vision", "flags": "MAINT"}], {}, "Maintenance reservation course"),
        ([{"accounts": "", "groups": "lab"}], {}, "Reservation course"),
        ([{"start": END - HOUR + 600, "length": 60, "flags": "HOURLY"}], {}, "at most 10 min"),
        ([{}, {"name": "fix", "start": END + 600}], {}, "10 min can be added. This would also pass the limit set by"),
        ([OWN | {"length": END - NOW + HOUR + 300}], IN_OWN, "reservation ours, which ends 5 min after"),
        ([OWN | {"length": 2 * HOUR, "flags": "FLEX"}], IN_OWN, ""),
        ([OWN | {"flags": "OVERLAP"}, {}], IN_OWN, ""),
        ([OWN | {"flags": "OVERLAP"}, {"flags": "MAINT"}], IN_OWN, "Maintenance reservation course"),
        ([OWN | {"flags": "MAINT"}, {"flags": "MAINT"}], IN_OWN, ""),
        ([{}], {"state": "PENDING"}, ""),
        ([OWN | {"start": END, "length": 150 * 60}], IN_OWN | {"state": "PENDING"}, "at most 30 min"),
        ([{}], {"state": "SUSPENDED", "pre_sus_time": boxed(600)}, "Reservation course"),
        ([{"start": END + 4 * HOUR}], {"state": "SUSPENDED", "pre_sus_time": boxed(600)}, ""),
    ],
)
def test_adding_an_hour(reservations, fields, said, polled, slurm, poll, alice, work):
    slurm.jobs, slurm.reservations = [job(2, **fields)], [reservation(**given) for given in reservations]
    poll("jobs", *["nodes"] * polled)
    response = alice.ask(2, "extend", {"minutes": 60})
    if not said:
        assert work(response).state == "confirmed"
    elif polled:
        assert response.status_code == 409 and said in response.text
    else:
        assert said in work(response).message
    assert len(slurm.writes) == (not said)


@pytest.mark.parametrize(
    ("given", "outcome"),
    [
        (cores("0-2"), "confirmed"),
        (cores("0,3"), "failed"),
        (cores("0") | {"tres": "cpu=1,gres/gpu=1,gres/gpu:a100=1"}, "failed"),
        (cores("0") | {"tres": "cpu=1,gres/gpu=1,gres/gpu:t4=1"}, "confirmed"),
        ({"core_spec_cnt": 1}, "failed"),
    ],
)
def test_a_reservation_of_some_cores(given, outcome, slurm, poll, alice, work):
    free, held = {"status": ["UNALLOCATED"]}, {"status": ["ALLOCATED"]}
    node = {"name": "gpu01", "sockets": [{"cores": [free, free]}, {"cores": [free, held]}]}
    slurm.jobs[0]["job_resources"] = {"nodes": {"allocation": [node]}}
    slurm.reservations = [reservation(**given)]
    poll()
    action = work(alice.ask(1, "extend", {"minutes": 60}))
    assert (action.state, "takes part of gpu01" in action.message) == (outcome, outcome == "failed")


def test_a_job_ends_with_its_reservation_of_licences(slurm, poll, alice, work):
    slurm.jobs, slurm.reservations = [job(1, **IN_OWN)], [reservation("ours", END - 60, 120, node_list="")]
    poll()
    assert "at most 1 min" in work(alice.ask(1, "extend", {"minutes": 60})).message


@pytest.mark.parametrize(
    ("repeats", "listed", "deadline", "room"),
    [
        ("daily", "2026-03-27T09:00+01:00", "2026-03-29T08:00+02:00", 60),  # the clocks have changed
        ("weekly", "2026-06-01T09:00+02:00", "2026-06-07T09:00+02:00", 1440),
        ("weekday", "2026-06-05T09:00+02:00", "2026-06-06T09:00+02:00", 2880),
        ("weekend", "2026-06-07T09:00+02:00", "2026-06-08T09:00+02:00", 7200),
        ("weekend", "2026-06-06T09:00+02:00", "2026-06-07T09:30+02:00", 0),
    ],
)
def test_the_next_occurrence_of_a_repeating_reservation(repeats, listed, deadline, room):
    start, end = datetime.fromisoformat(listed), datetime.fromisoformat(listed.replace("T09", "T10"))
    booked = ReservationReport("course", start, end, ["gpu01"], False, accounts=["nlp"], repeats=repeats)
    running = JobReport(native_id="1", state=JobState.RUNNING, time_limit=100, holdings=(Holding("gpu01"),))
    running.deadline = datetime.fromisoformat(deadline)
    with override_settings(TIME_ZONE="Europe/Berlin"):
        assert [ceiling.minutes for ceiling in from_stored({}, running, [booked])] == [100 + room]


@pytest.mark.parametrize(("status", "operators"), [(404, "confirmed"), (502, "failed")])
def test_unread_reservations_are_not_taken_for_none(status, operators, slurm, alice, api, work):
    slurm.overrides["GET slurm/reservations"] = (status, b"Unable to find requested URL.")
    assert (work(alice.ask(1, "extend", {"minutes": 5})).state, slurm.writes) == ("failed", [])
    assert work(api.ask(1, "extend", {"minutes": 5})).state == operators


def test_the_dialog_and_the_preview_name_the_reservation(slurm, poll, alice, browse):
    slurm.reservations = [reservation(), reservation("fix", END + 5 * HOUR, flags="MAINT")]
    poll()
    pk, researcher, operator = alice.job(1)["id"], browse("researcher", "alice"), browse("operator")
    said = "Reservation course takes gpu01 from 30 min after the job's current end, so at most 30 min can be added."
    assert alice.items("jobs/preview?verb=extend&job=1")[0]["consequence"] == said
    theirs, operators = (words(dialog(client, "job", pk, "extend")) for client in (researcher, operator))
    assert said in theirs and "Override" not in theirs
    assert said in operators and "Maintenance reservation fix" in operators
    assert submit(operator, "job", pk, "extend", amount=6, unit=60).status_code == 409
    action = press(operator, "job", pk, "extend", amount=6, unit=60, override="on")
    assert action.message == "The time limit is now 8 h. That overrides reservation course, reservation fix."


def test_a_selection_extends_only_the_jobs_that_fit(slurm, poll, alice, browse):
    slurm.jobs, slurm.reservations = [job(1), job(2, node="gpu02")], [reservation()]
    poll()
    client, jobs = browse("researcher", "alice"), [alice.job(1), alice.job(2)]
    opened = dialog(client, "job", "&id=".join(str(item["id"]) for item in jobs), "extend")
    assert "1: reservation course leaves at most 30 min to add" in words(opened)
    targets = [f"{item['id']}:{item['attempt']}" for item in jobs]
    form = {"target": targets, "amount": 1, "unit": 60, "key": opened.context["form"]["key"].value(), "source": "web"}
    assert "Reservation course takes gpu01" in words(client.post("/jobs/act/extend/", form))
    assert [action.target_id for action in Action.objects.all()] == [jobs[1]["id"]]


def test_approving_a_request_into_a_reservation_takes_an_override(slurm, poll, alice, api, browse):
    slurm.reservations = [reservation()]
    poll()
    asked = alice.ask(1, "request_extension", {"minutes": 600, "reason": "A deadline"}).json()["id"]
    page = words(browse("operator").get("/alerts/requests/"))
    assert "Reservation course takes gpu01" in page and "Approve past the limit" in page
    assert api.post(f"extension_requests/{asked}/approve").status_code == 409
    assert api.post(f"extension_requests/{asked}/approve", {"override": True}).status_code == 202


def test_a_rerun_says_what_limit_it_gets(slurm, poll, alice, browse, work):
    def said():
        return words(dialog(browse("researcher", "alice"), "job", alice.job(1)["id"], "rerun"))

    assert "the new run" not in said()
    slurm.associations = [{"account": "vision", "max": {"jobs": {"per": {"wall_clock": boxed(300)}}}}]
    poll()
    assert "keeps its time limit, unless an operator has changed that: the new run then gets 5 h" in said()
    assert work(alice.ask(1, "extend", {"minutes": 30})).state == "confirmed"
    assert "will not stay as it is: the new run gets 5 h, the limit of account vision." in said()


def test_privacy_keeps_the_name_of_anothers_reservation_from_a_researcher(
    slurm, poll, alice, api, browse, work, settings
):
    settings.PRIVATE_JOBS = True
    slurm.jobs, slurm.reservations = [job(1), job(2)], [reservation("bobs_thesis")]
    slurm.reservations.append(reservation("fix", END + 40 * 60, flags="MAINT"))
    poll("jobs")
    said = [work(alice.ask(1, "extend", {"minutes": 60})).message]
    poll("nodes")
    client, first, second = browse("researcher", "alice"), alice.job(1)["id"], alice.job(2)["id"]
    said += [
        alice.ask(1, "extend", {"minutes": 60}).text,
        alice.items("jobs/preview?verb=extend&job=1")[0]["consequence"],
        words(dialog(client, "job", first, "extend")),
        words(dialog(client, "job", f"{first}&id={second}", "extend")),
    ]
    assert all("at most 30 min" in text and "bobs_thesis" not in text for text in said)
    assert "reservation fix" in said[0]
    assert "Reservation bobs_thesis" in api.ask(1, "extend", {"minutes": 60}).text
    # The job's owner reads what came of an operator's action too.
    overridden = work(api.ask(1, "extend", {"minutes": 60, "override": True}))
    assert overridden.message.endswith("That overrides another reservation, reservation fix.")


def test_the_rerun_of_a_leader_says_what_limit_another_part_gets(slurm, poll, alice, work):
    slurm.jobs = [job(500 + part, het_job_id=boxed(500), het_job_offset=boxed(part)) for part in range(3)]
    slurm.associations = [{"account": "vision", "max": {"jobs": {"per": {"wall_clock": boxed(300)}}}}]
    poll()
    assert work(alice.ask(501, "extend", {"minutes": 30})).state == "confirmed"
    said = alice.items("jobs/preview?verb=rerun&job=500")[0]["consequence"]
    assert "Because 500+1 was extended, its time limit will not stay as it is: the new run gets 5 h" in said
    assert "500+2" not in said
