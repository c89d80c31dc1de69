from django.apps import AppConfig


class FleetConfig(AppConfig):
    name = "fleet"

    def ready(self) -> None:
        from fleet import quota_store
        from fleet.actions.nodes import NodeTargets
        from fleet.actions.quotas import QuotaTargets
        from fleet.actions.targets import register_targets
        from fleet.metrics import store as metrics
        from fleet.node_store import prepare_listing
        from fleet.polling.stores import feed_failed, register_store
        from fleet.providers.readings import Metrics, MetricsHistory
        from fleet.providers.reports import NodeListing, QuotaListing

        register_store(NodeListing, prepare_listing)
        register_store(Metrics, metrics.prepare_metrics)
        register_store(MetricsHistory, metrics.prepare_history)
        register_store(QuotaListing, quota_store.prepare_listing)
        feed_failed.connect(metrics.expire_readings)
        register_targets(NodeTargets())
        register_targets(QuotaTargets())
