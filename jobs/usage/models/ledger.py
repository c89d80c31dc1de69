from django.db import models

from fleet.models import Provider
from jobs.models import Attempt


class Entry(models.Model):
    """What one ended attempt has added to the totals, so that it can be taken back exactly. It outlives its job."""

    id = models.BigIntegerField(primary_key=True)  # the attempt's
    provider = models.ForeignKey(Provider, models.CASCADE, related_name="+", db_index=False)
    identity = models.BigIntegerField(db_index=True)  # a hash of its provider and native id
    run = models.BinaryField()  # a Run
    zone = models.CharField(max_length=64, db_index=True)  # in which it was split
    parts = models.BinaryField()  # its Parts
    first_day = models.DateField()
    last_day = models.DateField(db_index=True)
    written_at = models.DateTimeField(db_index=True)


class Total(models.Model):
    """The sum of a provider's entries for one day or month. `cut` says which of the three names tell rows apart."""

    key = models.BigIntegerField(unique=True)  # a hash of the next seven
    cut = models.CharField(max_length=8)
    monthly = models.SmallIntegerField()  # 0 or 1: SQLite does not search an index for Django's test of a boolean
    start = models.IntegerField()  # the first day's ordinal
    provider = models.ForeignKey(Provider, models.CASCADE, related_name="+", db_index=False)
    owner = models.CharField(max_length=255, blank=True)
    project = models.CharField(max_length=255, blank=True)
    model = models.CharField(max_length=255, blank=True)
    figures = models.BinaryField()  # Figures
    waits = models.BinaryField()  # packed and sorted

    class Meta:
        indexes = [
            models.Index(fields=["cut", "monthly", "start"]),
            models.Index(fields=["owner", "cut", "monthly", "start"]),
            models.Index(fields=["project", "cut", "monthly", "start"]),
        ]


class Checkpoint(models.Model):
    """The sums of the attempts that were live at one moment, in one cut. All rows are written together."""

    cut = models.CharField(max_length=8, primary_key=True)
    at = models.DateTimeField()
    zone = models.CharField(max_length=64)
    content = models.BinaryField()


class Resize(models.Model):
    """A run's earlier GPU count, which is otherwise lost where a provider names no nodes."""

    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="+")
    until = models.DateTimeField()
    gpus = models.IntegerField(null=True)  # None where history says only that the run went on
