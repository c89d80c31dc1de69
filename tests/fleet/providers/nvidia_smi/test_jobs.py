"""Real processes as jobs."""

import json
import os
import pwd
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from fleet.providers.nvidia_smi import jobs
from fleet.providers.reports import Holding
from tests.fleet.providers.nvidia_smi.helpers import HERE, adapter, sleeping_process, tags
from tests.support.fake_nvidia_smi import card, process, report
from tests.support.tools import program

NO_SUCH_PID = 2**22 + 1


@pytest.fixture
def sleeper(tmp_path):
    with sleeping_process(tmp_path) as child:
        yield child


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
        return jobs.parse_identities(text, known)

    known = started(1000, "one", 250, {})
    assert (known["7"]["started"], known["7"]["owner"]) == (1002, "alice")
    assert started(1001, "one", 250, known) == known
    assert started(1001, "one", 900, known)["7"]["started"] == 1010
    assert started(5000, "two", 250, known)["7"]["started"] == 5002


@pytest.mark.parametrize(
    ("cgroups", "names"),
    [
        ("0::/user.slice/user-1000.slice/session-3.scope", []),
        ("0::/system.slice/jupyter-alice.service", ["cgroup:jupyter-alice"]),
        (f"0::/system.slice/docker-{'ab' * 32}.scope", [f"cgroup:{'ab' * 32}"]),
        (f"4:memory:/docker/{'ab' * 32} 1:cpu:/docker/{'ab' * 32}", [f"cgroup:{'ab' * 32}"]),
    ],
)
def test_a_process_has_the_names_of_what_it_runs_in(cgroups, names):
    text = f"clock 100 btime 1 a\nstat 7 (a) S{' 0' * 18} 5 0\ncgroup 7 {cgroups}\nowner 7 al\nparents 1 0 5 1 6 1 7 5"
    assert jobs.parse_identities(text, {})["7"]["aliases"] == ["process:7 al", "process:5 al", *names]


def test_a_process_on_a_mig_slice_has_no_known_size(smi, sleeper):
    slices = tags(mig_devices=tags(mig_device=tags(gpu_instance_id=2)))
    smi(report(card(1, process(sleeper.pid), more=slices)))
    (job,) = adapter().fetch("jobs").jobs
    assert (job.gpus, job.holdings) == (None, (Holding(HERE, None, 0, "Tesla T4"),))
