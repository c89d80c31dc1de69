from copy import copy
from datetime import datetime, timedelta

from django.db import models
from django.utils import timezone

from fleet.models.providers import Provider
from fleet.providers.reports import QuotaReport

SHORTEST_TRAIL = 1800  # seconds of use that a forecast needs
FURTHEST_FORECAST = timedelta(days=3650)
GPU_HOURS = "GPU-hours"
_IN_A_GPU_HOUR = {"GPU-minutes": 60, "GPU-seconds": 3600}


class Quota(models.Model):
    provider = models.ForeignKey(Provider, models.CASCADE, related_name="quotas")
    feed = models.CharField(max_length=32)
    key = models.CharField(max_length=255)
    subject = models.CharField(max_length=255)
    scope = models.CharField(max_length=255)
    title = models.CharField(max_length=255)
    unit = models.CharField(max_length=255, blank=True)
    limit = models.FloatField(null=True)
    unlimited = models.BooleanField(default=False)
    used = models.FloatField(null=True)
    reserved = models.FloatField(null=True)
    remaining = models.FloatField(null=True)
    accumulates = models.BooleanField(default=False)
    window = models.CharField(max_length=255, blank=True)
    resets_at = models.DateTimeField(null=True)
    fair_share = models.FloatField(null=True)
    members = models.JSONField(default=list)
    project = models.CharField(max_length=255, blank=True)
    details = models.JSONField(default=dict)
    ref = models.JSONField(default=dict)
    trail = models.JSONField(default=list)  # [epoch, spent] at points of the recent past
    fingerprint = models.BigIntegerField(default=0)
    observed_at = models.DateTimeField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["provider", "key"], name="one_quota_per_key")]

    def __str__(self) -> str:
        return f"{self.title} of {self.subject}"

    @property
    def left(self) -> float | None:
        if self.remaining is not None or self.limit is None or self.used is None:
            return self.remaining
        return max(0.0, self.limit - self.used - (self.reserved or 0))

    @property
    def share(self) -> float | None:
        """Used and reserved, as a part of the limit."""
        return (self.used + (self.reserved or 0)) / self.limit if self.limit and self.used is not None else None

    @property
    def spent(self) -> float | None:
        """A figure that grows with use."""
        return self.used if self.used is not None or self.remaining is None else -self.remaining

    @property
    def runs_out_at(self) -> datetime | None:
        """At the recent rate. None if that is not known, or if it lasts until it is reset."""
        if not (self.accumulates and self.trail and self.left and self.left > 0) or self.spent is None:
            return None
        now = timezone.now()
        since, spent_then = self.trail[0]
        seconds = now.timestamp() - since
        if seconds < SHORTEST_TRAIL or self.spent <= spent_then:
            return None
        lasts = self.left / (self.spent - spent_then) * seconds
        if lasts > (self.resets_at - now if self.resets_at else FURTHEST_FORECAST).total_seconds():
            return None
        return (now + timedelta(seconds=lasts)).replace(second=0, microsecond=0)

    def as_shown(self) -> "Quota":
        """For people, who read all GPU time in GPU-hours. The result must not be saved, or sent to the provider."""
        if not (each := _IN_A_GPU_HOUR.get(self.unit)):
            return self
        shown = copy(self)
        for name in ("limit", "used", "reserved", "remaining"):
            if (value := getattr(self, name)) is not None:
                setattr(shown, name, value / each)
        shown.unit, shown.trail = GPU_HOURS, [[at, spent / each] for at, spent in self.trail]
        return shown

    def as_report(self) -> QuotaReport:
        return QuotaReport(
            key=self.key,
            subject=self.subject,
            scope=self.scope,
            title=self.title,
            limit=self.limit,
            unlimited=self.unlimited,
            used=self.used,
            window=self.window,
            members=tuple(self.members),
            project=self.project,
            ref=self.ref,
        )
