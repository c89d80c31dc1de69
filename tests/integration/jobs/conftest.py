"""These tests share fixtures with the in-process tests of the same code."""

from tests.jobs.sync.conftest import written
from tests.jobs.usage.conftest import clock, hours_ago, look, store

__all__ = ["clock", "hours_ago", "look", "store", "written"]
