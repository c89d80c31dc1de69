"""GPU and host metrics, queried from a Prometheus that already scrapes the exporters."""

import time
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from fleet.providers.base import Adapter, FeedSpec, Finding, Support
from fleet.providers.errors import ProviderError
from fleet.providers.prometheus.client import SELECTOR_PATTERN, PrometheusClient
from fleet.providers.prometheus.metrics import fetch_history, fetch_metrics, history_imported
from fleet.providers.reports import Metrics, MetricsHistory
from fleet.providers.settings import Setting
from fleet.providers.utils.metrics_source import ACCESS_SETTINGS, access_problems, metrics_findings


class PrometheusAdapter(Adapter):
    kind = "prometheus"
    title = "Prometheus"
    settings = (
        Setting(
            "url",
            "url",
            "Address",
            "Of Prometheus, VictoriaMetrics or Mimir, with any path that comes before /api/v1.",
            required=True,
            example="http://prometheus.example.org:9090",
        ),
        *ACCESS_SETTINGS,
        Setting("headers", "secret", "Headers", "One a line.", example="X-Scope-OrgID: lab", headers=True),
        Setting(
            "node_label",
            "text",
            "Node label",
            "The label that names a series' node. Default: its host name label, else its instance.",
            pattern=r"[a-zA-Z_]\w{0,127}",
            example="node",
        ),
        Setting(
            "selector",
            "text",
            "Selector",
            "Label matchers that are added to every query.",
            pattern=SELECTOR_PATTERN,
            example='cluster="hpc"',
        ),
        Setting(
            "max_age",
            "integer",
            "Oldest current sample",
            "Seconds after which a target with no new sample is stale. Keep it above the scrape interval.",
            default=150,
            minimum=5,
            maximum=3600,
        ),
        Setting(
            "backfill_hours",
            "integer",
            "History to import",
            "Hours of past readings to read at first. 0 for none.",
            default=24,
            maximum=720,
        ),
    )
    feeds = (FeedSpec("metrics"), FeedSpec("backfill", every=20, essential=False))
    support = Support(("nodes", "metrics"), "the real server (2.42)")
    default_interval = 30

    @classmethod
    def settings_problems(cls, values: Mapping[str, Any]) -> dict[str, str]:
        return access_problems(values)

    @cached_property
    def client(self) -> PrometheusClient:
        return PrometheusClient(self.config, self.deadline)

    def test_connection(self) -> list[Finding]:
        try:
            report = self._metrics()
        except ProviderError as error:
            return [Finding("error", str(error))]
        reached = Finding("ok", f"The query API answers{f' ({self.describe()})' if self.describe() else ''}.")
        return [reached, *metrics_findings(report), *(Finding("warning", text) for text in report.notices)]

    def describe(self) -> str:
        return f"version {self.facts['version']}" if self.facts.get("version") else ""

    def fetch(self, feed: str) -> Metrics | MetricsHistory:
        self.facts.setdefault("first_polled", int(time.time()))
        if feed == "metrics":
            return self._metrics()
        if history_imported(self.config, self.facts):
            return MetricsHistory(readings=[])
        return fetch_history(self.client, self.config, self.facts)

    def _metrics(self) -> Metrics:
        report = fetch_metrics(self.client, self.config, self.facts)
        if "version" not in self.facts:
            self.facts["version"] = self.client.version()
        return report
