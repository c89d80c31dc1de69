from django.db import models

from fleet.models import Provider


class StoredOutlook(models.Model):
    """One row for a whole queue: one job's start moves every place behind it, and so would rewrite every row."""

    provider = models.OneToOneField(Provider, models.CASCADE, related_name="+")
    made_at = models.DateTimeField()
    text = models.TextField()  # an `Outlook` as JSON


class StoredPriorities(models.Model):
    provider = models.OneToOneField(Provider, models.CASCADE, related_name="+")
    text = models.TextField()  # a `Priorities` as JSON
