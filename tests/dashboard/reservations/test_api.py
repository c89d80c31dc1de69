"""Making, moving and cancelling through the API, and what is refused."""

from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone

from fleet import reservations
from fleet.actions import engine
from fleet.actions.targets import Refusal
from fleet.models import Action, AuditEntry, Provider, Reservation
from tests.dashboard.reservations.helpers import at, made_outside, stored, window
from tests.fleet.actions.test_engine import together
from tests.support.fake_slurm import NOW, boxed, job, node
from tests.support.readings import card


def test_it_is_real_only_once_slurm_shows_it_and_keeps_its_id(hpc, slurm, api, api_of, work, poll):
    reply = api.post("reservations", window(nodes=["gpu[01-02]"], reason="firmware"))
    pk = reply.json()["target_id"]
    assert (reply.json()["state"], api.items("reservations"), slurm.writes) == ("requested", [], [])
    assert api.get(f"reservations/{pk}")["state"] == "asked for"
    assert api_of("viewer").client.get(f"/api/v1/reservations/{pk}").status_code == 404

    assert work(reply).state == "confirmed"
    poll("nodes")
    [item] = api.items("reservations")
    assert (item["id"], item["nodes"], item["state"]) == (pk, ["gpu01", "gpu02"], "coming")
    assert (item["reason"], item["planned_by"], item["maintenance"]) == ("firmware", "operator", True)

    later = at(4)
    assert work(api.post(f"reservations/{pk}/move", {"ends_at": later.isoformat()})).state == "confirmed"
    assert Reservation.objects.values_list("pk", "ends_at").get() == (pk, later)
    assert work(api.post(f"reservations/{pk}/cancel")).state == "confirmed"
    assert api.items("reservations") == slurm.reservations == []
    assert [item["state"] for item in api.items("reservations?ended=true")] == ["cancelled"]
    assert api.post(f"reservations/{pk}/cancel").json() == {"detail": "It is over."}
    verbs = AuditEntry.objects.filter(target_type="reservation").order_by("pk").values_list("verb", flat=True)
    assert list(verbs) == ["reserve", "move_reservation", "cancel_reservation"] and len(slurm.writes) == 3


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"start": 3, "end": 1}, 422, "at least a minute after the start"),
        ({"start": -2}, 422, "is in the past"),
        ({"end": 24 * 400}, 422, "at most 364 days"),
        ({"ends_at": "9999-12-31T23:59:59-12:00"}, 422, "year 9999"),
        ({"ends_at": "soon"}, 422, "ends_at"),
        ({"nodes": ["gpu[01-03]"]}, 422, "Unknown node: gpu03."),
        ({"nodes": ["gpu[1-"]}, 422, "unbalanced brackets"),
        ({"nodes": ["gpu[1-999999999]"]}, 422, "more than 10,000"),
        ({"nodes": []}, 422, "at least one node"),
        ({"racks": ["Z9"]}, 422, "Unknown rack: Z9."),
        ({"provider": "other"}, 422, "no provider 'other'"),
        ({"name": "two words"}, 422, "letters, digits"),
        ({"name": "a\0b"}, 422, "letters, digits"),
        ({"name": "COURSE"}, 409, "called COURSE already"),
        ({"nodes": ["gpu02"], "end": 6}, 409, "overlap course, which takes gpu02 from"),
        ({"nodes": ["gpu02"], "start": 29, "end": 30}, 409, "overlap course"),  # its next repeat
        ({"maintenance": False}, 422, "Name the projects or users"),
        ({"projects": ["a b"]}, 422, "cannot be the name of a project"),
        ({"cordon_minutes": 60}, 422, "need no cordon"),
        ({"reason": "x" * 501}, 422, "at most 500"),
    ],
)
def test_a_bad_request_changes_nothing(hpc, slurm, poll, api, change, status, words):
    slurm.reservations = [made_outside(flags=["DAILY"])]
    poll("nodes")
    before, reply = stored(), api.post("reservations", window(**change))
    assert reply.status_code == status and words in reply.json()["detail"]
    assert stored() == before and slurm.writes == []


def test_one_may_begin_as_another_ends(hpc, slurm, poll, api, work):
    slurm.reservations = [made_outside()]
    poll("nodes")
    start = Reservation.objects.get().starts_at.isoformat()
    assert work(api.post("reservations", window(nodes=["gpu02"], ends_at=start))).state == "confirmed"


