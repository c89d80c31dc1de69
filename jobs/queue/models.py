from django.db import models

from fleet.models import Provider
from jobs.models import Attempt


class StoredOutlook(models.Model):
    """One row for a whole queue: one job's start moves every place behind it, and so would rewrite every row."""

    provider = models.OneToOneField(Provider, models.CASCADE, related_name="+")
    made_at = models.DateTimeField()  # when it was last found to be so
    text = models.TextField()  # an `Outlook` as JSON
    fingerprint = models.BigIntegerField(default=0)


class OutlookSchedule(models.Model):
    """When a provider's queue is looked at next, and who is looking."""

    provider = models.OneToOneField(Provider, models.CASCADE, related_name="+")
    stamp = models.BigIntegerField(default=0)  # a fingerprint of the rows that the last look read
    rests_until = models.DateTimeField(null=True)  # not before this, even if they change
    due_at = models.DateTimeField(null=True)  # then at the latest, even if they do not
    lease = models.CharField(max_length=32, blank=True)
    leased_until = models.DateTimeField(null=True)
    record = models.TextField(blank=True)  # the last `TrackRecord` as JSON
    scored_at = models.DateTimeField(null=True)


class StoredModel(models.Model):
    """What was learned from the history of one `SharedPool`."""

    provider = models.ForeignKey(Provider, models.CASCADE, related_name="+", db_index=False)
    partition = models.CharField(max_length=255, blank=True)
    gpu_model = models.CharField(max_length=255, blank=True)
    data = models.BinaryField(null=True)  # None while there is too little history
    starts = models.IntegerField(default=0)  # in that history
    trained_at = models.DateTimeField(null=True)
    due_at = models.DateTimeField()  # when its history is read again

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["provider", "partition", "gpu_model"], name="one_model_per_pool")
        ]


class StoredForecast(models.Model):
    """An attempt's first forecast. The attempt itself says how that turned out."""

    provider = models.ForeignKey(Provider, models.CASCADE, related_name="+", db_index=False)
    attempt = models.OneToOneField(Attempt, models.CASCADE, related_name="forecast")
    made_at = models.DateTimeField()
    start_p50 = models.DateTimeField()
    start_p90 = models.DateTimeField()
    estimate = models.DateTimeField(null=True)  # the scheduler's first
    time_limit = models.IntegerField(null=True)  # the job's, in minutes
    withdrawn_at = models.DateTimeField(null=True)  # when the job was seen held, or with another limit

    class Meta:
        indexes = [models.Index(fields=["provider", "start_p90"], name="forecasts_by_bound")]


class StoredPriorities(models.Model):
    provider = models.OneToOneField(Provider, models.CASCADE, related_name="+")
    text = models.TextField()  # a `Priorities` as JSON
