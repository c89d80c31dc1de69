import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("fleet", "0017_reservation_records"),
    ]

    operations = [
        migrations.CreateModel(
            name="Announcement",
            fields=[
                (
                    "reservation",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="announcement",
                        serialize=False,
                        to="fleet.reservation",
                    ),
                ),
                ("starts_at", models.DateTimeField()),
                ("ends_at", models.DateTimeField(null=True)),
                ("people", models.JSONField(default=list)),
                ("unreached", models.JSONField(default=list)),
                ("closed", models.BooleanField(default=False)),
            ],
        ),
        migrations.CreateModel(
            name="Cordon",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("due_at", models.DateTimeField()),
                ("node", models.CharField(max_length=255)),
                ("refusal", models.TextField(blank=True)),
                ("needless", models.BooleanField(default=False)),
                ("reported", models.BooleanField(default=False)),
                (
                    "action",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to="fleet.action"
                    ),
                ),
                (
                    "reservation",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="cordons",
                        to="fleet.reservation",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(
                        condition=models.Q(("reported", False)), fields=["reservation"], name="cordons_to_report"
                    )
                ],
                "constraints": [
                    models.UniqueConstraint(fields=("reservation", "due_at", "node"), name="one_cordon_per_node")
                ],
            },
        ),
    ]
