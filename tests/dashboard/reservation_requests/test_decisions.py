"""Asking and deciding, through the API."""

from datetime import UTC, datetime

import pytest

from dashboard.alerts.models import format_time
from dashboard.reservation_requests import decisions
from dashboard.reservation_requests.models import ReservationRequest
from fleet.actions.targets import Refusal
from fleet.models import Action, Provider, Reservation
from tests.dashboard.reservation_requests.helpers import page_of, stored, wish
from tests.dashboard.reservations.helpers import at, made_outside, texts
from tests.fleet.actions.test_engine import together
from tests.support.fake_slurm import NOW, boxed, job, node


def test_an_approval_reserves_whole_nodes_for_the_asker(ask, alice, api, settle, slurm, mail):
    route = ask(gpus=3)
    settle()
    assert "Reason: A paper is due" in texts(mail, "olga", "alice asks for 3")[0]
    before, seen = stored(), api.post(f"{route}/preview", {}).json()
    assert (seen["nodes"], seen["gpus"], seen["running"], stored()) == (["gpu02"], 4, [], before)
    assert round(seen["gpu_hours"]) == 16

    action = api.post(f"{route}/approve", {}).json()
    assert (action["verb"], alice.get(route)["reservation_id"]) == ("reserve", None)
    settle()
    settle()
    [made], shown = slurm.reservations, alice.get(route)
    assert (made["node_list"], made["users"], made.get("flags")) == ("gpu02", "alice", None)
    assert (shown["state"], shown["decided_by"]) == ("approved", "operator")
    assert (shown["reservation_id"], shown["reservation_name"]) == (action["target_id"], made["name"])
    [told] = texts(mail, "alice")
    assert "Approved: 3" in told and "gpu02 is kept for you" in told and made["name"] in told


def test_one_for_a_project_is_reserved_for_its_account(ask, api, work, slurm):
    work(api.post(f"{ask(project='vision')}/approve", {}))
    assert (slurm.reservations[0]["accounts"], slurm.reservations[0].get("users")) == ("vision", None)


def test_a_bad_request_is_named_and_changes_nothing(alice):
    before = stored()
    for changes, why in [
        ({"gpus": 0}, "1 to 8 GPUs"),
        ({"gpus": 9}, "1 to 8 GPUs"),
        ({"gpus": 10**30}, "1 to 8 GPUs"),
        ({"start": -1}, "The start must be from now"),
        ({"start": 9000, "end": 9001}, "364 days ahead"),
        ({"end": 1}, "from 15 minutes"),
        ({"end": 9000}, "364 days after"),
        ({"ends_at": "9999-01-01T00:00Z"}, "The year 9999"),
        ({"project": "nlp"}, "not in the project nlp"),
        ({"reason": " "}, "Give a reason"),
        ({"reason": "x" * 501}, "at most 500"),
        ({"model": "h100"}, "hpc/gpu/a100"),
    ]:
        reply = alice.post("reservation_requests", wish(**changes))
        assert (reply.status_code, why in reply.json()["detail"]) == (422, True), reply.content
    assert stored() == before


def test_a_bad_approval_is_named_and_changes_nothing(ask, api, slurm, poll):
    slurm.nodes.append(node("gpu03", gres="gpu:t4:2"))
    slurm.reservations = [made_outside(start=6, end=8)]
    poll()
    route = ask(model="A100")
    before = stored()
    for body, status, why in [
        ({"nodes": ["gpu09"]}, 422, "Unknown node on hpc: gpu09"),
        ({"nodes": ["gpu[02-03]"]}, 422, "do not have the GPUs that are asked for: gpu03"),
        ({"starts_at": at(-1).isoformat()}, 422, "is in the past"),
        ({"ends_at": at(0.5).isoformat()}, 422, "The end must be after the start"),
        ({"nodes": ["gpu02"], "ends_at": at(7).isoformat()}, 409, "It would overlap course"),
    ]:
        for verb in ("preview", "approve"):
            reply = api.post(f"{route}/{verb}", body)
            assert (reply.status_code, why in reply.json()["detail"]) == (status, True), reply.content
    assert stored() == before and not slurm.writes


