"""The nvidia-smi adapter, against a stand-in program, real processes and a real sshd."""

import json
import os
import pwd
import re
import shutil
import socket
import subprocess
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import to_builtins

from fleet.providers.base import NAME_PATTERN
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.nvidia_smi import host, machines, processes, values
from fleet.providers.nvidia_smi.adapter import NvidiaSmiAdapter
from fleet.providers.nvidia_smi.cards import survey
from fleet.providers.reports import BELIEVABLE, Holding
from fleet.providers.utils.deadline import Deadline
from tests.support.fake_nvidia_smi import card, install, process, report
from tests.support.ports import free_port
from tests.support.sshd import loopback_sshd
from tests.support.tools import program

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)
HERE = socket.gethostname()
NO_SUCH_PID = 2**22 + 1
WHOLE = report(card(1, process(7, "/usr/bin/python train.py")), card(2)).decode()
LOST = "Unable to determine the device handle for GPU{}0000:02:00.0: Unknown Error\n"


def adapter(facts=None, **given):
    return NvidiaSmiAdapter(NvidiaSmiAdapter.with_defaults(given), {} if facts is None else facts, Deadline(60))


def reading(text):
    [found] = survey(report(text).decode()).cards
    return found.reading


def tags(**children):
    return "".join(f"<{name}>{text}</{name}>" for name, text in children.items())


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return lambda xml, **how: install(tmp_path, xml, **how)


@pytest.fixture
def sleeper(tmp_path):
    """A real process, with a name that could confuse a reader of /proc."""
    program("ps")
    (link := tmp_path / "a) b\n* (c").symlink_to(program("sleep"))
    with subprocess.Popen(["sleep", "600"], executable=link) as child:
        yield child
        child.kill()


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
    ("name", "programs", "health"),
    [
        ("a100-sxm4-v12", [], (0, 0, None, None)),
        ("a10g", [], (1, 0, 0, None)),
        ("quadro-p400", [], (1, None, None, None)),
        ("rtx-4000-sff-ada-v13", ["python", "chromium"], (1, None, 0, None)),
        ("tesla-t4", ["python"], (0, 0, None, 0)),
    ],
)
def test_processes_and_health_in_captures(name, programs, health, samples):
    [found] = survey((samples / f"nvidia-smi/{name}.xml").read_text()).cards
    gpu = found.reading
    assert (list(found.processes.values()), gpu.in_use) == (programs, bool(programs))
    assert (gpu.throttle, gpu.ecc_uncorrected, gpu.remapped_rows, gpu.retired_pages) == health


@pytest.mark.parametrize("word", ["throttle", "event"])
def test_throttle_bits(word):
    states = {"gpu_idle": "Not Active", "sw_power_cap": "Active", "hw_thermal_slowdown": "Active", "sync_boost": "N/A"}
    reasons = tags(**{f"clocks_{word}_reason_{name}": state for name, state in states.items()})
    assert reading(card(more=tags(**{f"clocks_{word}_reasons": reasons}))).throttle == 0x44


@pytest.mark.parametrize(
    "volatile",
    [
        tags(single_bit=tags(device_memory=5, total=5), double_bit=tags(device_memory=3, total=3)),
        tags(sram_correctable=1, sram_uncorrectable=1, dram_correctable=4, dram_uncorrectable=2),
        tags(sram_uncorrectable_parity=1, sram_uncorrectable_secded=2, dram_correctable=5, dram_uncorrectable="N/A"),
    ],
)
def test_volatile_ecc_of_each_generation(volatile):
    gpu = reading(card(more=tags(ecc_errors=tags(volatile=volatile, aggregate=tags(dram_uncorrectable=99)))))
    assert (gpu.ecc_corrected, gpu.ecc_uncorrected) == (5, 3)


def test_remaps_and_retired_pages():
    rows = tags(remapped_row_corr=1, remapped_row_unc=2, remapped_row_pending="Yes", remapped_row_failure="No")
    pages = tags(multiple_single_bit_retirement=tags(retired_count=4), double_bit_retirement=tags(retired_count=7))
    gpu = reading(card(more=tags(remapped_rows=rows, retired_pages=pages + tags(pending_blacklist="Yes"))))
    assert (gpu.remapped_rows, gpu.remap_pending, gpu.remap_failed) == (3, True, False)
    assert (gpu.retired_pages, gpu.retirement_pending) == (11, True)


def test_compute_instances_of_one_slice_count_once():
    device = tags(mig_device=tags(gpu_instance_id=2, fb_memory_usage=tags(used="9 MiB")))
    assert [(item.id, item.mem_used_mib) for item in reading(card(more=tags(mig_devices=device * 2))).mig] == [(2, 9)]


