"""The controller's list of jobs, from slurmrestd and from scontrol: read as it arrives, within its limits."""

import json
import re

import pytest

from fleet.polling.engine import online_adapter
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.slurm.client import job_list, replies
from jobs.models import Job
from tests.support.fake_slurm import job

SCONTROL = """cd "$(dirname "$0")"; echo "$@" >> calls
case "$1 $2" in
    "sinfo --version") echo slurm 24.11.5;;
    "scontrol show") echo "ClusterName = hpc";;
    scontrol*) echo "Welcome to {the} cluster"; cat jobs.json;;
    *) echo "Slurm accounting storage is disabled" >&2; exit 1;;
esac"""


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(replies, "BATCH_BYTES", 2000)


@pytest.fixture
def commands(tmp_path):
    (tmp_path / "slurm.sh").write_text(SCONTROL)
    return {"command_prefix": ["sh", str(tmp_path / "slurm.sh")]}


@pytest.fixture(params=["rest", "commands"])
def read(request, slurm, commands, tmp_path, add_provider, poll):
    """Polls a list of these jobs, less its last `lost` bytes, and gives the feed."""

    def run(jobs, lost=0, **settings):
        whole = json.dumps({"jobs": jobs, "errors": []}).encode()
        body = whole[: len(whole) - lost]
        slurm.overrides["GET slurm/jobs$"] = (200, body)
        (tmp_path / "jobs.json").write_bytes(body)
        provider = add_provider((slurm.settings() if request.param == "rest" else commands) | settings)
        poll("jobs")
        return provider.feeds.get(name="jobs")

    return run


def running():
    return set(map(int, Job.objects.filter(state="running", missing_since=None).values_list("native_id", flat=True)))


def many(count, **fields):
    return [job(number, comment="x" * 5000, **fields) for number in range(1, count + 1)]


def test_a_list_may_be_longer_than_what_is_held_of_it(read, monkeypatch):
    monkeypatch.setattr(replies, "MAX_REPLY_BYTES", 2**18)
    name = '"}, {"job_id": 7, "job_state": "FAILED"}], \\'
    assert read(many(200, name=name)).error == ""
    assert running() == set(range(1, 201))
    assert set(Job.objects.values_list("name", flat=True)) == {name}
    assert "no whole record" in read([job(1, comment="x" * 2**19)]).error


def test_unreadable_records_are_skipped_and_their_jobs_stay(read):
    jobs = many(40)
    read(jobs)
    jobs[10]["job_state"], jobs[20]["nodes"] = 5, "gpu[9-1]"
    feed = read(jobs[:-1])
    assert [notice.partition(":")[0] for notice in feed.notices[:2]] == ["Skipped record 11", "Skipped record 21"]
    assert running() == set(range(1, 40))


@pytest.mark.parametrize("lost", [1, len('], "errors": []}'), 30_000])
def test_a_list_that_is_cut_off_stores_nothing(read, lost):
    read(many(40))
    assert "cut off" in read(many(30, name="changed"), lost).error
    assert running() == set(range(1, 41))
    assert not Job.objects.filter(name="changed").exists()


def test_too_many_jobs_are_refused_until_the_limit_is_raised(read):
    feed = read(many(2), max_jobs=2)
    facts = type(feed.provider).objects.get().facts
    feed = read(many(30), max_jobs=29)
    assert "more than 29 jobs. Raise the provider's max_jobs" in feed.error
    assert type(feed.provider).objects.get().facts.keys() >= facts.keys() != set()
    assert running() == {1, 2}
    assert read(many(30), max_jobs=30).error == ""


def test_the_limit_that_a_refusal_suggests_admits_the_list(read, monkeypatch):
    monkeypatch.setattr(job_list, "MAX_REPLY_BYTES", 0)
    jobs = [job(number, comment="x" * 50_000) for number in range(1, 11)]
    suggested = re.search(r"max_jobs .* to (\d+)\.", read(jobs, max_jobs=10).error)
    assert read(jobs, max_jobs=int(suggested[1])).error == ""


@pytest.mark.parametrize(("gib", "remedy"), [(8, "max_jobs (Longest job list) to 231000"), (500, "lower MinJobAge")])
def test_a_stated_length_is_refused_before_the_list_is_read(slurm, provider, gib, remedy):
    slurm.overrides["GET slurm/jobs$"] = (200, b"", {"Content-Length": gib * 2**30})
    with pytest.raises(ProviderError) as refusal:
        online_adapter(provider, 30).fetch("jobs")
    assert refusal.value.cause is Cause.TOO_LARGE
    assert f"is {gib}.0 GiB long, and the limit is 7.6 GiB" in str(refusal.value)
    assert remedy in str(refusal.value)
    assert ("Raise" in str(refusal.value)) == (gib == 8)


def test_a_list_that_keeps_coming_earns_time_up_to_a_limit(slurm, provider, monkeypatch):
    monkeypatch.setattr(job_list, "EXTENSION_BYTES", 2**16)
    slurm.jobs, adapter = many(200), online_adapter(provider, 30)
    adapter.fetch("jobs")
    assert adapter.deadline.seconds == 30  # as for an action
    adapter.deadline.longest = 100
    adapter.fetch("jobs")
    assert adapter.deadline.seconds == 100


def test_a_cut_list_of_tasks_costs_one_array_and_not_a_second_list(slurm, commands, tmp_path, add_provider, poll):
    slurm.jobs += [job(7, "PENDING", array_job_id=7, array_task_string="1,3,4,9,1...")]
    (tmp_path / "jobs.json").write_text(json.dumps({"jobs": [slurm.jobs[-1] | {"array_task_string": "1,3,4,9,12"}]}))
    add_provider(slurm.settings() | commands)
    poll("jobs")
    assert Job.objects.get(native_id="7").tasks == 5
    assert re.findall("--json.*", (tmp_path / "calls").read_text()) == ["--json show job 7"]
