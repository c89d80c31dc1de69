"""The terminal commands, against the real API."""

import json
from datetime import timedelta

import pytest
import typer
from django.utils import timezone

from dashboard.accounts.models import User
from dashboard.cli.client import minutes_in
from fleet.models import Action
from fleet.providers.base import Ability, Param
from jobs.models import Job
from tests.support.fake_slurm import NOW, job
from tests.support.ports import free_port
from tests.support.scripted import batch


def test_tables_and_json(gpudeck, slurm, poll):
    slurm.jobs += [job(2, "PENDING", user_name="bob"), job(7, "PENDING", array_job_id=7, array_task_string="0-4")]
    poll("jobs")
    Job.objects.filter(native_id="1").update(name="\x1b]0;title\x07\x1b[31mred\x9b\r\n\u202erum")
    _, out, _ = gpudeck.run("jobs --mine")
    assert [line.split()[:5] for line in out.splitlines()[1:]] == [
        ["7_[0-4]", "hpc", "alice", "queued", "5"],
        ["1", "hpc", "alice", "running", "2"],
    ]
    assert "red" in out and "title" not in out and out.replace("\n", "").isprintable()
    _, out, _ = gpudeck.run("jobs --json")
    assert len(json.loads(out)) == 3 and out.replace("\n", "").isprintable()
    assert gpudeck.run("free")[1].splitlines()[1].split() == [
        "hpc",
        "gpu",
        "A100",
        "-",
        "6",
        "yes",
        "2",
        "-",
        "gpu02:4,gpu01:2",
    ]
    assert json.loads(gpudeck.run("free --gpus 3 --one-node --json")[1])[0]["free_on"] == {"gpu02": 4}
    assert gpudeck.run("free --gpus 99")[1] == "No known place is large enough for that.\n"


def test_free_takes_a_time_and_gives_the_line(gpudeck):
    assert gpudeck.run("free --gpus 4 --time 12h")[1].splitlines()[3:] == [
        "hpc gpu A100: Free for up to 2 d. The time limit of partition gpu is 2 d.",
        "",
        "The sbatch line for the first:",
        "sbatch --partition=gpu --gpus=a100:4 --time=12:00:00 job.sh",
    ]
    assert gpudeck.run("free -t 3d")[1].splitlines()[1].split()[5] == "no"
    status, _, error = gpudeck.run("free --time soon")
    assert status == 1 and "as in 90 (minutes)" in error


def test_a_span_of_time_takes_in_ended_jobs(gpudeck, slurm, poll):
    slurm.jobs.append(job(2, "FAILED"))
    poll("jobs")
    titles, *rows = gpudeck.run("jobs --since now-1day")[1].splitlines()
    assert "ENDED" in titles and [row.split()[0] for row in rows] == ["2", "1"]
    assert "failed" not in gpudeck.run("jobs -S now-1day --state active")[1]
    assert gpudeck.run("jobs --until 2020-01-01")[1] == "No job matches.\n"
    status, _, error = gpudeck.run("jobs --since soon")
    assert status == 1 and "“since” must be a date or time" in error


def test_a_long_list_is_paged_and_says_when_it_is_cut(gpudeck, slurm, poll, monkeypatch):
    monkeypatch.setattr("dashboard.cli.jobs.PAGE", 2)
    slurm.jobs += [job(number, "PENDING") for number in range(2, 7)]
    poll("jobs")
    _, out, err = gpudeck.run("jobs --limit 5 --json")
    assert [item["label"] for item in json.loads(out)] == list("65432") and "--limit" in err


def test_it_shows_the_job_and_asks(gpudeck):
    for answer in ("", "n\n", "maybe\n"):
        code, _, err = gpudeck.run("stop 1", answer)
        assert code == 1 and "train-1" in err and "Stop 1? [y/N]" in err and not Action.objects.exists()
    code, out, _ = gpudeck.run("stop 1 --reason done", "y\n")
    assert (code, out.split()[0], Job.objects.get().state) == (0, "Confirmed:", "stopped")
    assert Action.objects.get().reason == "done"


def test_a_name_is_never_taken_for_gpudecks_id(gpudeck, slurm, poll, script):
    ours = Job.objects.get().pk
    slurm.jobs += [job(5000), job(5001, array_job_id=5001, array_task_id=2)]
    script.jobs, script.abilities = [batch("5000")], {"stop": Ability()}
    poll("jobs")
    Job.objects.filter(pk=ours).update(native_id="other", label="other")
    assert "there is no job" in gpudeck.run(f"stop {ours} --yes")[2]
    assert "Choose one with --provider" in gpudeck.run("stop 5000 --yes")[2]
    assert not Action.objects.exists()
    by_id = Job.objects.get(provider__name="cloud").pk
    hit = [gpudeck.run(f"stop {how} -y --json") for how in ("5000 --provider hpc", "5001_2", f"--id {by_id}")]
    assert [(code, json.loads(out)["provider"]) for code, out, _ in hit] == [(0, "hpc"), (0, "hpc"), (0, "cloud")]


def test_a_reused_name_means_the_live_job(gpudeck):
    live, earlier = Job.objects.get(), Job.objects.get()
    earlier.pk, earlier.state, earlier.listed = None, "failed", False
    earlier.save()
    assert json.loads(gpudeck.run("stop 1 -y --json")[1])["target_id"] == live.pk


