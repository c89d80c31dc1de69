from django.apps import AppConfig


class CapacityConfig(AppConfig):
    name = "jobs.capacity"

    def ready(self) -> None:
        from fleet.config import provider_deleting
        from fleet.metrics.history import past_recorded
        from fleet.node_intervals import history_changed
        from jobs.capacity import corrections, metering

        history_changed.connect(corrections.note)
        past_recorded.connect(metering.rewind)
        provider_deleting.connect(metering.hand_over)
