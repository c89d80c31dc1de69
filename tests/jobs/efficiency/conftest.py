import pytest


@pytest.fixture
def two_samples_suffice(monkeypatch):
    """A verdict otherwise takes ten polls. `test_verdicts_on_a_job_that_has_ended` keeps that limit."""
    monkeypatch.setattr("jobs.efficiency.advice.ENOUGH_SAMPLES", 2)
