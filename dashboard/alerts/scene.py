"""What one evaluation knows about which data can be trusted. Each part is read when it is first needed."""

from functools import cached_property

from django.utils import timezone

from dashboard.alerts.delivery.audience import Audience
from dashboard.alerts.rules import Setting, settings_by_kind
from fleet.models import Machine, Provider
from fleet.polling.freshness import Freshness, freshness
from jobs.efficiency.attribution import Link
from jobs.models import GpuSummary, Job


class Scene:
    def __init__(self) -> None:
        self.now = timezone.now()
        self.sources: dict[int, Freshness] = {item.provider.pk: item for item in freshness()}
        self.current = {pk for pk, item in self.sources.items() if not item.stale and not item.provider.paused}
        feeds = [feed for item in self.sources.values() for feed in item.feeds]
        self.feeds = {(feed.provider_id, feed.name) for feed in feeds if feed.offered and not feed.stale}
        self.audience = Audience()
        self.just_ended: list[Job] | None = None  # read by the first check that needs them

    def provider(self, pk: int) -> Provider:
        return self.sources[pk].provider

    @cached_property
    def settings(self) -> dict[str, Setting]:
        return settings_by_kind()

    @cached_property
    def read_at(self) -> dict[int, float]:
        """By machine, for those whose GPU readings are current. Ask before loading summaries, which are then as new."""
        rows = Machine.objects.filter(gpus_until__gt=self.now).values_list("pk", "gpus_provider", "gpus_at")
        return {pk: at.timestamp() for pk, source, at in rows if at and (source, "metrics") in self.feeds}

    def is_current(self, summary: GpuSummary, provider_id: int) -> bool:
        """A summary outlasts a failed poll by a while, so its source must vouch for it too."""
        # Either way: once the clock is set back, a reading of any age lies in the future.
        if summary.util is None or abs(self.now.timestamp() - summary.at) >= summary.until - summary.at:
            return False
        if summary.link == Link.PLATFORM:
            return (provider_id, "metrics") in self.feeds
        return summary.machine in self.read_at and summary.at >= self.read_at[summary.machine]
