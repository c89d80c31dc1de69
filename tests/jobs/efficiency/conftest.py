import pytest


@pytest.fixture
def two_samples_suffice(monkeypatch):
    """A verdict otherwise takes ten polls and five minutes, as in `test_verdicts_on_a_job_that_has_ended`."""
    monkeypatch.setattr("jobs.efficiency.advice.ENOUGH_SAMPLES", 2)
    monkeypatch.setattr("jobs.models.IDLE_AFTER_START", 0)
