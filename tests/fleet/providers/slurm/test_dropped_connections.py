"""slurmrestd now and then closes a new connection without reading it."""

import socket
import struct

import pytest

from tests.support.fake_slurm import job
from tests.support.loopback import send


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
    drop_once(slurm, f"GET {route}", drop)
    provider = add_provider(slurm.settings())
    poll()
    assert not slurm.overrides
    assert list(provider.feeds.values_list("error", "notices")) == [("", [])] * 4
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
