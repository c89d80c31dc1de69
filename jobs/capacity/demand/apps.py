"""The receivers import late: beat and the worker for actions have no use for the model of the queue."""

from typing import Any

from django.apps import AppConfig


def _record_look(**signal: Any) -> None:
    from jobs.capacity.demand.recording import record_look

    record_look(**signal)


def _hand_over(**signal: Any) -> None:
    from jobs.capacity.demand.recording import hand_over

    hand_over(**signal)


class DemandConfig(AppConfig):
    name = "jobs.capacity.demand"

    def ready(self) -> None:
        from fleet.config import provider_deleting
        from jobs.queue.signals import blockers_found

        blockers_found.connect(_record_look)
        provider_deleting.connect(_hand_over)
