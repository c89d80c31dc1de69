import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleet", "0021_projects"),
        ("usage", "0011_projects_of_seen_names"),
    ]

    operations = [
        migrations.CreateModel(
            name="DemandTotal",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.BigIntegerField(unique=True)),
                ("monthly", models.SmallIntegerField()),
                ("start", models.IntegerField()),
                ("model", models.CharField(blank=True, max_length=255)),
                ("partition", models.CharField(blank=True, max_length=255)),
                ("queued", models.FloatField()),
                ("unsized", models.FloatField()),
                ("undated", models.IntegerField()),
                ("figures", models.TextField()),
                ("waits", models.BinaryField()),
            ],
        ),
        migrations.AddField(
            model_name="usagerun",
            name="asked",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="usagerun",
            name="asked_model",
            field=models.CharField(max_length=255, null=True),
        ),
        migrations.AddField(
            model_name="usagerun",
            name="asked_partition",
            field=models.CharField(max_length=255, null=True),
        ),
        migrations.AddField(
            model_name="usagerun",
            name="card_mib",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="usagerun",
            name="cause",
            field=models.CharField(max_length=16, null=True),
        ),
        migrations.AddField(
            model_name="usagerun",
            name="cause_since",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="usagerun",
            name="earlier_causes",
            field=models.TextField(null=True),
        ),
        migrations.AddField(
            model_name="usagerun",
            name="nodes",
            field=models.IntegerField(null=True),
        ),
        migrations.AddField(
            model_name="usagerun",
            name="peak_mib",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="usagerun",
            name="peak_shared",
            field=models.BooleanField(null=True),
        ),
        migrations.AddField(
            model_name="usagerun",
            name="tallied",
            field=models.BooleanField(null=True),
        ),
        migrations.AddField(
            model_name="usagerun",
            name="time_limit",
            field=models.IntegerField(null=True),
        ),
        migrations.AddIndex(
            model_name="usagerun",
            index=models.Index(condition=models.Q(("tallied", None)), fields=["id"], name="untallied_runs"),
        ),
        migrations.AddIndex(
            model_name="usagerun",
            index=models.Index(
                condition=models.Q(
                    ("until__isnull", False), models.Q(("outcome", "failed"), ("idle__gte", 60000), _connector="OR")
                ),
                fields=["project", "last_day"],
                name="wasteful_runs",
            ),
        ),
        migrations.AddField(
            model_name="demandtotal",
            name="provider",
            field=models.ForeignKey(
                db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name="+", to="fleet.provider"
            ),
        ),
        migrations.AddIndex(
            model_name="demandtotal",
            index=models.Index(fields=["monthly", "start"], name="usage_deman_monthly_fff814_idx"),
        ),
    ]
