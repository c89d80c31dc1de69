from celery import shared_task

from dashboard.alerts import evaluation
from dashboard.alerts.delivery import outbox, sending


@shared_task
def evaluate() -> None:
    evaluation.evaluate()
    if sending.needs_sender():
        outbox.nudge_sender()


@shared_task
def deliver() -> None:
    sending.send_due()
