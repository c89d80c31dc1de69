from celery import shared_task

from jobs.usage.ledger import follow_time_zone, renew_checkpoint

RESPLIT_SECONDS = 20  # less than the time between two runs of the task


@shared_task
def account() -> None:
    follow_time_zone(RESPLIT_SECONDS)
    renew_checkpoint()
