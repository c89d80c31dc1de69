import logging
import time
from typing import Any

from celery import beat
from django.db import Error, connection

from fleet.actions.schedule import sweep_actions
from fleet.broker import POLL_QUEUE, nudge
from fleet.polling.schedule import dispatch_due_feeds

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.5
PRUNE_SECONDS = 3600


class Scheduler(beat.Scheduler):
    """Its schedule is the database, read at every tick: a change needs no restart, and no backlog builds up."""

    def setup_schedule(self) -> None:
        self.prune_at = time.monotonic() + 600

    def tick(self, *args: Any, **kwargs: Any) -> float:
        try:
            sweep_actions()
            dispatch_due_feeds()
        except Error as error:
            logger.warning("The database is not answering: %s", " ".join(str(error).split()))
            connection.close()
            return 4 * TICK_SECONDS
        if time.monotonic() >= self.prune_at:
            self.prune_at = time.monotonic() + PRUNE_SECONDS
            nudge("dashboard.retention.prune", POLL_QUEUE)
        return TICK_SECONDS
