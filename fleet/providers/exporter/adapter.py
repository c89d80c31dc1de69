"""GPU and host metrics, scraped straight from their exporters."""

from collections.abc import Mapping
from typing import Any

from fleet.providers.base import Adapter, FeedSpec, Finding, Support
from fleet.providers.errors import ProviderError
from fleet.providers.exporter.client import expand_targets
from fleet.providers.exporter.metrics import scrape_all
from fleet.providers.identity import ClusterIdentity
from fleet.providers.reports import Metrics, TargetFailure
from fleet.providers.settings import Setting, check_url, target_lines
from fleet.providers.utils.metrics_source import ACCESS_SETTINGS, access_problems, metrics_findings
from fleet.providers.utils.text import counted


class ExporterAdapter(Adapter):
    kind = "exporter"
    title = "Metrics exporters"
    settings = (
        Setting(
            "targets",
            "targets",
            "Targets",
            "One address a line, with host ranges. Where a page names the wrong host, add the node's name after it.",
            required=True,
            example="http://gpu[01-40]:9400/metrics",
        ),
        Setting("timeout", "integer", "Time-out", "Seconds to wait for one target.", default=10, minimum=1, maximum=45),
        *ACCESS_SETTINGS,
    )
    feeds = (FeedSpec("metrics"),)
    support = Support(("nodes", "metrics"), "captured pages of real exporters")
    default_interval = 30  # dcgm-exporter renews its values every 30 seconds

    @classmethod
    def settings_problems(cls, values: Mapping[str, Any]) -> dict[str, str]:
        problems = access_problems(values)
        try:
            for target in expand_targets(values["targets"]):
                check_url(target.url)
        except ValueError as error:
            problems["targets"] = str(error)
        return problems

    def identity(self) -> ClusterIdentity:
        return ClusterIdentity.of([sorted(target_lines(self.config["targets"]))])

    def test_connection(self) -> list[Finding]:
        try:
            report = self.fetch("metrics")
        except ProviderError as error:
            return [Finding("error", str(error))]
        answered = len({reading.source for reading in report.readings})
        summary = f"Read {answered:,} of {counted(answered + len(report.failures), 'target')}: {self.describe()}."
        return [Finding("ok", summary), *metrics_findings(report)]

    def describe(self) -> str:
        return ", ".join(self.facts.get("exporters", ()))

    def fetch(self, feed: str) -> Metrics:
        targets = expand_targets(self.config["targets"])
        cards = list(self.facts.get("cards", ()))  # by target, as of its last page
        if len(cards) != len(targets):
            cards = [0] * len(targets)
        outcomes = scrape_all(targets, tuple(cards), self.config, self.deadline)
        report = Metrics(readings=[])
        exporters = set(self.facts.get("exporters", ()))
        for position, (target, outcome) in enumerate(zip(targets, outcomes, strict=True)):
            if isinstance(outcome, ProviderError):
                report.failures.append(TargetFailure(target.url, str(outcome)))
                continue
            report.readings += outcome.readings
            exporters |= outcome.exporters
            if outcome.cards is not None:
                cards[position] = outcome.cards
        if not report.readings and isinstance(error := outcomes[0], ProviderError):
            lead = f"None of the {len(targets):,} targets gave readings. " if len(targets) > 1 else ""
            raise ProviderError(error.cause, f"{lead}{targets[0].url}: {error}", retry_after=error.retry_after)
        self.facts.update(exporters=sorted(exporters), cards=cards)
        return report
