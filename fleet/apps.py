from django.apps import AppConfig


class FleetConfig(AppConfig):
    name = "fleet"

    def ready(self) -> None:
        from fleet.actions.nodes import NodeTargets
        from fleet.actions.quotas import QuotaTargets
        from fleet.actions.targets import register_targets
        from fleet.metrics import store as metrics
        from fleet.polling import quotas
        from fleet.polling.nodes import prepare_listing
        from fleet.polling.stores import feed_failed, register_store
        from fleet.providers.reports import Metrics, MetricsHistory, NodeListing, QuotaListing

        register_store(NodeListing, prepare_listing)
        register_store(Metrics, metrics.prepare_metrics)
        register_store(MetricsHistory, metrics.prepare_history)
        register_store(QuotaListing, quotas.prepare_listing)
        feed_failed.connect(metrics.expire_readings)
        register_targets(NodeTargets())
        register_targets(QuotaTargets())
