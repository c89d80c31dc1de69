"""slurmrestd: its API versions, its errors, and the connections that it sometimes closes unread."""

import socket
import struct

import pytest

from tests.support.fake_slurm import job
from tests.support.loopback import send


@pytest.mark.parametrize("version", range(37, 46))
def test_the_version_is_discovered_and_decides_the_buttons(version, at_version, api):
    assert at_version(version).facts["api"] == version
    assert ("rerun" in api.job(1)["actions"]) == (version >= 45)
    assert ("drain" in api.node("gpu01")["actions"]) == (version >= 39)
    if version < 45:
        assert "Use scontrol requeue" in api.job(1)["blocked_actions"]["rerun"]


def test_version_36_is_never_used(at_version, api_of):
    at_version(36)
    assert "v0.0.37 to v0.0.45" in api_of("admin").items("providers")[0]["error"]


def test_an_upgrade_of_slurm_is_followed(at_version, slurm, poll, api):
    at_version(40)
    slurm.version, slurm.jobs = 44, [job(1), job(2)]
    poll("jobs")
    assert api.job(2)["state"] == "running"


def test_history_asks_for_requeues_and_true_times(provider, slurm):
    query = next(query for route, query in slurm.requests if route == "GET slurmdb/jobs")
    assert query["show_duplicates"] == query["disable_truncate_usage_time"] == ["true"]


@pytest.mark.parametrize(
    ("verb", "reply"),
    [
        ("stop", {"status": [{"error": {"code": 2002, "string": "Access/permission denied"}}]}),
        ("rerun", {"status": [[{"error_code": 2002, "error": "Access/permission denied"}]]}),
    ],
)
def test_an_error_inside_a_200_fails_the_action(verb, reply, provider, slurm, api, work):
    slurm.overrides["(DELETE|POST) .*"] = (200, {"errors": [], **reply})
    action = work(api.ask(1, verb))
    assert action.state == "failed" and "permission denied" in action.answer


@pytest.mark.parametrize(
    ("accounting", "said"),
    [
        ((200, {"users": []}), "The Slurm controller is not answering."),
        ((200, {"errors": [{"error_number": 1007}]}), "Slurm refused the token"),
        ((404, b""), "Slurm answered 'Unspecified error': either"),
    ],
)
def test_an_unspecified_error_is_explained_by_accounting(accounting, said, at_version, slurm, api_of):
    slurm.overrides["GET slurm/.*"] = (500, {"errors": [{"error_number": -1, "error": "Unspecified error"}]})
    slurm.overrides["GET slurmdb/.*"] = accounting
    at_version(38)
    assert api_of("admin").items("providers")[0]["error"].startswith(said)


@pytest.mark.parametrize("status", [511, 200])
def test_a_refused_token_is_not_an_empty_queue(status, slurm, provider, poll, api, browse):
    slurm.jobs = [job(number) for number in range(1, 6)]
    poll("jobs")
    refusal = {"jobs": [], "errors": [{"error_number": 1007, "error": "Protocol authentication error"}]}
    slurm.overrides["GET slurm/jobs"] = (status, refusal)
    poll("jobs")
    [seen] = api.items("providers")
    assert seen["stale"] and "refused gpudeck's credentials" in seen["error"]
    assert [(item["state"], item["stale"]) for item in api.items("jobs")] == [("running", True)] * 5
    assert "hpc is stale" in browse("viewer").get("/jobs/").text


def hang_up(handler):
    handler.close_connection = True


def reset(handler):
    handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    handler.rfile.close()
    handler.connection.close()


DROPS = pytest.mark.parametrize("drop", [hang_up, reset])


def drop_once(slurm, route, drop):
    def respond(handler):
        del slurm.overrides[route]
        drop(handler)

    slurm.overrides[route] = respond


def times_asked(slurm, route):
    return [asked for asked, _ in slurm.requests].count(route)


@DROPS
@pytest.mark.parametrize("route", ["slurm/ping", "slurm/jobs", "slurm/reservations", "slurmdb/jobs", "slurmdb/qos"])
def test_a_dropped_read_fails_no_poll(route, drop, slurm, add_provider, poll, api):
    slurm.associations = [{"account": "root"}, {"account": "root", "user": "root"}]
    slurm.accounts = [{"name": "root"}]
    drop_once(slurm, f"GET {route}", drop)
    provider = add_provider(slurm.settings())
    poll()
    assert not slurm.overrides
    assert list(provider.feeds.values_list("error", "notices")) == [("", [])] * 5
    assert [found["native_id"] for found in api.items("jobs")] == ["1"]


@pytest.mark.parametrize(
    ("respond", "asked"),
    [(hang_up, 2), (reset, 2), (lambda handler: send(handler, 200, {"jobs": [job(2)]}, {"Content-Length": 9999}), 1)],
    ids=["always hangs up", "always resets", "breaks off within the reply"],
)
def test_a_worse_break_fails_the_poll(respond, asked, slurm, provider, poll, api):
    slurm.requests.clear()
    slurm.overrides["GET slurm/jobs"] = respond
    poll("jobs")
    assert "broke off" in provider.feeds.get(name="jobs").error
    assert times_asked(slurm, "GET slurm/jobs") == asked
    assert [(found["native_id"], found["state"]) for found in api.items("jobs")] == [("1", "running")]


@DROPS
def test_a_dropped_look_at_the_job_fails_no_action(drop, slurm, provider, api, work):
    drop_once(slurm, "GET slurm/job/1", drop)
    assert (work(api.ask(1, "stop")).state, len(slurm.writes), slurm.overrides) == ("confirmed", 1, {})


@DROPS
@pytest.mark.parametrize(("verb", "params"), [("stop", {}), ("extend", {"minutes": 5}), ("rerun", {})])
def test_a_dropped_action_is_not_sent_again(verb, params, drop, slurm, provider, api, work):
    drop_once(slurm, "(POST|DELETE) .*", drop)
    action = work(api.ask(1, verb, params))
    assert (action.state, len(slurm.writes)) == ("unknown", 1) and "not sent again" in action.message
