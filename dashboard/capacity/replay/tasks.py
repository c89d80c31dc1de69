from typing import Any

from celery import shared_task, signals

from dashboard.capacity.replay import worker


@shared_task
def replay() -> None:
    worker.work_off()


@signals.worker_shutting_down.connect
def hand_back(**signal: Any) -> None:
    worker.stopping.set()
