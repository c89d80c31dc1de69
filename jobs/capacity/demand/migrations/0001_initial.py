import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("fleet", "0021_projects"),
    ]

    operations = [
        migrations.CreateModel(
            name="FreeDay",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("day", models.IntegerField(db_index=True)),
                ("model", models.CharField(blank=True, max_length=255)),
                ("partitions", models.TextField(blank=True)),
                ("watched", models.BigIntegerField(default=0)),
                ("quota", models.BigIntegerField(default=0)),
                ("reserved", models.BigIntegerField(default=0)),
                ("scattered", models.BigIntegerField(default=0)),
                ("cpus_or_memory", models.BigIntegerField(default=0)),
                ("other_partition", models.BigIntegerField(default=0)),
                ("unknown", models.BigIntegerField(default=0)),
                ("other_model", models.BigIntegerField(default=0)),
                ("quarters", models.TextField(default="{}")),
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
        ),
        migrations.CreateModel(
            name="LastLook",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("at", models.BigIntegerField()),
                ("good_until", models.BigIntegerField()),
                ("findings", models.TextField()),
                (
                    "provider",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="fleet.provider"
                    ),
                ),
            ],
        ),
    ]
