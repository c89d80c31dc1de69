from celery import shared_task

from jobs.usage.ledger import catch_up


@shared_task
def account() -> None:
    catch_up(20)  # seconds: less than the time between two runs of the task
