import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleet", "0016_reservation_listed"),
        ("jobs", "0009_job_waiting"),
    ]

    operations = [
        migrations.CreateModel(
            name="QueueOrder",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("text", models.TextField()),
                (
                    "provider",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="fleet.provider"
                    ),
                ),
            ],
        ),
    ]
