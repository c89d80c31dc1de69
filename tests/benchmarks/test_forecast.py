import csv
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import forecast as benchmark
from benchmarks.fair_share_log import log_text
from benchmarks.forecast import DEFAULT_LOG, baseline, main, replay
from benchmarks.swf import read_swf
from jobs.queue.forecast.features import DAY, log_minutes
from jobs.queue.forecast.history import Replay
from jobs.queue.forecast.model import predict, train
from jobs.queue.forecast.state import Jobs, Log

JOBS = 600


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("logs") / "site.swf").write_text(log_text(JOBS))
    return path


@pytest.fixture(scope="module")
def replayed(path):
    """The log, its forecasts, and the last model."""
    log, models = read_swf(path).log, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(benchmark, "train", lambda *given: models.append(train(*given)) or models[-1])
        return log, np.array(replay(log)), models[-1]


def test_another_future_changes_no_earlier_forecast(replayed):
    log, made, model = replayed
    jobs = log.jobs
    # Within a burst, so that jobs of the same second are among those that change.
    kept = np.flatnonzero(np.diff(jobs.eligible) == 0)[-1] + 1
    now, later = jobs.eligible[kept], np.arange(JOBS) >= kept
    assert model.trained_at < now
    other = replace(
        jobs,
        size=np.where(later, 300, jobs.size),
        start=np.where(jobs.start >= now, jobs.start + DAY, jobs.start),
        end=np.where(jobs.end >= now, jobs.end + 2 * DAY, jobs.end),
    )
    changed = np.array(replay(Log(other[: kept + 1])))
    assert np.array_equal(changed[:, :kept], made[:, :kept])


def test_it_forecasts_as_a_worker_would(replayed):
    log, made, model = replayed
    state, rows = Replay(log).at(log.jobs.eligible[-1])
    assert rows[-1] == JOBS - 1
    assert np.array(predict(model, state))[:, -1].round().tolist() == made[:, -1].tolist()


def test_the_command_writes_a_forecast_for_every_job_and_scores_them(path, replayed, tmp_path, capsys):
    main([str(path), "--csv", str(out := tmp_path / "out.csv")])
    head, *rows = csv.reader(out.read_text().splitlines())
    ids, p50, p90 = np.array(rows, int).T
    assert head == ["job", "p50_seconds", "p90_seconds"]
    assert ids.tolist() == list(range(1, JOBS + 1))
    assert (p50 >= 0).all() and (p90 >= p50).all()
    jobs = replayed[0].jobs
    error = np.nanmean(np.abs(log_minutes(p50) - log_minutes(jobs.start - jobs.eligible))[180:])
    assert f"log(1 + minutes) | {error:.3f} |" in capsys.readouterr().out


def test_a_log_of_one_job_that_is_larger_than_its_machine_and_never_ran(tmp_path, capsys):
    (path := tmp_path / "log.swf").write_text("; MaxProcs: 4\n7 0 -1 -1 -1 -1 -1 9 -1 -1 5 1 -1 -1 -1 -1 -1 -1\n")
    main([str(path), "--csv", str(out := tmp_path / "out.csv")])
    assert out.read_text() == "job,p50_seconds,p90_seconds\n7,0,0\n"
    assert "0 are scored" in capsys.readouterr().out


def test_wrong_paths_are_refused_at_once(path, tmp_path):
    with pytest.raises(SystemExit, match=r"none\.swf: It cannot be read: No such file"):
        main([str(tmp_path / "none.swf")])
    with pytest.raises(SystemExit, match=r"out\.csv: It cannot be written"):
        main([str(path), "--csv", str(tmp_path / "none" / "out.csv")])
    with pytest.raises(SystemExit, match="the log itself"):
        main([str(path), "--csv", str(path)])


def test_the_baseline_is_the_median_of_two_weeks_by_size():
    eligible = np.array([0, 0, 0, 0, 1000, 20 * DAY])
    jobs = Jobs.of([3, 4, 4, 1, 4, 4], eligible=eligible, start=eligible + np.array([10, 20, 90, 500, 0, 0]))
    assert baseline(jobs).tolist() == [0, 0, 0, 0, 20, 0]


@pytest.mark.skipif(not DEFAULT_LOG.exists(), reason="the KTH log is not in ../shared/samples")
def test_on_the_start_of_a_real_log_it_beats_the_baseline():
    log = read_swf(DEFAULT_LOG).log
    assert (len(log.jobs), log.capacity) == (28_489, 100)
    jobs = log.jobs[:1500]
    waits = log_minutes(jobs.start - jobs.eligible)
    ours, simple = (np.abs(log_minutes(it) - waits)[450:].mean() for it in (replay(Log(jobs, 100)).p50, baseline(jobs)))
    assert ours < 0.9 * simple
