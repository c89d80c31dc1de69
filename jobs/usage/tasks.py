from celery import shared_task

from jobs.usage.ledger import catch_up
from jobs.usage.requests import tally_older_runs


@shared_task
def account() -> None:
    catch_up(20)  # seconds. With the next, less than the time between two runs of the task
    tally_older_runs(8)
