from celery import shared_task

from jobs.usage.ledger import follow_time_zone, renew_checkpoint

TURN_SECONDS = 20  # less than the time between two nudges


@shared_task
def account() -> None:
    follow_time_zone(TURN_SECONDS)
    renew_checkpoint()
