from django.conf import settings
from django.db import models
from django.db.models import Q


class Price(models.Model):
    """Never edited: a change is another row."""

    model = models.CharField("GPU model", max_length=255)
    partition = models.CharField(max_length=255, blank=True, default="")
    qos = models.CharField("QOS", max_length=255, blank=True, default="")
    per_hour = models.DecimalField("price of a GPU-hour", max_digits=12, decimal_places=4)
    currency = models.CharField(max_length=16)
    since = models.DateField("from", null=True, blank=True)  # None is from the beginning
    one_spelling = models.BooleanField(default=False)  # covers `model` only as spelt, as prices did in 0.1.0

    def __str__(self) -> str:
        scope = (f" in {self.partition}" if self.partition else "") + (f" with QOS {self.qos}" if self.qos else "")
        return f"the price of {self.model}{scope}" + (f" from {self.since}" if self.since else "")

    @property
    def day(self) -> int:
        return self.since.toordinal() if self.since else 0


class Period(models.TextChoices):
    DAY = "day", "Each day"
    WEEK = "week", "Each week"
    MONTH = "month", "Each month"
    DATES = "dates", "Between two dates"


_IN_HOURS = Q(gpu_hours__isnull=False, gpu_hours__gt=0, money=None, currency="")
_IN_MONEY = Q(money__isnull=False, money__gt=0, gpu_hours=None) & ~Q(currency="")
_RECURS = ~Q(period="dates") & Q(first_day=None, last_day=None)
_GRANT = Q(period="dates", first_day__isnull=False, last_day__isnull=False, first_day__lte=models.F("last_day"))


class Budget(models.Model):
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, null=True, blank=True, verbose_name="person")
    project = models.CharField(max_length=255, blank=True)
    gpu_hours = models.FloatField("GPU-hours", null=True, blank=True)
    money = models.DecimalField(max_digits=14, decimal_places=2, null=True, blank=True)
    currency = models.CharField(max_length=16, blank=True, default="")
    period = models.CharField(max_length=8, choices=Period, default=Period.MONTH)
    first_day = models.DateField(null=True, blank=True)
    last_day = models.DateField(null=True, blank=True)

    class Meta:
        # Uniqueness is the form's to check: the databases fold case differently, and 0.1.0 allowed namesakes.
        constraints = [
            models.CheckConstraint(condition=Q(user=None) ^ Q(project=""), name="budget_of_a_person_or_project"),
            models.CheckConstraint(condition=_IN_HOURS | _IN_MONEY, name="budget_in_hours_or_money"),
            models.CheckConstraint(condition=_RECURS | _GRANT, name="budget_recurs_or_has_dates"),
        ]

    def __str__(self) -> str:
        return f"the budget of {self.subject} {self.window}"

    @property
    def subject(self) -> str:
        return self.user.get_username() if self.user else self.project

    @property
    def scope(self) -> str:
        return "person" if self.user_id else "project"

    @property
    def limit(self) -> float:
        return float(self.money or self.gpu_hours or 0)

    @property
    def unit(self) -> str:
        return self.currency or "GPU-hours"

    @property
    def window(self) -> str:
        return f"from {self.first_day} to {self.last_day}" if self.first_day else f"per {self.period}"
