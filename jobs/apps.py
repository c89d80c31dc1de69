from django.apps import AppConfig


class JobsConfig(AppConfig):
    name = "jobs"

    def ready(self) -> None:
        from fleet.actions.targets import register_targets
        from fleet.configuration import provider_archived
        from fleet.metrics.store import gpus_read
        from fleet.models import Provider
        from fleet.polling.stores import register_store
        from fleet.providers.readings import JobMetrics
        from fleet.providers.reports import JobHistory, JobListing, JobUpdates
        from jobs.actions import JobTargets
        from jobs.gpu_use.own_readings import prepare_readings
        from jobs.gpu_use.summary import add_readings
        from jobs.start_action import ProviderTargets
        from jobs.store import feeds, missing
        from jobs.store.memory import StoredJobs
        from jobs.training.store import take_from_provider

        register_store(JobListing, feeds.prepare_listing)
        register_store(JobHistory, feeds.prepare_history)
        register_store(JobUpdates, feeds.prepare_updates)
        register_store(JobMetrics, prepare_readings)
        register_targets(JobTargets())
        register_targets(ProviderTargets())
        Provider.memory_of = StoredJobs
        feeds.training_reported.connect(take_from_provider)
        gpus_read.connect(add_readings)
        provider_archived.connect(missing.give_up_on_live_jobs)