def test_the_fewest_nodes_are_proposed_of_those_that_are_free_by_then(ask, api, slurm, poll):
    slurm.nodes += [node("gpu03", gres="gpu:a100:2"), node("gpu04", "IDLE+DRAIN"), node("gpu05"), node("gpu06")]
    slurm.jobs.append(job(2, node="gpu05", gpus=0, gres_detail=[], tres_req_str="cpu=8", limit=600))
    slurm.reservations = [made_outside(nodes="gpu06", start=4, end=6)]
    poll()
    for gpus, start, nodes in [(1, 1, "3"), (3, 1, "2"), (6, 1, "23"), (10, 3, "123")]:
        seen = api.post(f"{ask(gpus=gpus, start=start)}/preview", {}).json()
        assert seen["nodes"] == [f"gpu0{digit}" for digit in nodes]


def test_too_few_free_gpus_come_with_the_first_start_that_has_enough(ask, api, slurm, poll):
    deadline = NOW - NOW % 60 + 3 * 3600 + 1
    slurm.jobs[0]["end_time"] = boxed(deadline)
    poll()
    route, enough = ask(gpus=8), datetime.fromtimestamp(deadline + 59, UTC)
    refusal = api.post(f"{route}/approve", {}).json()["detail"]
    assert refusal.startswith("Only 4 of") and refusal.endswith(f"Enough are free from {format_time(enough)}.")
    assert api.post(f"{route}/preview", {"starts_at": enough.isoformat()}).json()["gpus"] == 8
    assert "would not help" in api.post(f"{ask(gpus=8, end=2)}/approve", {}).json()["detail"]


def test_a_request_is_decided_once(ask, alice, api, settle, mail):
    declined, withdrawn = ask(), ask(gpus=1)
    assert api.post(f"{declined}/decline", {"note": "Try the cloud"}).json()["state"] == "declined"
    assert alice.post(f"{withdrawn}/withdraw").json()["state"] == "withdrawn"
    before = stored()
    for route, verb in [(declined, "approve"), (declined, "withdraw"), (withdrawn, "preview"), (withdrawn, "decline")]:
        reply = api.post(f"{route}/{verb}", {})
        assert reply.status_code == 409 and "no longer waiting" in reply.json()["detail"]
    assert stored() == before
    settle()
    assert "operator declined it. Try the cloud" in texts(mail, "alice")[0] and not texts(mail, "olga")


@pytest.mark.django_db(transaction=True)
@pytest.mark.both_databases
def test_simultaneous_approvals_make_one_reservation(ask, person):
    ask(start=3)
    request, actors = ReservationRequest.objects.get(), [person("operator", name).as_actor() for name in "abcdef"]
    outcomes = together(lambda number: decisions.approve(actors[number], request, source="api"))
    assert sum(isinstance(outcome, Refusal) for outcome in outcomes) == 5
    assert Reservation.records.count() == Action.objects.count() == 1


def test_a_double_click_asks_once_and_a_day_has_a_limit(alice, monkeypatch):
    monkeypatch.setattr(decisions, "MOST_A_DAY", 1)
    body = wish()
    first, second, other = (alice.post("reservation_requests", body | {"gpus": gpus}) for gpus in (1, 1, 2))
    assert first.json()["id"] == second.json()["id"] and "at most 1 requests" in other.json()["detail"]


def test_only_those_whom_a_cluster_with_reservations_knows_can_ask(alice, hpc):
    Provider.objects.update(settings=hpc.settings | {"same_usernames": False})
    assert "link your user name" in alice.post("reservation_requests", wish()).json()["detail"]


@pytest.mark.parametrize("private", [False, True])
def test_other_people_see_neither_a_request_nor_its_reason(approved, alice, api_of, browse, settings, private):
    settings.PRIVATE_JOBS = private
    bob, his_pages = api_of("researcher", "bob"), browse("researcher", "bob")
    assert bob.items("reservation_requests") == [] and alice.get(approved)["action_id"] is None
    assert bob.client.get(f"/api/v1/{approved}").status_code == 404
    assert bob.post(f"{approved}/withdraw").status_code == his_pages.get(page_of(approved)).status_code == 404
    replies = [str(bob.items(name)) for name in ("reservations", "actions", "audit")]
    pages = ("/actions/", "/requests/gpus/", "/calendar/", f"/reservations/{alice.get(approved)['reservation_id']}/")
    assert not any("A paper is due" in text for text in (*replies, *(his_pages.get(page).text for page in pages)))
    assert ("alice" in "".join(replies)) is not private
