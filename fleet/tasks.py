from celery import shared_task

from fleet import deletion
from fleet.actions import engine as actions
from fleet.polling import engine as polling


@shared_task
def poll_feed(feed_id: int) -> None:
    polling.poll(feed_id)


@shared_task
def advance_action(action_id: int) -> None:
    actions.advance(action_id)


@shared_task
def finish_deletions() -> None:
    deletion.finish_deletions()
