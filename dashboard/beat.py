"""Celery beat's scheduler. It enqueues the polls and actions that are due, heartbeats and the periodic tasks."""

import logging
import time
from typing import Any

from celery import beat
from django.db import Error, connection
from django.db.models import Model
from django.utils import timezone

from dashboard.ops import heartbeats
from fleet.actions.engine import sweep_actions
from fleet.broker import POLL_QUEUE, enqueue
from fleet.models import Action, Feed
from fleet.polling.engine import dispatch_due_feeds
from jobs.failures.models import Failure

logger = logging.getLogger(__name__)

TICK_SECONDS, CAUSES_SECONDS = 0.5, 3
# Seconds until the first run, and between runs.
PERIODIC_TASKS = {
    "dashboard.alerts.tasks.evaluate": (1, 5),
    "dashboard.alerts.tasks.remind_of_lapsing_tokens": (60, 3600),
    "dashboard.people.tasks.link_later_owners": (20, 120),
    "dashboard.capacity.replay.tasks.replay": (15, 30),
    "dashboard.digests.tasks.write": (5, 300),
    "fleet.tasks.finish_deletions": (300, 3600),
    "dashboard.tasks.prune": (600, 3600),
    "jobs.capacity.tasks.add_up_days": (45, 3600),
    "jobs.capacity.tasks.add_up_energy": (20, 900),
    "jobs.failures.suspects.tasks.review": (10, 15),
    "jobs.queue.tasks.look_ahead": (2, 5),
    "jobs.sweeps.tasks.place_older_jobs": (2, 60),
    "jobs.usage.tasks.account": (2, 30),
}


def _anything_due(*models: type[Model]) -> bool:
    """In plain SQL: building the real queries twice a second would be most of what an idle beat does."""
    due = " OR ".join(f"EXISTS (SELECT 1 FROM {model._meta.db_table} WHERE due_at <= %s)" for model in models)
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {due}", [connection.ops.adapt_datetimefield_value(timezone.now())] * len(models))
        return bool(cursor.fetchone()[0])


class Scheduler(beat.Scheduler):
    """Its schedule is the database, read at every tick: a change needs no restart, and no backlog builds up."""

    def setup_schedule(self) -> None:
        self.heartbeat_at = self.causes_at = time.monotonic()
        self.due_at_by_task = {task: time.monotonic() + first for task, (first, _) in PERIODIC_TASKS.items()}

    def tick(self, *args: Any, **kwargs: Any) -> float:
        try:
            if _anything_due(Feed, Action):
                sweep_actions()
                dispatch_due_feeds()
            if time.monotonic() >= self.causes_at:
                self.causes_at = time.monotonic() + CAUSES_SECONDS
                if _anything_due(Failure):
                    enqueue("jobs.failures.tasks.find_causes", POLL_QUEUE)
            if time.monotonic() >= self.heartbeat_at:
                heartbeats.send()
                self.heartbeat_at = time.monotonic() + heartbeats.EVERY_SECONDS
        except Error as error:
            logger.warning("The database is not answering: %s", " ".join(str(error).split()))
            connection.close()
            return 4 * TICK_SECONDS
        for task, (_, every) in PERIODIC_TASKS.items():
            if time.monotonic() >= self.due_at_by_task[task]:
                self.due_at_by_task[task] = time.monotonic() + every
                enqueue(task, POLL_QUEUE)
        return TICK_SECONDS
