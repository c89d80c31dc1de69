import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleet", "0017_reservation_records"),
        ("jobs", "0010_queue_order"),
        ("queue", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="storedoutlook",
            name="fingerprint",
            field=models.BigIntegerField(default=0),
        ),
        migrations.CreateModel(
            name="OutlookSchedule",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("stamp", models.BigIntegerField(default=0)),
                ("rests_until", models.DateTimeField(null=True)),
                ("due_at", models.DateTimeField(null=True)),
                ("lease", models.CharField(blank=True, max_length=32)),
                ("leased_until", models.DateTimeField(null=True)),
                ("record", models.TextField(blank=True)),
                ("scored_at", models.DateTimeField(null=True)),
                (
                    "provider",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="fleet.provider"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="StoredForecast",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("made_at", models.DateTimeField()),
                ("start_p50", models.DateTimeField()),
                ("start_p90", models.DateTimeField()),
                ("estimate", models.DateTimeField(null=True)),
                ("time_limit", models.IntegerField(null=True)),
                ("withdrawn_at", models.DateTimeField(null=True)),
                (
                    "attempt",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE, related_name="forecast", to="jobs.attempt"
                    ),
                ),
                (
                    "provider",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="fleet.provider",
                    ),
                ),
            ],
            options={
                "indexes": [models.Index(fields=["provider", "start_p90"], name="forecasts_by_bound")],
            },
        ),
        migrations.CreateModel(
            name="StoredModel",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("partition", models.CharField(blank=True, max_length=255)),
                ("gpu_model", models.CharField(blank=True, max_length=255)),
                ("data", models.BinaryField(null=True)),
                ("starts", models.IntegerField(default=0)),
                ("trained_at", models.DateTimeField(null=True)),
                ("due_at", models.DateTimeField()),
                (
                    "provider",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="fleet.provider",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("provider", "partition", "gpu_model"), name="one_model_per_pool")
                ],
            },
        ),
    ]
