"""The nvidia-smi adapter, against a stand-in program."""

import json
import re
import socket
import threading

import pytest
from msgspec import to_builtins

from fleet.providers.base import NAME_PATTERN
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.nvidia_smi import client
from fleet.providers.nvidia_smi.adapter import NvidiaSmiAdapter
from fleet.providers.nvidia_smi.metrics import parse_host
from tests.fleet.providers.nvidia_smi.helpers import HERE, LOST, adapter, script, tags
from tests.support.fake_nvidia_smi import card, install, report


def test_every_capture_gives_its_expected_answers(samples, smi):
    expected = json.loads((samples / "expected.json").read_text())
    captures = sorted((samples / "nvidia-smi").glob("*.xml"))
    assert captures
    for path in captures:
        smi(path.read_bytes())
        metrics = adapter().fetch("metrics")
        [node] = metrics.readings
        assert (node.node, metrics.failures, metrics.notices) == (HERE, [], [])
        for gpu, want in zip(node.gpus, expected[f"nvidia-smi/{path.name}"]["gpus"], strict=True):
            got = json.loads(json.dumps(to_builtins(gpu)))
            got["mig"] = [{key: item[key] for key in item if key != "workloads"} for item in got["mig"]]
            assert {key: got[key] for key in want} == want, path.name


@pytest.mark.parametrize(
    ("output", "stderr"),
    [
        (report(card(1), card(2, util="GPU is lost"), card(3)), ""),
        (report(card(1), card(2, util="[Unknown Error]"), card(3)), ""),
        (report(card(1), card(2, more=tags(fan_speed="GPU requires reset")), card(3)), ""),
        (report(card(1), LOST.format(" "), card(3)), ""),
        (LOST.format("1: ").encode() + report(card(1), card(3)), ""),
        (report(card(1), card(3)), LOST.format("")),
    ],
)
def test_a_card_in_error_is_left_out_and_the_others_keep_their_numbers(output, stderr, smi):
    smi(output, status=15, stderr=stderr)
    metrics = adapter().fetch("metrics")
    assert [(gpu.index, gpu.uuid) for gpu in metrics.readings[0].gpus] == [(0, "GPU-1"), (2, "GPU-3")]
    [notice] = metrics.notices
    assert "is in error" in notice
    assert [finding.level for finding in adapter().test_connection()] == ["ok", "warning"]


@pytest.mark.parametrize(
    ("output", "words"),
    [
        (b"Failed to initialize NVML: Driver/library version mismatch\n", "version mismatch"),
        (b"", "It said: nothing"),
        (report(), "no GPU"),
        (report(card())[:-40], "cut short"),
        (b"<nvidia_smi_log>" + LOST.format(" ").encode(), "Unknown Error"),
        (report("<gpu>"), "not valid XML"),
        (b'<!DOCTYPE x [<!ENTITY a "b">]><nvidia_smi_log><gpu>&a;</gpu></nvidia_smi_log>', "entities"),
    ],
)
@pytest.mark.parametrize("feed", ["metrics", "jobs"])
def test_bad_output_fails_in_plain_words(feed, output, words, smi):
    smi(output, status=9)
    with pytest.raises(ProviderError, match=words):
        adapter().fetch(feed)


def test_detection_and_a_missing_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert NvidiaSmiAdapter.detect() is None
    [finding] = adapter().test_connection()
    assert finding.level == "error" and "Cannot run nvidia-smi" in finding.text
    install(tmp_path, b"")
    for hostname, name in [("ws1.example.org", "ws1"), ("_Zoë's box", "Zo-s-box"), ("", "local"), ("x" * 70, "x" * 64)]:
        monkeypatch.setattr(socket, "gethostname", lambda hostname=hostname: hostname)
        assert NvidiaSmiAdapter.detect() == (name, {}) and re.fullmatch(NAME_PATTERN, name)


@pytest.mark.parametrize(
    "hosts", [[], ["-oPort=1"], ["a;b"], ["ws[3-1]"], ["ws[1-101]"], ["me@"], ["me@ws1", "you@WS1.example.org"]]
)
def test_bad_hosts_are_refused(hosts):
    assert list(NvidiaSmiAdapter.settings_problems({"hosts": hosts})) == ["hosts"]


def test_hosts_may_differ_only_after_the_first_dot():
    assert NvidiaSmiAdapter.settings_problems({"hosts": ["me@ws.east", "me@ws.west"]}) == {}


def test_settings_and_node_names():
    hosts = ["me@ws[01-02]", "ssh://me@box:2222", "me@ws01"]
    assert NvidiaSmiAdapter.settings_problems({}) == NvidiaSmiAdapter.settings_problems({"hosts": hosts}) == {}
    assert list(NvidiaSmiAdapter.settings_problems({"ssh_options": ["-4"]})) == ["ssh_options"]
    assert [machine.node for machine in adapter(hosts=hosts).machines] == ["ws01", "ws02", "box"]


def test_the_host_is_read_and_its_failure_costs_no_gpu(smi, tmp_path):
    smi(report(card()))
    figures = adapter().fetch("metrics").readings[0].host
    assert figures.cpu_count and figures.cpu_idle_seconds and 0 < figures.mem_available_mib < figures.mem_total_mib
    script(tmp_path / "sh", "exit 127")
    [node] = adapter().fetch("metrics").readings
    assert (node.host, len(node.gpus)) == (None, 1)


def test_the_fullest_real_disk():
    figures = parse_host(
        "hz 100\ncpu  1 2 3 450 5\ncpu0 1 2 3 450 5\n"
        "/dev/sda1 ext4 4096 1024 3072 25% /\n/dev/loop0 squashfs 64 64 0 100% /snap/core\n"
        "tmpfs tmpfs 64 64 0 100% /run\nnone ext4 0 0 0 0% /empty\ntank zfs 10240 9216 1024 90% /my data\n"
    )
    assert (figures.disk_mount, figures.disk_total_mib, figures.disk_available_mib) == ("/my data", 10, 1)
    assert (figures.cpu_count, figures.cpu_idle_seconds, figures.load1) == (1, 4.5, None)


def test_hosts_are_asked_side_by_side():
    fleet = adapter(hosts=["ws[1-100]"]).machines
    everyone = threading.Barrier(len(fleet))
    answers, failures = client.run_on_all(fleet, lambda machine: everyone.wait(30))
    assert (len(answers), failures) == (100, [])


def test_a_hanging_program_times_out(tmp_path, smi, monkeypatch):
    script(smi(b""), "exec sleep 600")
    monkeypatch.setattr(client, "QUERY_SECONDS", 0.2)
    with pytest.raises(ProviderError) as caught:
        adapter().fetch("metrics")
    assert caught.value.cause is Cause.TIMEOUT
