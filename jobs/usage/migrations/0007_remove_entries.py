"""The totals are made again from the runs. A price for a slice becomes one for a whole card, so that costs stay."""

from decimal import Decimal
from importlib import import_module
from typing import Any

from django.db import migrations, models

share_of = import_module("jobs.usage.migrations.0006_fill_ledger").share_of


def price_whole_cards(apps: Any, schema_editor: Any) -> None:
    held = apps.get_model("usage", "UsageInterval").objects.filter(devices__gt=0).exclude(kind="process")
    for price in apps.get_model("usage", "Price").objects.all():
        share = share_of(price.model)
        if price.model.upper().endswith("MIG"):  # Kubernetes' spelling has no size, but its jobs may all have had one
            sizes = held.filter(model__iexact=price.model).values_list("gpus", "devices").distinct()
            shares = {round(gpus / devices, 9) for gpus, devices in sizes} - {1}
            share = shares.pop() if len(shares) == 1 else share
        if share != 1:
            price.per_hour = min(round(price.per_hour / Decimal(share), 4), Decimal("99999999.9999"))
            price.save(update_fields=["per_hour"])


class Migration(migrations.Migration):
    dependencies = [("usage", "0006_fill_ledger")]

    operations = [
        migrations.DeleteModel("Checkpoint"),
        migrations.DeleteModel("Entry"),
        migrations.DeleteModel("Resize"),
        migrations.RunSQL("DELETE FROM usage_total"),
        migrations.AddField("total", "partition", models.CharField(blank=True, max_length=255)),
        migrations.AddField("total", "qos", models.CharField(blank=True, max_length=255)),
        migrations.RunPython(price_whole_cards),
    ]