@pytest.mark.parametrize(
    ("listing", "driver", "in_use"),
    [
        ("", "N/A", False),
        ("N/A", "N/A", None),
        ("Not Supported", "N/A", None),
        (process(1, kind="G"), "N/A", False),
        (process(1, kind="M+C"), "N/A", True),
        (process(1, kind="C+G"), "N/A", True),
        (process(1, kind="C+G"), "WDDM", False),
    ],
)
def test_in_use(listing, driver, in_use):
    assert reading(card(1, listing, more=tags(driver_model=tags(current_dm=driver)))).in_use is in_use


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
    figures = host.host_reading(
        "hz 100\ncpu  1 2 3 450 5\ncpu0 1 2 3 450 5\n"
        "/dev/sda1 ext4 4096 1024 3072 25% /\n/dev/loop0 squashfs 64 64 0 100% /snap/core\n"
        "tmpfs tmpfs 64 64 0 100% /run\nnone ext4 0 0 0 0% /empty\ntank zfs 10240 9216 1024 90% /my data\n"
    )
    assert (figures.disk_mount, figures.disk_total_mib, figures.disk_available_mib) == ("/my data", 10, 1)
    assert (figures.cpu_count, figures.cpu_idle_seconds, figures.load1) == (1, 4.5, None)


def test_processes_are_jobs(smi, sleeper):
    ours = process(sleeper.pid, "/opt/env/bin/python train.py --key=/a/hunter2 & <\x01")
    smi(report(card(1, ours + process(1, "Xorg", "G")), card(2, process(NO_SUCH_PID, "")), card(3, ours)))
    source = adapter()
    listing = source.fetch("jobs")
    job, unseen = listing.jobs
    assert (job.native_id, job.name, job.kind, job.state) == (f"{HERE}:{sleeper.pid}", "python", "process", "running")
    assert (job.owner, job.gpus, job.gpu_model) == (pwd.getpwuid(os.geteuid()).pw_name, 2, "Tesla T4")
    assert job.holdings == (Holding(HERE, 1, 0, "Tesla T4"), Holding(HERE, 1, 2, "Tesla T4"))
    said = subprocess.check_output(["ps", "-o", "lstart=", "-p", str(sleeper.pid)], env={"TZ": "UTC"}, text=True)
    started = datetime.strptime(said.strip(), "%c").replace(tzinfo=UTC)
    assert job.submitted_at == job.started_at and abs(job.started_at - started) <= timedelta(seconds=1)
    assert (unseen.owner, unseen.started_at, unseen.gpus) == ("", None, 1)
    assert "hunter2" not in repr((listing, source.facts))
    assert adapter(json.loads(json.dumps(source.facts))).fetch("jobs") == listing
    abilities = source.job_abilities(job)
    assert {verb for verb, ability in abilities.items() if ability.blocked} == {"stop", "extend", "rerun"}


def test_a_long_user_name_is_whole(smi):
    users = [user for user in pwd.getpwall() if len(user.pw_name) > 8]
    if os.geteuid() != 0 or not users:
        pytest.skip("needs root and a user with a long name")
    with subprocess.Popen([program("sleep"), "600"], user=users[0].pw_uid) as child:
        try:
            smi(report(card(1, process(child.pid))))
            assert adapter().fetch("jobs").jobs[0].owner == users[0].pw_name
        finally:
            child.kill()


def test_a_job_stays_itself_as_it_exits_and_is_then_forgotten(smi, sleeper):
    smi(report(card(1, process(sleeper.pid))))
    source = adapter()
    first = source.fetch("jobs")
    sleeper.kill()
    sleeper.wait()
    assert source.fetch("jobs") == first
    smi(report(card()))
    assert (source.fetch("jobs").jobs, source.facts) == ([], {"processes": {HERE: {}}})


def test_a_process_on_a_lost_card_ends_only_when_it_exits(smi, sleeper):
    smi(report(card(1, process(sleeper.pid))))
    source = adapter()
    [job] = source.fetch("jobs").jobs
    smi(report(card(util="GPU is lost")), status=15)
    assert [source.fetch("jobs").unreadable for _ in range(2)] == [{job.native_id}] * 2
    sleeper.kill()
    sleeper.wait()
    assert source.fetch("jobs").unreadable == set()


def test_a_start_time_survives_a_clock_change_but_not_a_reused_pid():
    def started(booted, boot_id, ticks, known):
        text = f"clock 100 btime {booted} {boot_id}\nstat 7 (a) b) S{' 0' * 18} {ticks} 0 0\nowner  7 alice\n"
        return processes.identities(text, known)

    known = started(1000, "one", 250, {})
    assert (known["7"]["started"], known["7"]["owner"]) == (1002, "alice")
    assert started(1001, "one", 250, known) == known
    assert started(1001, "one", 900, known)["7"]["started"] == 1010
    assert started(5000, "two", 250, known)["7"]["started"] == 5002


