from celery import shared_task

from dashboard.alerts.notifications import register_stop_link
from dashboard.digests.sending import write_digests
from dashboard.digests.subscriptions import TOPIC, stop_link
from fleet import broker

register_stop_link(TOPIC, stop_link)  # the worker that sends mail loads this module too


@shared_task
def write() -> None:
    if write_digests():
        broker.enqueue("dashboard.digests.tasks.write", broker.POLL_QUEUE)
