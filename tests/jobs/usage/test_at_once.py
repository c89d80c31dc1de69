"""Real transactions side by side."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from django.db import connection, transaction

from fleet.models import Provider
from jobs.models import Job
from jobs.usage import ledger
from tests.jobs.usage.conftest import hours, past, usage


@pytest.mark.scaled  # SQLite has one writer at a time
@pytest.mark.django_db(transaction=True)
def test_polls_recounts_and_reports_at_once_count_each_job_once(script, poll, store):
    script.jobs = [past(str(number), end=None, state="running", listed=True) for number in range(20)]
    poll()

    def end_jobs():
        for number in range(20):
            with transaction.atomic():
                Provider.objects.get().lock()
                store(past(str(number), listed=True))

    def recount():
        for _ in range(20):
            ledger.record_all(Job.objects.all())

    def read():
        return {line.jobs for _ in range(20) for line in usage().values()}

    def alone(work):
        with closing(connection):
            return work()

    with ThreadPoolExecutor(5) as pool:
        *_, seen = pool.map(alone, [end_jobs, end_jobs, recount, recount, read])
    assert (seen, hours()) == ({20}, {"alice": 40})