def test_a_time_with_no_offset_is_on_the_sites_clock(settings):
    settings.TIME_ZONE = "Europe/Berlin"
    assert reservations.exact_time(datetime.fromisoformat("2030-03-31 03:00"), "") == datetime(
        2030, 3, 31, 1, tzinfo=UTC
    )
    with pytest.raises(Refusal, match="02:30 on 31 Mar 2030 does not exist in Europe/Berlin"):
        reservations.exact_time(datetime.fromisoformat("2030-03-31 02:30"), "")
    with pytest.raises(Refusal, match="comes twice"):
        reservations.exact_time(datetime.fromisoformat("2030-10-27 02:30"), "")


def test_a_repeated_request_is_sent_once(hpc, slurm, api, work):
    body, key = window(starts_at=None), {"Idempotency-Key": "one"}
    first = api.post("reservations", body, **key)
    assert api.post("reservations", body).json()["id"] == first.json()["id"]
    assert work(first).state == "confirmed"
    assert api.post("reservations", body, **key).json()["id"] == first.json()["id"]
    assert "used for another request" in api.post("reservations", body | {"name": "other"}, **key).json()["detail"]
    assert (Reservation.records.count(), len(slurm.writes)) == (1, 1)


@pytest.mark.django_db(transaction=True)
@pytest.mark.both_databases
def test_of_simultaneous_requests_for_one_node_one_is_taken(provider, person):
    actor, times = person("operator").as_actor(), (at(1), at(2))
    wanted = [reservations.Wanted(provider, f"fix{number}", ["gpu01"], *times, True) for number in range(6)]
    outcomes = together(lambda number: reservations.reserve(actor, wanted[number], source="api"))
    assert sum("It would overlap" in str(outcome) for outcome in outcomes) == 5
    assert Reservation.records.count() == Action.objects.count() == 1


def test_a_move_under_way_holds_its_new_times(hpc, slurm, poll, api):
    slurm.reservations = [made_outside()]
    poll("nodes")
    pk = Reservation.objects.get().pk
    assert api.post(f"reservations/{pk}/move", {"ends_at": at(20).isoformat()}).status_code == 202
    assert "overlap course" in api.post("reservations", window(nodes=["gpu02"], start=10, end=11)).json()["detail"]
    assert "under way" in api.post(f"reservations/{pk}/cancel").json()["detail"]


def test_a_failed_one_never_looks_real_and_frees_its_name(hpc, slurm, api, work):
    refusal = {"errors": [{"error_number": 2016, "error": "Requested nodes are busy"}]}
    slurm.overrides["POST slurm/reservation"] = (500, refusal)
    action = work(api.post("reservations", window(maintenance=False, projects=["vision"])))
    assert action.state == "failed" and api.items("reservations?ended=true") == []
    assert api.get(f"reservations/{action.target_id}")["state"] == "not made"
    slurm.overrides.clear()
    assert work(api.post("reservations", window(maintenance=False, projects=["vision"]))).state == "confirmed"
    assert [item["projects"] for item in api.items("reservations")] == [["vision"]]


def test_a_poll_that_sees_it_first_takes_the_requests_row(hpc, slurm, api, work, poll):
    slurm.obeys = False
    body = window(reason="firmware")
    action = work(api.post("reservations", body))
    assert action.state == "sent" and not Reservation.objects.exists()
    slurm.obeys = True
    slurm.act(*slurm.writes[0])
    poll("nodes")
    engine.advance(action.pk)
    assert Reservation.records.values_list("pk", "reason", "confirmed").get() == (action.target_id, "firmware", True)
    assert Action.objects.get().state == "confirmed"


@pytest.mark.parametrize("polled", [True, False])
def test_a_change_is_bound_to_the_times_that_were_seen(hpc, slurm, poll, api, work, polled):
    slurm.reservations = [made_outside()]
    poll("nodes")
    [seen] = api.items("reservations")
    reply = api.post(f"reservations/{seen['id']}/cancel", {"attempt": seen["attempt"]})
    slurm.reservations = [made_outside(end=9)]
    if polled:
        poll("nodes")
    assert work(reply).state == "failed" and slurm.writes == []


