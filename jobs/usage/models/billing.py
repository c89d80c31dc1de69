from django.conf import settings
from django.db import models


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
