import pytest

from tests.jobs.usage.conftest import clock, store

__all__ = ["clock", "store"]


@pytest.fixture
def listing(script, poll, clock):
    """Polls these jobs at a time of 10 March 2024, or of the day that is given."""

    def run(when, *jobs):
        clock(when if " " in when else f"2024-03-10 {when}")
        script.jobs = list(jobs)
        poll()

    return run
