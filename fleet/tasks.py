from celery import shared_task

from fleet import deletion
from fleet.actions import engine as actions
from fleet.polling import rounds


@shared_task
def poll_feed(feed_id: int) -> None:
    rounds.poll_due(feed_id)


@shared_task
def advance_action(action_id: int) -> None:
    actions.advance(action_id)


@shared_task
def finish_deletions() -> None:
    deletion.finish_deletions()
