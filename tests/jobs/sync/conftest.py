"""Counting the rows that a poll writes."""

from collections import Counter

import pytest
from django.db import connection

TABLES = ("jobs_job", "jobs_attempt", "jobs_allocation", "jobs_jobevent", "fleet_node", "fleet_changecounter")


@pytest.fixture
def written(db):
    """Gives the rows written to each table since it was last called, as the database counts them."""
    cursor, last = connection.cursor(), [Counter()]
    query = "SELECT relname, n_tup_ins + n_tup_upd + n_tup_del FROM pg_stat_xact_user_tables"
    if connection.vendor == "sqlite":
        query = "SELECT name, count(*) FROM writes GROUP BY name"
        cursor.execute("CREATE TEMP TABLE writes (name)")
        for table in TABLES:
            for verb in ("INSERT", "UPDATE", "DELETE"):
                note = f"INSERT INTO writes VALUES ('{table}')"
                cursor.execute(f"CREATE TEMP TRIGGER {table}_{verb} AFTER {verb} ON {table} BEGIN {note}; END")

    def since():
        cursor.execute(query)
        before, last[0] = last[0], Counter({name: rows for name, rows in cursor.fetchall() if name in TABLES})
        return last[0] - before

    since()  # PostgreSQL's counts include earlier transactions that it has not yet handed in
    return since
