from django.apps import AppConfig


class DemandConfig(AppConfig):
    name = "jobs.capacity.demand"

    def ready(self) -> None:
        from fleet.config import provider_deleting
        from jobs.capacity.demand import recording
        from jobs.queue.blockers import blockers_found

        blockers_found.connect(recording.record_look)
        provider_deleting.connect(recording.hand_over)
