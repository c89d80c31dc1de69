import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleet", "0010_node_intervals"),
        ("usage", "0004_statements"),
    ]

    operations = [
        migrations.CreateModel(
            name="SeenName",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("kind", models.CharField(max_length=16)),
                ("name", models.CharField(max_length=255)),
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
            name="UsageInterval",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("owner", models.CharField(blank=True, max_length=255)),
                ("project", models.CharField(blank=True, max_length=255)),
                ("partition", models.CharField(blank=True, max_length=255)),
                ("qos", models.CharField(blank=True, max_length=255)),
                ("model", models.CharField(blank=True, max_length=255)),
                ("kind", models.CharField(max_length=16)),
                ("seen", models.BigIntegerField()),
                ("cost", models.BigIntegerField(null=True)),
                ("currency", models.CharField(blank=True, max_length=16)),
                ("measured", models.BigIntegerField()),
                ("used", models.BigIntegerField()),
                ("idle", models.BigIntegerField()),
                ("metered", models.BigIntegerField()),
                ("energy", models.BigIntegerField()),
                ("live", models.BooleanField()),
                ("since", models.BigIntegerField()),
                ("until", models.BigIntegerField(db_index=True, null=True)),
                ("day", models.IntegerField()),
                ("condition", models.CharField(max_length=16)),
                ("source", models.CharField(max_length=16)),
                ("devices", models.BigIntegerField(null=True)),
                ("gpus", models.FloatField(null=True)),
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
            name="UsageRun",
            fields=[
                # What a report reads of live runs comes first, since PostgreSQL unpacks a row up to the last it needs.
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                (
                    "provider",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="fleet.provider",
                    ),
                ),
                ("seen", models.BigIntegerField()),
                ("first_day", models.IntegerField()),
                ("tasks", models.IntegerField()),
                ("untimed", models.BooleanField()),
                ("until", models.BigIntegerField(null=True)),
                ("started", models.BigIntegerField(null=True)),
                ("eligible", models.BigIntegerField(null=True)),
                ("kind", models.CharField(max_length=16)),
                ("outcome", models.CharField(blank=True, max_length=16)),
                ("owner", models.CharField(blank=True, max_length=255)),
                ("project", models.CharField(blank=True, max_length=255)),
                ("model", models.CharField(blank=True, max_length=255)),
                ("partition", models.CharField(blank=True, max_length=255)),
                ("qos", models.CharField(blank=True, max_length=255)),
                ("cost", models.BigIntegerField(null=True)),
                ("currency", models.CharField(blank=True, max_length=16)),
                ("measured", models.BigIntegerField()),
                ("used", models.BigIntegerField()),
                ("idle", models.BigIntegerField()),
                ("metered", models.BigIntegerField()),
                ("energy", models.BigIntegerField()),
                ("identity", models.BigIntegerField(db_index=True)),
                ("native_id", models.CharField(max_length=255)),
                ("label", models.CharField(max_length=255)),
                ("name", models.CharField(blank=True, max_length=255)),
                ("hub_project", models.CharField(blank=True, max_length=255)),
                ("queued", models.BigIntegerField(null=True)),
                ("gone_by", models.BigIntegerField(null=True)),
                ("holding", models.BooleanField()),
                ("recorded", models.BooleanField()),
                ("covered", models.BooleanField()),
                ("read_at", models.BigIntegerField()),
                ("zone", models.CharField(db_index=True, max_length=64)),
                ("last_day", models.IntegerField(db_index=True)),
                ("unchecked", models.BooleanField()),
            ],
        ),
        migrations.AddField(
            model_name="usageinterval",
            name="run",
            field=models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name="+", to="usage.usagerun"),
        ),
        migrations.AddConstraint(
            model_name="seenname",
            constraint=models.UniqueConstraint(fields=("kind", "name", "provider"), name="one_row_per_seen_name"),
        ),
        migrations.AddIndex(
            model_name="usagerun",
            index=models.Index(condition=models.Q(("until", None)), fields=["provider"], name="live_runs"),
        ),
        migrations.AddIndex(
            model_name="usagerun",
            index=models.Index(condition=models.Q(("unchecked", True)), fields=["id"], name="unchecked_runs"),
        ),
        migrations.AddIndex(
            model_name="usagerun",
            index=models.Index(
                condition=models.Q(("kind", "process"), ("outcome__gt", "")), fields=["until"], name="billed_processes"
            ),
        ),
        migrations.AddIndex(
            model_name="usageinterval",
            index=models.Index(condition=models.Q(("live", True)), fields=["provider"], name="live_intervals"),
        ),
    ]