def test_hosts_are_asked_side_by_side():
    fleet = adapter(hosts=["ws[1-100]"]).machines
    everyone = threading.Barrier(len(fleet))
    answers, failures = machines.ask_all(fleet, lambda machine: everyone.wait(30))
    assert (len(answers), failures) == (100, [])


def test_a_hanging_program_times_out(tmp_path, smi, monkeypatch):
    script(smi(b""), "exec sleep 600")
    monkeypatch.setattr(machines, "SURVEY_SECONDS", 0.2)
    with pytest.raises(ProviderError) as caught:
        adapter().fetch("metrics")
    assert caught.value.cause is Cause.TIMEOUT


def test_over_ssh_with_a_banner_and_a_dead_host(tmp_path, sleeper):
    stand_in = install(tmp_path / "bin", report(card(1, process(sleeper.pid))))
    path = os.pathsep.join([str(stand_in.parent), str(Path(shutil.which("ps")).parent), os.defpath])
    script(tmp_path / "login", f'echo "Welcome <guest> & co"; PATH={path}; eval "$SSH_ORIGINAL_COMMAND"')
    with loopback_sshd(tmp_path, f"ForceCommand={tmp_path}/login") as options:
        config = tmp_path / "ssh_config"
        config.write_text(f"Host dead*\nPort {free_port()}\n{config.read_text()}")
        remembered = {"7": {"birth": "one:250", "started": 1002, "owner": "alice"}}
        source = adapter({"processes": {"dead": remembered}}, hosts=["root@dead", "root@ws[1-2]"], ssh_options=options)
        metrics, listing, findings = source.fetch("metrics"), source.fetch("jobs"), source.test_connection()
        with pytest.raises(ProviderError, match="All 2 hosts failed") as caught:
            adapter(hosts=["dead[1-2]"], ssh_options=options).fetch("metrics")
    assert caught.value.cause is Cause.UNREACHABLE
    assert [(node.node, node.source) for node in metrics.readings] == [("ws1", "root@ws1"), ("ws2", "root@ws2")]
    assert all(node.gpus[0].in_use and node.host.mem_total_mib for node in metrics.readings)
    [failure] = metrics.failures
    assert failure.source == "root@dead" and "refused" in failure.message
    assert [(job.native_id, job.owner) for job in listing.jobs] == [(f"ws{n}:{sleeper.pid}", "root") for n in (1, 2)]
    assert (listing.unreached, source.facts["processes"]["dead"]) == ({"dead"}, remembered)
    assert [finding.level for finding in findings] == ["warning", "ok", "ok"]


@SEEDED
@given(st.integers(0, len(WHOLE.rstrip()) - 1))
def test_a_truncated_report_is_refused(length):
    with pytest.raises(ProviderError) as caught:
        survey(WHOLE[:length])
    assert "train.py" not in str(caught.value)


@SEEDED
@given(st.integers(0, len(WHOLE)), st.integers(0, 40), st.text() | st.text("<>/&;gpu0-. "))
def test_a_damaged_report_is_read_or_refused(start, length, garbage):
    try:
        found = survey(WHOLE[:start] + garbage + WHOLE[start + length :])
    except ProviderError as error:
        assert error.cause is Cause.BAD_REPLY
    else:
        assert all(item.reading.util_pct is None or 0 <= item.reading.util_pct <= 100 for item in found.cards)


@SEEDED
@given(st.text(), st.text())
def test_banners_and_arguments_change_nothing(banner, arguments):
    assert survey(banner + WHOLE.replace("train.py", arguments) + banner) == survey(WHOLE)


@SEEDED
@given(st.text())
def test_garbage_is_nothing(text):
    with pytest.raises(ProviderError):
        survey(text)
    assert (host.host_reading(text), processes.identities(text, {})) == (None, {})


@SEEDED
@given(st.sampled_from([("util_pct", "%"), ("mem_mib", "MiB"), ("temp_c", "C"), ("power_w", "W")]), st.floats())
def test_a_number_is_read_if_it_is_believable(unit, number):
    kind, symbol = unit
    low, high = BELIEVABLE[kind]
    text = f"{number:.2f}"
    believed = low <= float(text) <= high and not text.startswith("-")
    assert values.measure(kind, f"{text} {symbol}") == (float(text) if believed else None)
    assert values.measure(kind, f"{text} furlongs") is None


@SEEDED
@given(st.text() | st.text("0123456789.e-[] "))
def test_any_text_is_a_count_or_unknown(text):
    assert values.count(text) is None or values.count(text) == float(values.bare(text))
