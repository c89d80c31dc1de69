import json
import signal
import subprocess

import pytest

from dashboard.cli.report import Unreadable, read_points
from tests.support.tools import wait_for


def line(step):
    return json.dumps({"current_steps": step, "total_steps": 30, "loss": 1 / step, "remaining_time": "1 day, 0:00:05"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_log_as_it_is_being_written(tmp_path, encoding):
    (tmp_path / "log").write_bytes(f"{line(1)}\r\n\r\nnoise\r\n{line(2)}\r\n{line(3)[:20]}".encode(encoding))
    points, skipped = read_points(tmp_path / "log")
    assert points[-1] == {"step": 2, "total_steps": 30, "loss": 0.5, "remaining_seconds": 86_405}
    assert skipped == ["line 3 is not JSON with a step"]


@pytest.mark.parametrize("text", ["{}", '{\n"log_history": [{"step": 1', "[" * 100_000], ids=len)
def test_another_file_is_refused(tmp_path, text):
    (tmp_path / "log").write_text(text)
    with pytest.raises(Unreadable, match="neither"):
        read_points(tmp_path / "log")


def test_an_empty_file_is_called_empty(tmp_path):
    (tmp_path / "log").write_text("\n")
    with pytest.raises(Unreadable, match="empty"):
        read_points(tmp_path / "log")


def test_a_resumed_log_gives_only_its_last_pass(tmp_path):
    (tmp_path / "log").write_text("".join(f"{line(step)}\n" for step in (5, 10, 15, 20, 10)))
    assert [point["step"] for point in read_points(tmp_path / "log")[0]] == [5, 10, 10]


@pytest.mark.embedded  # it is about the command
def test_following_from_inside_a_job(deck, slurm, tmp_path):
    deck.apply(hpc=slurm.settings(same_usernames=True))
    deck.add_user("alice", "researcher")
    token = deck.run("token", "add", "alice", "--report-only").stdout
    api = deck.up().api("alice")
    (output := tmp_path / "output").mkdir()
    env = {"GPUDECK_URL": deck.url + "/", "GPUDECK_TOKEN": token, "SLURM_JOB_ID": "1"}
    env |= {"GPUDECK_HOME": str(tmp_path / "unused"), "PYTHONPATH": deck.env.get("PYTHONPATH", "")}
    command = [deck.executable, "report", output, "--follow", "--interval", "0.2"]
    with subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert "No such file" in process.stderr.readline()
            job_id = wait_for(lambda: api.get("jobs").json()["items"], "the job")[0]["id"]
            for steps in ([10], [10, 20]):
                (output / "trainer_log.jsonl").write_text("".join(f"{line(step)}\n" for step in steps))
                wait_for(
                    lambda steps=steps: api.get(f"jobs/{job_id}/metrics").json().get("step") == steps[-1], "a step"
                )
            (output / "trainer_log.jsonl").write_text("".join(f"{line(step)}\n" for step in (10, 20, 30)))
        finally:
            process.send_signal(signal.SIGTERM)
        assert (process.stdout.read(), process.wait()) == ("Reported up to step 30.\n", 0)
    assert api.get(f"jobs/{job_id}/metrics").json()["loss_points"] == 3
    assert not (tmp_path / "unused").exists()
    refused = subprocess.run(command, env=env | {"GPUDECK_TOKEN": "wrong"}, text=True, capture_output=True, timeout=60)
    assert (refused.returncode, "token" in refused.stderr) == (1, True)
