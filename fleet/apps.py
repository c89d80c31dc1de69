from django.apps import AppConfig
from django.db.backends.signals import connection_created


class FleetConfig(AppConfig):
    name = "fleet"

    def ready(self) -> None:
        from fleet.actions.targets import NodeTargets, QuotaTargets, register_targets
        from fleet.db import announce_writes, turn_off_jit
        from fleet.metrics import store as metrics
        from fleet.polling import projects, stores
        from fleet.polling.engine import feed_failed, register_store
        from fleet.providers.reports import Metrics, MetricsHistory, NodeListing, ProjectListing, QuotaListing
        from fleet.reservations import ReservationTargets

        connection_created.connect(announce_writes)
        register_store(NodeListing, stores.prepare_nodes)
        register_store(Metrics, metrics.prepare_metrics)
        register_store(MetricsHistory, metrics.prepare_history)
        register_store(QuotaListing, stores.prepare_quotas)
        register_store(ProjectListing, projects.prepare_projects)
        feed_failed.connect(metrics.expire_readings)
        feed_failed.connect(projects.expire_people)
        register_targets(NodeTargets())
        register_targets(QuotaTargets())
        register_targets(ReservationTargets())
        connection_created.connect(turn_off_jit)
