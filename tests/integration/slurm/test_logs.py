"""Output files of a real Slurm's jobs, read with their owner's rights."""

import os

import pytest

from jobs.logs import TAIL_BYTES, cached_tails
from tests.support.tools import wait_for
from tests.support.web import words

AS_OWNER = ["setpriv", "--reuid", "{owner}", "--regid", "lab", "--clear-groups"]
WAYS = pytest.mark.parametrize("way", ["local", "ssh"])


@pytest.fixture
def connect(lab, request, add_provider, poll):
    def run(way="local", become=AS_OWNER):
        route = request.getfixturevalue("ssh") if way == "ssh" else lab.both
        add_provider(route | {"read_logs_as": become, "same_usernames": True})
        poll("jobs")

    return run


@pytest.fixture
def log(api):
    def read(job_id, part=""):
        """The log, or why there is none."""
        cached_tails.clear()
        reply = api.client.get(f"/api/v1/jobs/{api.job(job_id)['id']}/log?part={part}").json()
        return reply.get("detail") or reply

    return read


@pytest.fixture
def output(lab):
    """The output file of the lab's job 3, which is alice's."""
    path = lab.folder / "state/jobs/slurm-3.out"
    path.rename(kept := path.with_suffix(".kept"))
    yield path
    kept.replace(path)


@WAYS
def test_patterns_arrays_and_both_streams(way, lab, connect, log, api, browse):
    script = '#!/bin/sh\necho "task $SLURM_ARRAY_TASK_ID"\necho oops >&2\n'
    named = ["-J", "it's $(a) job", "-o", "%x-%u-%A_%3a-%j-%J-%s-%n%t-100%%.txt", "-e", "%j.err"]
    arrays = [lab.submit("--array=4-5", *options, script=script, until=None) for options in (named, [])]
    wait_for(lambda: not any(map(lab.tasks, arrays)), "the tasks to end")
    connect(way)
    first, plain = (api.items(f"jobs?q={array}_4")[0] for array in arrays)
    assert log(first["native_id"]) == {
        "text": "task 4\n",
        "cut": False,
        "part": "stdout",
        "parts": ["stdout", "stderr"],
    }
    assert log(first["native_id"], "stderr")["text"] == "oops\n"
    assert log(arrays[0], "../passwd")["text"] == "task 5\n"
    assert (log(plain["native_id"])["text"], log(plain["native_id"])["parts"]) == ("task 4\noops\n", [])
    assert "task 4" in words(browse("researcher", "alice").get(f"/jobs/{first['id']}/log/"))
    assert "has not started" in log(6)


@WAYS
def test_only_a_regular_file_that_the_owner_can_read(way, lab, connect, log, output, monkeypatch):
    monkeypatch.setenv("PLANTED_SECRET", "hunter2")
    connect(way)
    assert "There is no file" in log(3)

    private = output.with_name("private.txt")
    private.write_text("for root and its group\n")
    private.chmod(0o640)
    output.symlink_to(private)
    assert "alice may not read" in log(3)
    private.chmod(0o644)
    assert log(3)["text"] == "for root and its group\n"

    output.unlink()
    output.symlink_to("/proc/self/environ")
    assert "PATH=" in log(3)["text"] and "hunter2" not in log(3)["text"]

    output.unlink()
    os.mkfifo(output, 0o666)
    assert "not a regular file" in log(3)


def test_a_huge_log_is_cut(connect, log, output):
    with output.open("wb") as file:
        file.seek(2**35)
        file.write(b"step\n" * TAIL_BYTES + b"the end \xff\n")
    connect()
    assert log(3)["cut"] and log(3)["text"].endswith("step\nthe end \ufffd\n")


@pytest.mark.parametrize(
    "become",
    [
        ["env", "MEANT={owner}"],
        ["env", "MEANT={owner}", "setpriv", "--reuid", "carol", "--regid", "lab", "--clear-groups"],
        ["setpriv", "--reuid", "{owner}", "--keep-groups"],
    ],
)
def test_a_prefix_that_gives_other_rights_reads_nothing(become, connect, log, api, api_of):
    connect(become=become)
    assert "Ask an admin" in log(3)
    detail = api_of("admin").client.get(f"/api/v1/jobs/{api.job(3)['id']}/log").json()["detail"]
    assert "read_logs_as does not give exactly the user and groups of alice" in detail
