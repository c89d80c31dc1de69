"""Maintenance planned through the API on each real Slurm, from the request to the owner's notice."""

from dashboard.alerts.evaluation import evaluate
from dashboard.alerts.models import Delivery
from tests.dashboard.reservations.helpers import at, window
from tests.support.tools import wait_for


def test_maintenance_is_planned_moved_and_cancelled(each_lab, add_provider, poll, api, finish, person, settings):
    settings.EMAIL_HOST, alice = "127.0.0.1", person("researcher", "alice")
    alice.email = "alice@example.org"
    alice.save()
    running = each_lab.submit("-t120", "-wgpu01", "--mem=10")
    add_provider(each_lab.both | {"same_usernames": True})
    poll("jobs", "nodes")

    def act(route, body=""):
        action = finish(api.post(route, body))
        assert action.state == "confirmed", action.message
        poll("nodes")
        evaluate(everything=True)
        return action.target_id

    def in_slurm():
        return each_lab.run("env", "SLURM_TIME_FORMAT=%s", "scontrol", "-o", "show", "reservation")

    body, later = window("psu-swap"), at(48)
    assert running in [job["label"] for job in api.post("reservations/preview", body).json()["running"]]
    pk = act("reservations", body)
    try:
        [listed] = [item for item in api.items("reservations") if item["name"] == "psu-swap"]
        assert (listed["id"], listed["nodes"], listed["maintenance"]) == (pk, ["gpu01"], True)
        assert api.post("reservations", body | {"name": "second"}).status_code == 409
        waiting = each_lab.submit("-t600", "-wgpu01", "--mem=10", until="PENDING")
        wait_for(lambda: each_lab.show(waiting)["Reason"].startswith("ReqNodeNotAvail"), "the window to hold the job")

        act(f"reservations/{pk}/move", {"starts_at": later.isoformat(), "ends_at": at(50).isoformat()})
        assert f"ReservationName=psu-swap StartTime={later.timestamp():.0f} " in in_slurm()
        each_lab.wait(waiting, "RUNNING")
    finally:
        act(f"reservations/{pk}/cancel")
    assert "psu-swap" not in in_slurm() and each_lab.show(running)["JobState"] == "RUNNING"
    subjects = Delivery.objects.filter(user=alice, topic="maintenance").order_by("pk").values_list("subject", flat=True)
    assert [subject.split(":")[0].split()[-1] for subject in subjects] == ["planned", "moved", "cancelled"]
