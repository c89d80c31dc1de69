import json

import pytest

from dashboard.cli.report import Unreadable, read_points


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
