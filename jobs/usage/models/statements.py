"""Closed months. Once closed, nothing here is updated. Nothing refers to a job or a provider: those come and go."""

from django.db import models


class _Closed(models.Manager["Statement"]):
    def get_queryset(self) -> models.QuerySet["Statement"]:
        return super().get_queryset().filter(unfinished=False)


class Statement(models.Model):
    month = models.DateField()  # its first day
    # In the order of closing. Two months that were closed at once would otherwise both take the same adjustments.
    number = models.PositiveIntegerField()
    time_zone = models.CharField(max_length=64)
    closed_at = models.DateTimeField()
    closed_by = models.CharField(max_length=150)
    unfinished = models.BooleanField(default=False)  # its items are still being stored, so its month is not closed

    objects = _Closed()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=[name], condition=models.Q(unfinished=False), name=f"one_statement_a_{name}")
            for name in ("month", "number")
        ]


class StatementLine(models.Model):
    """What a project is billed in one currency, or a correction of that. A draft's lines are not saved."""

    statement = models.ForeignKey(Statement, models.CASCADE, related_name="lines")
    month = models.DateField()  # in which the hours were used: earlier than the statement's for an adjustment
    project = models.CharField(max_length=255, blank=True)
    currency = models.CharField(max_length=16, blank=True)  # blank for hours with no price
    gpu_hours = models.DecimalField(max_digits=20, decimal_places=4)
    cost = models.DecimalField(max_digits=24, decimal_places=2)
    # Not billed, and never adjusted. A project's first line has them.
    suspended_gpu_hours = models.DecimalField(max_digits=20, decimal_places=4, default=0)
    uncertain_gpu_hours = models.DecimalField(max_digits=20, decimal_places=4, default=0)
    unknown_size_hours = models.DecimalField(max_digits=20, decimal_places=4, default=0)
    # As at closing: the project that the name is or is joined to, and then those above it. None if that was not kept.
    within = models.JSONField(null=True)
    cost_centre = models.CharField(max_length=64, blank=True, default="")

    @property
    def belongs_to(self) -> str:
        return self.within[0] if self.within else ""


class LineShare(models.Model):
    """The sum of one owner's items in a line. Someone who sees only a part of a statement reads that from these."""

    statement = models.ForeignKey(Statement, models.CASCADE, related_name="+", db_index=False)
    month = models.DateField()
    key = models.TextField(blank=True)  # the project, casefolded
    project = models.CharField(max_length=255, blank=True)  # as its provider spells it
    currency = models.CharField(max_length=16, blank=True)
    provider_id = models.BigIntegerField()
    owner = models.CharField(max_length=255, blank=True)
    gpu_hours = models.FloatField()
    cost = models.FloatField()
    suspended_gpu_hours = models.FloatField()
    uncertain_gpu_hours = models.FloatField()
    unknown_size_hours = models.FloatField()

    class Meta:
        indexes = [models.Index(fields=["statement", "key"]), models.Index(fields=["owner", "statement"])]


class ItemBatch(models.Model):
    """Some of the runs behind a project's lines. They are packed, so that closing has few rows to write."""

    statement = models.ForeignKey(Statement, models.CASCADE, related_name="+")
    month = models.DateField(db_index=True)
    project = models.TextField(blank=True)  # casefolded
    items = models.BinaryField()  # a list of Items
