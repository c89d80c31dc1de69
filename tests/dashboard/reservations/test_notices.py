import pytest

from dashboard.alerts import notifications
from fleet.models import Reservation
from tests.dashboard.reservations.helpers import at, made_outside, texts, window
from tests.support.fake_slurm import job
from tests.support.web import words


def test_each_owner_hears_once_of_each_change_and_of_nobody_else(hpc, slurm, poll, api, work, mail, run_worker, browse):
    slurm.jobs += [job(2, user_name="bob", name="secret"), job(3, user_name="carol")]
    poll("jobs")
    reply = api.post("reservations", window(reason="New firmware"))
    run_worker()
    assert mail.messages == []

    pk = work(reply).target_id
    run_worker()
    run_worker()
    [alices], [bobs] = texts(mail, "alice"), texts(mail, "bob")
    assert "Maintenance fix planned" in alices and "New firmware" in alices and f"/reservations/{pk}/" in alices
    assert "1 (train-1) may run until" in alices and "secret" in bobs and "secret" not in alices and "bob" not in alices
    assert "Posted to 2 people. No mail can go to carol" in words(browse("operator").get(f"/reservations/{pk}/"))

    work(api.post(f"reservations/{pk}/move", {"starts_at": at(20).isoformat(), "ends_at": at(22).isoformat()}))
    run_worker()
    assert "Before, it was from" in texts(mail, "alice")[1] and "no longer hits" in texts(mail, "alice")[1]
    work(api.post(f"reservations/{pk}/cancel"))
    run_worker()
    run_worker()
    assert [subject.split(":")[0].split()[-1] for subject in mail.subjects("bob")] == ["planned", "moved", "cancelled"]


def test_nothing_is_said_of_one_that_failed(hpc, slurm, api, work, mail, run_worker):
    slurm.overrides["POST slurm/reservation"] = (500, {"errors": [{"error_number": 2016, "error": "nodes are busy"}]})
    assert work(api.post("reservations", window())).state == "failed"
    run_worker()
    assert mail.messages == []


def test_an_announced_one_is_followed_up_when_it_is_deleted_with_scontrol(
    hpc, slurm, poll, api, work, mail, run_worker
):
    work(api.post("reservations", window()))
    run_worker()
    slurm.reservations = []
    poll("nodes")
    run_worker()
    assert len(texts(mail, "alice", "cancelled")) == 1


def test_one_made_outside_is_announced_only_when_changed_here_and_under_privacy(
    hpc, slurm, poll, api, work, mail, run_worker, settings
):
    settings.PRIVATE_JOBS = True
    slurm.reservations = [made_outside("zelda-paper", "gpu01", 1, 2, users="zelda")]
    poll("nodes")
    run_worker()
    assert mail.messages == []
    work(api.post(f"reservations/{Reservation.objects.get().pk}/move", {"ends_at": at(3).isoformat()}))
    run_worker()
    [text] = texts(mail, "alice")
    assert "Reservation moved: hpc" in text and "zelda" not in text


def test_one_that_runs_its_course_ends_quietly(kube, api, mail, run_worker, clock):
    api.post("reservations", window())
    run_worker()
    clock.advance(hours=4)
    run_worker()
    assert [text.split(":")[0] for text in mail.subjects("bob")] == ["Maintenance fix planned"]
    row = Reservation.records.get()
    assert row.ended_at == row.ends_at and not notifications.needs_sender()


@pytest.mark.parametrize(("account", "hit"), [("vision", False), ("nlp", True)])
def test_a_job_in_its_own_reservation_is_not_hit(hpc, slurm, poll, api, settle, mail, account, hit):
    slurm.reservations = [made_outside(nodes="gpu01", start=-1, users="", accounts=account)]
    poll("nodes")
    route, later = f"reservations/{api.items('reservations')[0]['id']}", {"ends_at": at(9).isoformat()}
    assert api.post(f"{route}/preview", later).json()["running_count"] == hit
    api.post(f"{route}/move", later)
    settle()
    assert len(texts(mail, "alice")) == hit
