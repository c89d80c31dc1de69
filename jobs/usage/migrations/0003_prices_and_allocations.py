from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("usage", "0002_resize_of_unknown_size"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.RemoveConstraint(
            model_name="budget",
            name="budget_above_zero",
        ),
        migrations.RemoveConstraint(
            model_name="budget",
            name="one_budget_per_person",
        ),
        migrations.RemoveConstraint(
            model_name="budget",
            name="one_budget_per_project",
        ),
        migrations.AddField(
            model_name="budget",
            name="currency",
            field=models.CharField(blank=True, default="", max_length=16),
        ),
        migrations.AddField(
            model_name="budget",
            name="first_day",
            field=models.DateField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="budget",
            name="last_day",
            field=models.DateField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="budget",
            name="money",
            field=models.DecimalField(blank=True, decimal_places=2, max_digits=14, null=True),
        ),
        migrations.AddField(
            model_name="price",
            name="one_spelling",
            field=models.BooleanField(default=True),  # for the stored prices, which each covered only their spelling
        ),
        migrations.AlterField(
            model_name="price",
            name="one_spelling",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="price",
            name="partition",
            field=models.CharField(blank=True, default="", max_length=255),
        ),
        migrations.AddField(
            model_name="price",
            name="qos",
            field=models.CharField(blank=True, default="", max_length=255, verbose_name="QOS"),
        ),
        migrations.AlterField(
            model_name="budget",
            name="gpu_hours",
            field=models.FloatField(blank=True, null=True, verbose_name="GPU-hours"),
        ),
        migrations.AlterField(
            model_name="budget",
            name="period",
            field=models.CharField(
                choices=[
                    ("day", "Each day"),
                    ("week", "Each week"),
                    ("month", "Each month"),
                    ("dates", "Between two dates"),
                ],
                default="month",
                max_length=8,
            ),
        ),
        migrations.AddConstraint(
            model_name="budget",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("currency", ""), ("gpu_hours__gt", 0), ("gpu_hours__isnull", False), ("money", None)),
                    models.Q(
                        ("gpu_hours", None),
                        ("money__gt", 0),
                        ("money__isnull", False),
                        models.Q(("currency", ""), _negated=True),
                    ),
                    _connector="OR",
                ),
                name="budget_in_hours_or_money",
            ),
        ),
        migrations.AddConstraint(
            model_name="budget",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(models.Q(("period", "dates"), _negated=True), ("first_day", None), ("last_day", None)),
                    models.Q(
                        ("first_day__isnull", False),
                        ("first_day__lte", models.F("last_day")),
                        ("last_day__isnull", False),
                        ("period", "dates"),
                    ),
                    _connector="OR",
                ),
                name="budget_recurs_or_has_dates",
            ),
        ),
        migrations.AlterConstraint(
            model_name="budget",
            name="budget_of_a_person_or_project",
            constraint=models.CheckConstraint(
                condition=models.Q(("user", None), ("project", ""), _connector="XOR"),
                name="budget_of_a_person_or_project",
            ),
        ),
    ]
