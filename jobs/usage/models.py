from django.conf import settings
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


class Price(models.Model):
    model = models.CharField("GPU model", max_length=255)
    per_hour = models.DecimalField("price of a GPU-hour", max_digits=12, decimal_places=4)
    currency = models.CharField(max_length=16)
    since = models.DateField("from", null=True, blank=True)

    def __str__(self) -> str:
        return f"the price of {self.model}" + (f" from {self.since}" if self.since else "")


class Period(models.TextChoices):
    DAY = "day"
    WEEK = "week"
    MONTH = "month"


class Budget(models.Model):
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, null=True, blank=True, verbose_name="person")
    project = models.CharField(max_length=255, blank=True)
    gpu_hours = models.FloatField("GPU-hours")
    period = models.CharField("per", max_length=8, choices=Period, default=Period.MONTH)

    class Meta:
        constraints = [
            models.CheckConstraint(
                condition=models.Q(user=None) ^ models.Q(project=""),
                name="budget_of_a_person_or_project",
                violation_error_message="Give either a person or a project.",
            ),
            models.CheckConstraint(
                condition=models.Q(gpu_hours__gt=0),
                name="budget_above_zero",
                violation_error_message="A budget is more than 0 GPU-hours.",
            ),
            models.UniqueConstraint(
                fields=["user", "period"],
                name="one_budget_per_person",
                violation_error_message="That person already has a budget for this period.",
                condition=models.Q(project=""),
            ),
            models.UniqueConstraint(
                fields=["project", "period"],
                name="one_budget_per_project",
                violation_error_message="That project already has a budget for this period.",
                condition=~models.Q(project=""),
            ),
        ]

    def __str__(self) -> str:
        return f"the budget of {self.subject} per {self.period}"

    @property
    def subject(self) -> str:
        return self.user.get_username() if self.user else self.project

    @property
    def scope(self) -> str:
        return "person" if self.user_id else "project"
