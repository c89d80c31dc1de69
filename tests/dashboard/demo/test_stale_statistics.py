"""A vacuum during a first poll sees none of its rows, and PostgreSQL then plans as if each table held one."""

import pytest
from django.db import connection

from fleet import db
from fleet.models import Provider
from jobs.models import Allocation, Attempt, Job
from jobs.sync import batch
from jobs.sync.batch import renew_outgrown_statistics
from jobs.usage import ledger


def rows_read():
    with connection.cursor() as cursor:
        cursor.execute("SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FROM pg_stat_xact_user_tables")
        return int(cursor.fetchone()[0])


@pytest.mark.scaled
@pytest.mark.parametrize("pages", [3, 40])
def test_counting_usage_stays_cheap_when_the_tables_are_believed_empty(connect, pages):
    connect()
    with connection.cursor() as cursor:
        cursor.execute(
            "UPDATE pg_class SET reltuples = 0, relpages = %s WHERE oid IN (SELECT relid FROM pg_stat_user_tables)",
            [pages],
        )
    before = rows_read()
    ledger.recount()
    # Each join may compare every pair of rows, but no more.
    assert 0 < rows_read() - before < 30 * Allocation.objects.count() ** 2


@pytest.mark.scaled
@pytest.mark.parametrize(("rows", "pages", "renewed"), [(0, 10**6, True), (-1, 0, True), (7, 10**6, False)])
def test_storing_jobs_renews_statistics_only_if_they_are_far_too_low(connect, monkeypatch, rows, pages, renewed):
    connect()
    monkeypatch.setattr(batch, "renew_outgrown_statistics", renew_outgrown_statistics)
    monkeypatch.setattr(db, "FEW_PAGES", 0)
    models = (Allocation, Attempt, Job)
    tables = [model._meta.db_table for model in models]
    with connection.cursor() as cursor:
        cursor.execute(
            "UPDATE pg_class SET reltuples = %s, relpages = %s WHERE relname = ANY(%s)", [rows, pages, tables]
        )
        batch.Batch(Provider.objects.first(), Job.objects.none())
        cursor.execute("SELECT reltuples FROM pg_class WHERE relname = ANY(%s) ORDER BY relname", [tables])
        assert [found for (found,) in cursor] == [model.objects.count() if renewed else rows for model in models]
