"""Keeping PostgreSQL's planner from taking the job tables for far smaller than they are."""

from django.db import connection

from jobs.models import Allocation, Attempt, Job

FEW_PAGES = 20


def renew_outgrown_statistics() -> None:
    """Autovacuum cannot see a first poll's rows until it commits, and may even record their tables as empty.

    A join that is planned meanwhile compares every pair of rows, which takes minutes.
    """
    if connection.vendor != "postgresql":
        return
    pages = "pg_relation_size(oid) / current_setting('block_size')::int"
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT relname FROM pg_class WHERE oid = ANY(%s::regclass[]) "
            f"AND ((reltuples = 0 AND relpages > 0) OR {pages} > 2 * relpages + %s)",
            [[model._meta.db_table for model in (Job, Attempt, Allocation)], FEW_PAGES],
        )
        for (table,) in cursor.fetchall():
            cursor.execute(f"ANALYZE (SKIP_LOCKED) {connection.ops.quote_name(table)}")
