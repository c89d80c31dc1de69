"""The Prometheus adapter against a stand-in, for what a healthy real server does not do."""

import time
from contextlib import closing

import pytest

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.settings import SettingsError
from tests.fleet.providers.metrics_helpers import (
    prometheus,
)
from tests.standins.prometheus import FakePrometheus


@pytest.fixture
def server():
    with closing(FakePrometheus()) as fake:
        yield fake


def test_the_number_of_queries_does_not_grow(server):
    counts = []
    for nodes in (1, 300):
        server.requests.clear()
        for number in range(nodes):
            server.add(f"gpu{nodes}-{number}")
        assert len(prometheus(server.url).fetch("metrics").readings) == len(server.series)
        counts.append(len(server.requests))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("ahead", [0, 3600, -3600])
def test_readings_carry_their_own_time_whatever_the_servers_clock(server, ahead):
    server.ahead = ahead
    server.add("gpu01", age=100)
    server.add("gpu02", age=-30)
    before = time.time()
    old, early = prometheus(server.url).fetch("metrics").readings
    after = time.time()
    assert before - 101 <= old.at.timestamp() <= after - 99 and before <= early.at.timestamp() <= after


def test_look_back_does_not_pass_as_current(server):
    server.add("gone", age=200)
    server.add("down", age=20)
    server.add("gpu01", age=31, value=99, pod="old", namespace="ml")
    server.add("gpu01", age=1, value=3, pod="new", namespace="ml")
    server.add("gpu01", age=31, value=7, gpu="1")  # only late
    server.add("gpu01", age=200, gpu="2")
    server.down = [{"job": "gpus", "instance": "down:9400"}, {"job": "mysql", "instance": "db:9104"}]
    report = prometheus(server.url).fetch("metrics")
    (reading,) = report.readings
    assert [(gpu.util_pct, gpu.workloads) for gpu in reading.gpus] == [(3, ("ml/new",)), (7, ())]
    assert {failure.source for failure in report.failures} == {"gone:9400", "down:9400"}


def test_a_job_is_remembered_when_all_its_targets_go_down(server):
    server.add("gpu01")
    adapter = prometheus(server.url)
    adapter.fetch("metrics")
    server.series, server.down = [], [{"job": "gpus", "instance": "gpu01:9400"}]
    with pytest.raises(ProviderError, match=r"no data.*gpu01:9400"):
        adapter.fetch("metrics")


def test_an_exporter_that_is_scraped_twice_counts_once(server):
    server.add("gpu01", job="a", age=9, value=1)
    server.add("gpu01", job="b", age=2, value=2)
    server.add("gpu01", job="b", age=2, value=2, replica="other")
    assert [gpu.util_pct for item in prometheus(server.url).fetch("metrics").readings for gpu in item.gpus] == [2]


@pytest.mark.parametrize("feed", ["metrics", "backfill"])
def test_names_that_differ_after_the_first_dot_are_one_node_only_with_the_same_cards(server, feed):
    for name in ("east.i-1", "east.i-2"):
        server.add(name)
    for name in ("gpu01.ib", "gpu01.example.org"):
        server.add(name, UUID="GPU-1")
    nodes = {reading.node for reading in prometheus(server.url, backfill_hours=1).fetch(feed).readings}
    assert len(nodes) == 3 and nodes > {"east.i-1", "east.i-2"}


def test_node_label_and_oddity_9(server):
    own = {"Hostname": "agent-x1", "pod": "agent-x1", "namespace": "gpu-operator", "Node": "gpu07"}
    server.add("10.0.0.7", exported_pod="train-0", exported_namespace="ml", **own)
    server.add("10.0.0.7", gpu="1", value="NaN", **own)
    (reading,) = prometheus(server.url, node_label="Node").fetch("metrics").readings
    assert (reading.node, reading.source) == ("gpu07", "10.0.0.7:9400")
    assert [(gpu.workloads, gpu.util_pct) for gpu in reading.gpus] == [(("ml/train-0",), 50), ((), None)]


def test_prefix_credentials_and_headers_reach_the_server(server, monkeypatch):
    monkeypatch.setenv("TENANT", "lab")
    server.add("gpu01")
    server.extra = {"warnings": ["one store is slow"]}
    values = {"user": "me", "password": "pw", "headers": {"X-Scope-OrgID": {"env": "TENANT"}}}
    assert prometheus(f"{server.url}/prom/", **values).fetch("metrics").notices == [
        "Prometheus warns: one store is slow"
    ]
    for path, headers, _ in server.requests:
        assert path.startswith("/prom/api/v1/")
        assert (headers["Authorization"], headers["X-Scope-OrgID"]) == ("Basic bWU6cHc=", "lab")


@pytest.mark.parametrize(
    ("reply", "cause", "said"),
    [
        (None, Cause.NOT_FOUND, "no data"),
        ((401, b""), Cause.AUTH, "credentials"),
        ((404, b"404 page not found"), Cause.NOT_FOUND, "path"),
        ((200, b"<html>Sign in</html>"), Cause.BAD_REPLY, "not from Prometheus"),
        ((200, b'{"status":"success","data":{"result":[{"met'), Cause.BAD_REPLY, "cut short"),
        ((502, b"Bad gateway"), Cause.SERVER, "HTTP 502"),
        ((422, {"status": "error", "error": "too many samples"}), Cause.REFUSED, "too many samples"),
        ((200, {"status": "success", "data": {}, "isPartial": True}), Cause.SERVER, "only part"),
    ],
)
def test_failures_are_named(server, reply, cause, said):
    server.reply = reply
    with pytest.raises(ProviderError, match=said) as raised:
        prometheus(server.url).fetch("metrics")
    assert raised.value.cause is cause
    assert [(item.level, item.text) for item in prometheus(server.url).test_connection()] == [
        ("error", str(raised.value))
    ]


@pytest.mark.parametrize(
    "values",
    [
        {"selector": 'a="b"} or up{c="d"'},
        {"selector": "cluster=hpc"},
        {"user": "me"},
        {"token": "hush", "user": "me", "password": "hush"},
        {"token": "hush", "headers": {"authorization": "hush"}},
        {"headers": "Bearer hush"},
        {"headers": {"env": "hush"}},
        {"headers": {"X-Key": "hush\nX-Other: 1"}},
        {"headers": {"Content-Length": "1"}},
    ],
)
def test_bad_settings_are_refused_without_showing_secrets(values):
    with pytest.raises(SettingsError) as raised:
        prometheus("http://prometheus.invalid", **values)
    assert "hush" not in str(raised.value)


def test_a_large_fleet_is_backfilled_in_windows_by_our_clock(server, monkeypatch):
    monkeypatch.setattr("fleet.providers.prometheus.metrics.READINGS_PER_POLL", 5_005)
    server.ahead = 7_230
    for number in range(1_001):
        server.add(f"gpu{number // 8}", gpu=str(number % 8))
    adapter = prometheus(server.url, backfill_hours=1)
    reports = [adapter.fetch("backfill") for _ in range(3)]
    assert [(sum(len(item.gpus) for item in report.readings), report.more) for report in reports] == [
        (5_005, True),
        (5_005, True),
        (2_002, False),
    ]
    moments = [at for report in reports for at in sorted({item.at.timestamp() for item in report.readings})[::-1]]
    newest = (adapter.facts["first_polled"] - 1) // 300 * 300
    assert moments == list(range(newest, newest - 3600, -300))
    server.requests.clear()
    assert (
        adapter.fetch("backfill").readings == prometheus(server.url, backfill_hours=0).fetch("backfill").readings == []
    )
    assert server.requests == []
