"""The Celery app. Its broker is chosen in the settings, and its schedule is in beat.py."""

import os
from typing import Any

from celery import Celery, signals

from fleet.providers.utils.commands import end_running_commands

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dashboard.settings")
os.environ.setdefault("CELERY_SKIP_CHECKS", "1")  # they would load every page into every worker

# Each process loads only the tasks that it runs, which saves it some megabytes.
ACTION_TASKS = ["fleet.tasks", "dashboard.ops.heartbeats"]
POLL_TASKS = [
    "jobs.capacity.tasks",
    "jobs.failures.tasks",
    "jobs.failures.suspects.tasks",
    "jobs.queue.tasks",
    "jobs.sweeps.tasks",
    "jobs.usage.tasks",
    "dashboard.alerts.tasks",
    "dashboard.people.tasks",
    "dashboard.capacity.replay.tasks",
    "dashboard.digests.tasks",
    "dashboard.tasks",
]

app = Celery("gpudeck", include=[*ACTION_TASKS, *POLL_TASKS])
app.config_from_object("django.conf:settings", namespace="CELERY")
app.conf.update(
    beat_scheduler="dashboard.beat:Scheduler",
    broker_connection_max_retries=None,
    broker_connection_retry_on_startup=True,
    task_ignore_result=True,
    worker_enable_remote_control=False,
)


@signals.setup_logging.connect
def keep_djangos_logging(**signal: Any) -> None:
    """Celery leaves logging alone once this signal has a receiver."""


@signals.worker_shutting_down.connect
def end_commands(**signal: Any) -> None:
    end_running_commands()
