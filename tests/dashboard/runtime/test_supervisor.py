"""The supervisor and the records of its children. tests/integration runs them with real processes."""

from types import SimpleNamespace

from dashboard.runtime import processes, supervisor


def test_a_process_runs_even_if_its_record_cannot_be_written(tmp_path, caplog):
    (tmp_path / processes.FOLDER).touch()
    with processes.locked_record(tmp_path, "beat") as record:
        record.ready()
    assert "Cannot write" in caplog.text


def test_a_child_that_kept_dying_is_ready_only_once_it_has_stayed_up(tmp_path, monkeypatch, caplog):
    now, statuses = [100], iter([1, 1, 1, None])
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: now[0]))
    child = supervisor.Child("The simulator", [], tmp_path)
    child._start = lambda gate: SimpleNamespace(pid=None, poll=lambda status=next(statuses): status)  # noqa: B008
    child.signal_group = lambda number: None
    for _ in range(8):
        now[0] += 5
        child.keep_running(gate=None)
    assert not child.ready and caplog.messages[-1].endswith("Its last error: exit status 1")
    now[0] += supervisor.MAX_RESTART_DELAY
    child.keep_running(gate=None)
    assert child.ready and caplog.messages[-1] == "The simulator is running again"
