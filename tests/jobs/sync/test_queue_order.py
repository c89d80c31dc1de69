from django.db import connection
from django.test.utils import CaptureQueriesContext

from jobs.queue.snapshot import take_snapshot
from tests.support.fake_slurm import boxed, job


def waiting(*priorities):
    return [job(job_id, "PENDING", priority=boxed(priority)) for job_id, priority in enumerate(priorities, 1)]


def test_priorities_that_only_grow_write_nothing_and_overtaking_writes_no_job(slurm, add_provider, poll):
    provider = add_provider(slurm.settings())

    def after(*priorities):
        slurm.jobs = waiting(*priorities)
        with CaptureQueriesContext(connection) as queries:
            poll("jobs")
        writes = [query["sql"] for query in queries if query["sql"].startswith(("INSERT", "UPDATE"))]
        written = {table for table in ("jobs_job", "jobs_queueorder") if any(f'"{table}"' in sql for sql in writes)}
        return [it.label for it in take_snapshot(provider).queued if it.wait.priority], written

    assert after(10, 30, 10, 0)[0] == ["2", "1", "3"]
    assert after(15, 35, 15, 0) == (["2", "1", "3"], set())
    assert after(15, 35, 40, 0) == (["3", "2", "1"], {"jobs_queueorder"})
