import re
from contextlib import closing
from types import SimpleNamespace

import pytest
from django.db import DatabaseError, OperationalError

from fleet import db
from fleet.models import Provider
from tests.support.tools import ROOT


def test_only_the_dialects_ask_which_database_is_in_use():
    """A difference between SQLite and PostgreSQL is a member of `fleet.db.Dialect`, or a Django feature flag."""
    sources = [path for app in ("dashboard", "fleet", "jobs") for path in (ROOT / app).rglob("*.py")]
    asking = [
        path.relative_to(ROOT).as_posix()
        for path in sources
        if "migrations" not in path.parts and re.search(r"connection\S*\.vendor\b", path.read_text())
    ]
    assert asking == ["fleet/db.py"]


@pytest.fixture
def outage(monkeypatch):
    """Makes a step that fails for so many seconds, on a clock that only sleeping moves."""
    clock = SimpleNamespace(now=0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(db, "time", clock)

    def step_failing_for(seconds):
        def step():
            if clock.now < seconds:
                raise OperationalError("the database is starting up")
            return "stored"

        return step

    return step_failing_for


def test_a_step_is_repeated_through_a_short_outage(outage):
    assert db.retry_during_outage(outage(db.OUTAGE_RETRY_SECONDS)) == "stored"


def test_a_long_outage_is_an_error(outage):
    with pytest.raises(OperationalError):
        db.retry_during_outage(outage(2 * db.OUTAGE_RETRY_SECONDS))


@pytest.mark.django_db
def test_a_step_inside_a_transaction_is_not_repeated(outage):
    with pytest.raises(OperationalError):
        db.retry_during_outage(outage(1))


@pytest.mark.both_databases
@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(("read", "error"), [(1, KeyError), (3, DatabaseError)], ids=["the caller's", "a query's"])
def test_an_error_among_queries_that_are_sent_ahead_leaves_the_connection_usable(read, error):
    queries = [("SELECT 1", ()), ("SELECT 2", ()), ("SELECT nothing_here", ())]
    with pytest.raises(error), db.snapshot(), closing(db.dialect().fetch_each(queries)) as results:
        assert [next(results) for _ in range(read)] == [[(1,)]]
        raise KeyError
    assert Provider.objects.count() == 0
