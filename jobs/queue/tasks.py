from celery import shared_task

from jobs.queue.worker import update_outlooks


@shared_task
def look_ahead() -> None:
    update_outlooks()
