from collections import defaultdict
from operator import add
from typing import Any

import django.db.models.deletion
import msgspec
from django.db import migrations, models

FIGURES = ("gpu_hours", "cost", "suspended_gpu_hours", "uncertain_gpu_hours", "unknown_size_hours")


def sum_shares(apps: Any, schema_editor: Any) -> None:
    share, batches = apps.get_model("usage", "LineShare"), apps.get_model("usage", "ItemBatch").objects
    for pk in batches.values_list("statement", flat=True).distinct():
        sums: dict[tuple[Any, ...], list[float]] = defaultdict(lambda: [0] * len(FIGURES))
        for packed in batches.filter(statement=pk).order_by("pk").values_list("items", flat=True).iterator(20):
            for month, project, currency, hours, cost, not_billed, _, provider, *rest in msgspec.msgpack.decode(packed):
                key = (month, project, currency, provider, rest[3])
                sums[key] = list(map(add, sums[key], (hours, cost, *not_billed)))
        columns = ("month", "project", "currency", "provider_id", "owner", *FIGURES)
        rows = (dict(zip(columns, (*key, *figures), strict=True)) for key, figures in sums.items())
        share.objects.bulk_create(
            (share(statement_id=pk, key=str(row["project"]).casefold(), **row) for row in rows), 500
        )


def find_hub_names(apps: Any, schema_editor: Any) -> None:
    served = apps.get_model("jobs", "Job").objects.filter(front__isnull=False).exclude(front__owner="")
    served = served.filter(models.Q(owner="") | models.Q(owner=models.F("front__owner")))
    names, name = (
        served.values_list("provider", "front__provider", "front__owner").distinct(),
        apps.get_model("usage", "HubName"),
    )
    name.objects.bulk_create((name(provider_id=pk, hub_id=hub, name=text) for pk, hub, text in names if pk != hub), 500)


class Migration(migrations.Migration):
    dependencies = [
        ("fleet", "0021_projects"),
        ("usage", "0012_demand"),
    ]

    operations = [
        migrations.AddField(
            model_name="statementline",
            name="cost_centre",
            field=models.CharField(blank=True, default="", max_length=64),
        ),
        migrations.AddField(
            model_name="statementline",
            name="within",
            field=models.JSONField(null=True),
        ),
        migrations.CreateModel(
            name="HubName",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=255)),
                (
                    "hub",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="fleet.provider"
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
                "constraints": [
                    models.UniqueConstraint(fields=("provider", "name", "hub"), name="one_row_per_hub_name")
                ],
            },
        ),
        migrations.CreateModel(
            name="LineShare",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("month", models.DateField()),
                ("key", models.TextField(blank=True)),
                ("project", models.CharField(blank=True, max_length=255)),
                ("currency", models.CharField(blank=True, max_length=16)),
                ("provider_id", models.BigIntegerField()),
                ("owner", models.CharField(blank=True, max_length=255)),
                ("gpu_hours", models.FloatField()),
                ("cost", models.FloatField()),
                ("suspended_gpu_hours", models.FloatField()),
                ("uncertain_gpu_hours", models.FloatField()),
                ("unknown_size_hours", models.FloatField()),
                (
                    "statement",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="usage.statement",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(fields=["statement", "key"], name="usage_lines_stateme_fb129e_idx"),
                    models.Index(fields=["owner", "statement"], name="usage_lines_owner_a897ee_idx"),
                ],
            },
        ),
        migrations.RunPython(sum_shares, migrations.RunPython.noop),
        migrations.RunPython(find_hub_names, migrations.RunPython.noop),
    ]