def test_one_that_has_begun_can_only_last_longer(hpc, slurm, poll, api, work):
    slurm.reservations = [made_outside(start=-1)]
    poll("nodes")
    route = f"reservations/{Reservation.objects.get().pk}/move"
    assert "only its end" in api.post(route, {"starts_at": at(1).isoformat()}).json()["detail"]
    assert "cancel it" in api.post(route, {"ends_at": at(1).isoformat()}).json()["detail"]
    assert "times that it has" in api.post(route, {}).json()["detail"]
    assert work(api.post(route, {"ends_at": at(9).isoformat()})).state == "confirmed"


def test_the_provider_follows_from_the_nodes(hpc, kube, measure, api):
    measure({"gpu02": [card(0)]})  # an exporter's view of the same machine

    def answer(**body):
        found = api.post("reservations/preview", window(**body)).json()
        return found.get("provider") or found["detail"]

    assert (answer(nodes=["gpu02"]), answer(nodes=["k2", "gpu01"])) == ("hpc", "k8s")
    assert answer(nodes=["gpu01"]) == "Several providers have such nodes (hpc, k8s). Say which one."
    assert answer(nodes=["gpu01"], provider="hpc") == "hpc"
    assert "Plan for one at a time" in answer(nodes=["gpu02", "k2"])
    assert "Only maintenance can be planned" in answer(nodes=["k2"], maintenance=False, projects=["vision"])


def test_the_preview_names_what_would_be_hit(hpc, slurm, poll, api):
    def waiting(number, hours, **more):
        return job(number, "PENDING", time_limit=boxed(hours * 60), **more)

    slurm.nodes.append(node("big01", gres="gpu:h100:8", used="gpu:h100:0(IDX:N/A)"))
    slurm.jobs += [
        job(2, user_name="bob", end_time=boxed(NOW + 600)),
        job(3, user_name="bob", nodes="big01"),
        waiting(4, 12),
        waiting(5, 12, tres_req_str="gres/gpu=2,gres/gpu:a100=2"),
        waiting(6, 12, tres_req_str="gres/gpu=2,gres/gpu:h100=2"),
        waiting(7, 12, state_reason="JobHeldUser", priority=boxed(0)),
        job(8, "PENDING", time_limit=boxed(5)),
    ]
    poll()
    Provider.objects.update(settings=hpc.settings | {"racks": "A1: gpu[01-02]"})
    start = timezone.now() + timedelta(minutes=30)
    times = {"starts_at": start.isoformat(), "ends_at": (start + timedelta(hours=3)).isoformat()}
    before, seen = stored(), api.post("reservations/preview", window(nodes=[], racks=["A1"], **times)).json()
    assert (seen["nodes"], seen["gpus"], seen["gpu_hours"]) == (["gpu01", "gpu02"], 8, 24)
    assert ([item["label"] for item in seen["running"]], seen["people"]) == (["1"], ["alice"])
    assert [(item["label"], item["nowhere_else"]) for item in seen["waiting"]] == [("5", True), ("4", False)]
    assert stored() == before


def test_where_slurm_cannot_be_told_it_gives_the_line_to_type(provider, api):
    Provider.objects.update(settings=provider.settings | {"read_only": True})
    seen = api.post("reservations/preview", window()).json()
    assert "read only" in seen["blocked"] and "scontrol create reservation ReservationName=fix" in seen["command"]
    assert api.post("reservations", window()).status_code == 409 and not Reservation.records.exists()


def test_privacy_shows_a_name_only_to_its_own_people(provider, slurm, poll, api_of, settings):
    slurm.reservations = [
        made_outside("zelda-paper", users="zelda"),
        made_outside("shared", "gpu01", users="alice,zelda"),
        made_outside("fix", start=8, end=9, users="zelda", flags=["MAINT"]),
    ]
    poll("nodes")

    def seen(*who):
        return [(item["name"], item["users"]) for item in api_of(*who).items("reservations")]

    everything = seen("viewer")
    settings.PRIVATE_JOBS = True
    assert seen("operator") == everything and everything[0] == ("zelda-paper", ["zelda"])
    assert seen("researcher", "alice") == [(None, []), ("shared", ["alice"]), ("fix", [])]
    assert seen("viewer") == [(None, []), (None, []), ("fix", [])]
