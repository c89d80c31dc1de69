"""Messages to workers. The database holds the work, so a message only wakes a worker, and may be lost."""

import logging

from celery import current_app

logger = logging.getLogger(__name__)

POLL_QUEUE = "polls"
ACTION_QUEUE = "actions"


def enqueue(task: str, queue: str, *args: int) -> bool:
    """False if the broker could not be reached."""
    try:
        current_app.send_task(task, args, queue=queue, expires=60, retry=False, ignore_result=True)
    except Exception as error:  # each transport raises its own kinds
        logger.warning("The broker took no message for %s: %s", task, error)
        return False
    return True


def enqueue_poll(feed_id: int) -> bool:
    return enqueue("fleet.tasks.poll_feed", POLL_QUEUE, feed_id)


def enqueue_action(action_id: int) -> bool:
    return enqueue("fleet.tasks.advance_action", ACTION_QUEUE, action_id)


def drop_oldest(queue: str, keep: int) -> None:
    """Messages are sent again while no worker takes them, and would otherwise pile up without end."""
    try:
        with current_app.pool.acquire(block=True) as broker:
            channel = broker.default_channel  # type: ignore[attr-defined]  # the stubs take it for a producer
            for _ in range(channel.queue_declare(queue).message_count - keep):
                channel.basic_get(queue, no_ack=True)
    except Exception as error:
        logger.warning("The broker's queue %s could not be shortened: %s", queue, error)
