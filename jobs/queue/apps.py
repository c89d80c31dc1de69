from django.apps import AppConfig


class QueueConfig(AppConfig):
    name = "jobs.queue"

    def ready(self) -> None:
        from fleet.polling.engine import register_store
        from fleet.providers.reports import Priorities
        from jobs.queue.priorities import prepare_priorities

        register_store(Priorities, prepare_priorities)
