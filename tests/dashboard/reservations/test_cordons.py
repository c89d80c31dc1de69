"""Cordoning ahead of a window on the Kubernetes stand-in."""

import pytest

from dashboard.alerts.models import format_time
from dashboard.ops.backup.restore import make_safe_to_run
from dashboard.reservations import cordons
from dashboard.reservations.templatetags.reservations import asked_for
from fleet.actions import engine
from fleet.models import Action, Provider
from tests.dashboard.reservations.helpers import at, texts, window
from tests.support.web import press, words


@pytest.fixture
def planned(kube, api, clock, mail):
    """The window is from two to four hours from now, and its nodes are cordoned an hour ahead."""
    reply = api.post("reservations", window(nodes=["k2", "k3"], start=2, end=4, cordon_minutes=60, reason="PSU"))
    assert (reply.status_code, reply.json()["state"]) == (202, "confirmed")
    return reply.json()["target_id"]


def test_nodes_are_cordoned_once_and_never_resumed(planned, kube, clock, settle, browse, mail, poll):
    operator = browse("operator")
    clock.advance(minutes=58)
    settle()
    assert kube.writes == []
    clock.advance(minutes=2)
    settle()
    assert kube.cordoned() == ["k2", "k3"]
    drain = Action.objects.filter(verb="drain").first()
    assert (drain.actor, drain.reason, drain.state) == ("Maintenance plan", "Maintenance fix: PSU", "confirmed")

    assert press(operator, "node", kube.provider.nodes.get(name="k2").pk, "resume").state == "confirmed"
    settle()
    clock.advance(hours=4)
    poll("nodes")
    settle()
    settle()
    assert kube.cordoned() == ["k3"] and len(kube.writes) == 3
    [reminder] = texts(mail, "olga", "cordon")
    assert "It is over." in reminder and "resume k3." in reminder
    page = words(operator.get(f"/reservations/{planned}/"))
    assert "Still cordoned by gpudeck: k3" in page and "Resume 1 node" in page


def test_a_node_that_someone_else_drained_is_left_alone(planned, kube, clock, settle, api, work, browse):
    clock.advance(hours=1)
    work(api.ask_node("k2", "drain", {"reason": "Fan"}))
    settle()
    api.post(f"reservations/{planned}/cancel")
    page = words(browse("operator").get(f"/reservations/{planned}/"))
    assert api.node("k2")["reason"] == "Fan" and "1 had been taken out of service already" in page
    assert "Still cordoned by gpudeck: k3 Resume them" in page


def test_nothing_is_cordoned_once_the_window_is_over(planned, kube, clock, settle):
    clock.advance(hours=5)  # gpudeck was down all along
    settle()
    assert kube.writes == [] and not Action.objects.filter(verb="drain").exists()


@pytest.mark.parametrize("change", ["cancel", "move", "end"])
def test_a_cordon_that_waits_for_a_worker_is_dropped_with_its_window(planned, kube, clock, run_worker, api, change):
    clock.advance(minutes=238)
    run_worker()
    if change == "end":
        clock.advance(minutes=3)
    elif change == "cancel":
        api.post(f"reservations/{planned}/cancel")
    else:
        clock.advance(minutes=-150)
        api.post(f"reservations/{planned}/move", {"starts_at": at(9).isoformat(), "ends_at": at(10).isoformat()})
    drains = Action.objects.filter(verb="drain")
    for action in drains:
        engine.advance(action.pk)
    assert list(drains.values_list("state", flat=True)) == ["failed"] * 2 and kube.writes == []


def test_only_a_move_to_a_later_cordon_time_starts_anew(planned, kube, clock, settle, api, work, mail):
    clock.advance(minutes=70)
    settle()
    work(api.ask_node("k2", "resume"))
    api.post(f"reservations/{planned}/move", {"starts_at": at(0.9).isoformat()})
    settle()
    assert kube.cordoned() == ["k3"]
    api.post(f"reservations/{planned}/move", {"starts_at": at(24).isoformat(), "ends_at": at(25).isoformat()})
    settle()
    assert "It has moved to" in texts(mail, "olga", "cordon")[0]
    clock.advance(hours=23)
    settle()
    assert kube.cordoned() == ["k2", "k3"]


def test_a_failure_is_shown_and_mailed_once_and_not_repeated(planned, kube, clock, settle, browse, mail):
    kube.denied.add(("patch nodes", "*"))
    clock.advance(hours=1)
    settle()
    kube.denied.clear()
    settle()
    [text] = texts(mail, "olga", "cordon")
    assert "Could not cordon 2 nodes" in text and kube.cordoned() == []
    page = words(browse("operator").get(f"/reservations/{planned}/"))
    assert "Could not cordon k2" in page and "Cordon those that failed" in page


def test_a_window_can_be_cancelled_while_its_provider_is_paused(planned, kube, api):
    Provider.objects.update(settings=kube.provider.settings | {"paused": True})
    assert "paused" in api.post("reservations", window("other", cordon_minutes=0)).json()["detail"]
    assert api.post(f"reservations/{planned}/cancel").json()["state"] == "confirmed"


def test_a_large_window_goes_in_parts(planned, kube, clock, run_worker, settle, monkeypatch):
    monkeypatch.setattr(cordons, "AT_ONCE", 1)
    clock.advance(hours=1)
    run_worker()
    run_worker()
    assert Action.objects.filter(verb="drain").count() == 1
    settle()
    settle()
    assert kube.cordoned() == ["k2", "k3"]


def test_a_restored_backup_cordons_nothing_that_was_due_before_the_restore(planned, kube, clock, settle, mail):
    clock.advance(minutes=90)
    make_safe_to_run({})
    settle()
    assert kube.writes == [] and "k3: A backup was restored" in texts(mail, "olga", "could not cordon 2")[0]


def test_the_action_is_put_in_words(planned):
    action = Action.objects.get()
    start, end = (format_time(at(hours)) for hours in (2, 4))
    assert asked_for(action) == ["k[2-3] for maintenance", f"from {start}", f"until {end}", "cordoned 1 h before"]