def test_it_is_bound_to_the_attempt_that_it_showed(gpudeck):
    gpudeck.before_post = lambda: Job.objects.update(attempt=str(NOW))
    code, _, err = gpudeck.run("rerun 1 -y")
    assert code == 1 and "changed since you looked" in err and not Action.objects.exists()


def test_a_lost_answer_never_doubles_an_extension(gpudeck):
    gpudeck.answers_to_lose = 2
    assert gpudeck.run("extend 1 --by 1h30m -y")[0] == 0
    assert Job.objects.get().time_limit == 210
    gpudeck.answers_to_lose = 3
    code, _, err = gpudeck.run("extend 1 --minutes 5 -y")
    assert (code, Job.objects.get().time_limit) == (3, 215) and "may have arrived" in err
    gpudeck.answers_to_lose, gpudeck.proxy_statuses = 2, [502, 404]  # as some proxies do while gpudeck restarts
    assert (gpudeck.run("extend 1 --by 5 -y")[0], Job.objects.get().time_limit) == (3, 220)


def test_only_a_confirmed_action_exits_0(gpudeck, slurm):
    slurm.overrides["DELETE .*"] = (403, {"errors": [{"error_number": 2002, "error": "Access/permission denied"}]})
    code, out, _ = gpudeck.run("stop 1 -y")
    assert (code, out.split()[0]) == (1, "Failed:")
    gpudeck.has_worker = False
    code, _, err = gpudeck.run("stop 1 -y --wait 0")
    assert code == 3 and "may still take effect" in err


def test_a_rerun_shows_its_price_and_takes_values(gpudeck, add_script, poll, api):
    script = add_script("cloud")
    asked = (Param("size", "choice", "Size", choices=(("s", "S"), ("l", "L"))), Param("hours", "integer", "Hours"))
    script.jobs, script.abilities = [batch()], {"rerun": Ability(consequence="$2 an hour.", spends=True, params=asked)}
    poll("jobs")
    gpudeck.api = api
    assert "--param size=s|l" in gpudeck.run("rerun b1 -y")[2]
    code, _, err = gpudeck.run("rerun b1 --param size=l --param hours=3", "y")
    assert (code, script.calls[0].params) == (0, {"size": "l", "hours": 3}) and "$2 an hour." in err


def test_mistakes_are_explained(gpudeck, slurm, poll):
    slurm.jobs.append(job(2, user_name="bob"))
    poll("jobs")
    for line, env, why in [
        ("jobs", {"GPUDECK_URL": ""}, "--url or GPUDECK_URL"),
        ("jobs", {"GPUDECK_TOKEN": " "}, "GPUDECK_TOKEN or --token"),
        ("jobs --token wrong", {}, "token was refused"),
        ("jobs --token ünï", {}, "token is not valid"),
        (f"jobs --url 127.0.0.1:{free_port()}", {}, "address must be like"),
        (f"jobs --url http://127.0.0.1:{free_port()}", {}, "is not answering"),
        (f"jobs --url {gpudeck.url}/elsewhere", {}, "not as gpudeck's API does"),
        ("jobs --state runing", {}, "state: "),
        ("jobs --provider hcp", {}, "no provider 'hcp'"),
        ("stop 1 --provider hcp", {}, "There are: hpc"),
        ("stop", {}, "name one job"),
        ("stop 1 --id 1", {}, "name one job"),
        ("stop 2 -y", {}, "cannot stop it"),
        ("extend 1 -y", {}, "--by"),
        ("extend 1 --by 1d -y", {}, "Ask an operator for more"),
    ]:
        code, out, err = gpudeck.run(line, **env)
        assert (code, out) == (1, "") and why in err, line
    assert not Action.objects.exists()


def test_a_private_job_cannot_be_looked_up(gpudeck, slurm, poll, settings):
    settings.PRIVATE_JOBS = True
    slurm.jobs.append(job(2, user_name="bob"))
    poll("jobs")
    assert "there is no job" in gpudeck.run("stop 2")[2] and "train-1" in gpudeck.run("stop 1")[2]


def test_durations():
    assert [minutes_in(text, "a time") for text in ("90", "2h", "1D12h", "1h5min", "45m")] == [90, 120, 2160, 65, 45]
    for text in ("0", "-5", "1.5h", "1:30", "90s", "h", "٣"):
        with pytest.raises(typer.Exit):
            minutes_in(text, "a time")


@pytest.mark.parametrize(("days", "status", "notice"), [(25, 0, "tokens lapse on"), (31, 1, "tokens lapsed on")])
def test_the_commands_say_when_a_token_lapses(gpudeck, days, status, notice):
    User.objects.update(uses_sso=True, last_login=timezone.now() - timedelta(days=days))
    code, out, err = gpudeck.run("jobs --json")
    assert (code, err.count(notice), "lapse" in out) == (status, 1, False)


def test_the_parts_of_a_heterogeneous_job_go_by_their_labels(gpudeck, slurm, poll):
    slurm.jobs = [job(500 + part, het_job_id=500, het_job_offset=part) for part in (0, 1)]
    poll("jobs")
    for label, minutes in (("500+0", 10), ("500+1", 20)):
        assert gpudeck.run(f"extend {label} --by {minutes} --yes")[0] == 0
    assert [record["time_limit"]["number"] for record in slurm.jobs] == [130, 140]
