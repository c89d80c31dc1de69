"""What the queue's worker has found of GPUs that stood free while jobs waited. Times are epoch milliseconds."""

from django.db import models

from fleet.models import Provider

DAY, QUARTER = 86_400_000, 900_000


class LastLook(models.Model):
    """It holds until the next look. One provider of a cluster has one."""

    provider = models.OneToOneField(Provider, models.CASCADE, related_name="+")
    at = models.BigIntegerField()
    good_until = models.BigIntegerField()  # a later look leaves the time between unwatched
    findings = models.TextField()  # JSON: a list of `Finding`


class FreeDay(models.Model):
    """The GPU-milliseconds of one day in UTC, by cause. Every time zone's days begin at one of its quarter hours."""

    provider = models.ForeignKey(Provider, models.CASCADE, related_name="+", db_index=False)
    day = models.IntegerField(db_index=True)  # since 1970
    model = models.CharField(max_length=255, blank=True)
    partitions = models.TextField(blank=True)  # all those of the GPUs' nodes, joined by commas
    watched = models.BigIntegerField(default=0)  # plain milliseconds, in the row that has neither of the last two
    quota = models.BigIntegerField(default=0)
    reserved = models.BigIntegerField(default=0)
    scattered = models.BigIntegerField(default=0)
    cpus_or_memory = models.BigIntegerField(default=0)
    other_partition = models.BigIntegerField(default=0)
    unknown = models.BigIntegerField(default=0)
    other_model = models.BigIntegerField(default=0)
    quarters = models.TextField(default="{}")  # JSON: for each of those columns, its parts by quarter of an hour
