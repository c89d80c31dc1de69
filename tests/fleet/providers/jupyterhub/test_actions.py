import pytest

from fleet.actions import engine
from jobs.models import Job
from tests.standins.jupyterhub import READ, refusal
from tests.support.web import dialog, press, words


def sent(hub):
    return [(request.method, request.path.removeprefix("/hub/api/users"), request.body) for request in hub.writes]


def look_again(action):
    engine.advance(action.pk)
    action.refresh_from_db()
    return action


def test_stop_and_start_again_through_the_pages(hub, poll, api, browse):
    poll()
    client, pk = browse("operator"), api.job("bob/train")["id"]
    assert press(client, "job", pk, "stop").state == "confirmed"
    assert api.job("bob/train")["state"] == "stopped"
    poll()
    assert "The server starts with the same options (2 GPUs)" in words(dialog(client, "job", pk, "rerun"))
    action = press(client, "job", pk, "rerun")
    assert (action.state, action.verb_label) == ("confirmed", "Start again")
    assert api.job("bob/train")["state"] == "starting"
    assert sent(hub) == [("DELETE", "/bob/servers/train", b""), ("POST", "/bob/servers/train", b"")]


def test_restart_waits_for_a_slow_stop(hub, poll, api, work):
    hub.slow_stop = True
    poll()
    action = work(api.ask("alice/", "rerun"))
    assert (action.state, action.verb_label, api.job("alice/")["state"]) == ("sent", "Restart", "stopping")
    assert api.job("alice/")["actions"] == []
    assert (look_again(action).state, len(hub.writes)) == ("sent", 1)
    hub.alice.end()
    assert look_again(action).state == "confirmed"
    assert sent(hub) == [("DELETE", "/alice/server", b""), ("POST", "/alice/server", b"")]


def test_restart_leaves_alone_a_server_that_its_owner_started_meanwhile(hub, poll, api, work):
    hub.slow_stop = True
    poll()
    action = work(api.ask("alice/", "rerun"))
    hub.alice.end().begin()
    assert (look_again(action).state, len(hub.writes)) == ("failed", 1)
    assert "someone else started it" in action.message


def test_restart_on_a_full_hub_says_that_the_server_is_stopped(hub, poll, api, work):
    poll()
    hub.fault = lambda request: refusal(429) if request.method == "POST" else None
    action = work(api.ask("alice/", "rerun"))
    assert action.state == "failed"
    assert action.message.startswith("The server was stopped, but its start did not go through. The hub has too many")
    assert api.job("alice/")["actions"] == ["rerun"]


def test_a_start_that_fails_at_once_gives_its_reason(hub, poll, api, work):
    hub.bob.end("old reason")
    poll()
    hub.fault = lambda request: request.method == "POST" and hub.bob.begin().end("no room") and refusal(500, "error")
    action = work(api.ask("bob/train", "rerun"))
    assert (action.state, action.message) == ("failed", "The start failed: no room")


@pytest.mark.parametrize("acted", [True, False])
def test_a_start_with_no_answer_is_read_back_and_not_repeated(hub, poll, api, work, acted):
    hub.bob.end()
    poll()
    hub.fault = lambda request: request.method == "POST" and (not acted or hub.bob.begin()) and (504, b"")
    action = look_again(work(api.ask("bob/train", "rerun")))
    assert (action.state, len(hub.writes)) == ("confirmed" if acted else "unknown", 1)


@pytest.mark.parametrize(
    ("verb", "change"),
    [
        ("stop", lambda hub: hub.bob.end().begin().finish()),
        ("rerun", lambda hub: hub.bob.end()),
        ("start again", lambda hub: hub.bob.begin()),
        ("start again", lambda hub: setattr(hub.bob, "pending", "spawn")),
        ("start again", lambda hub: hub.bob.options.update(gpus=8)),
        ("start again", lambda hub: hub.users["bob"].pop("train")),
    ],
)
def test_nothing_is_sent_to_a_server_that_has_changed(hub, poll, api, work, verb, change):
    if verb == "start again":
        hub.bob.end()
    poll()
    change(hub)
    action = work(api.ask("bob/train", "stop" if verb == "stop" else "rerun"))
    assert (action.state, hub.writes) == ("failed", [])
    assert action.message.endswith("Nothing was sent.")


def test_only_a_servers_latest_run_can_be_started_again(hub, poll, api):
    hub.bob.end(hours=5)
    poll()
    hub.bob.begin().end()
    poll()
    pks = Job.objects.filter(owner="bob").order_by("pk").values_list("pk", flat=True)
    assert [api.get(f"jobs/{pk}")["actions"] for pk in pks] == [[], ["rerun"]]


@pytest.mark.parametrize(
    ("scopes", "alice", "bob"),
    [
        ([], [], []),
        (["delete:servers"], ["stop"], ["stop"]),
        (["start:servers"], [], []),
        (["start:servers", "delete:servers!user=bob"], [], ["rerun", "stop"]),
        (["servers!group=vision", "delete:servers!group=vision"], ["rerun", "stop"], []),
        (["delete:servers!server=alice/", "delete:servers!server=bob/"], ["stop"], []),
    ],
)
def test_buttons_follow_the_scopes(hub, poll, api, scopes, alice, bob):
    poll()
    hub.scopes = READ + scopes
    poll()
    assert [sorted(api.job(name)["actions"]) for name in ("alice/", "bob/train")] == [alice, bob]


def test_a_scope_taken_away_since_the_last_poll(hub, poll, api, work):
    poll()
    hub.scopes = READ
    action = work(api.ask("alice/", "stop"))
    assert action.state == "failed"
    assert "delete:servers" in action.message


def test_extend_says_why_not(hub, poll, api):
    poll()
    response = api.ask("alice/", "extend", {"minutes": 60})
    assert response.status_code == 409
    assert "no time limit" in response.content.decode()
