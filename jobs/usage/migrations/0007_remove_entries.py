"""The totals are made again from the runs. A price for a slice becomes one for a whole card, so that costs stay."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from importlib import import_module
from typing import Any

from django.db import migrations, models
from django.db.models import F, Max
from django.db.models.functions import Coalesce
from django.utils.timezone import localdate

share_of = import_module("jobs.usage.migrations.0006_fill_ledger").share_of


def price_whole_cards(apps: Any, schema_editor: Any) -> None:
    held = apps.get_model("usage", "UsageInterval").objects.filter(devices__gt=0).exclude(kind="process")
    for price in list(apps.get_model("usage", "Price").objects.all()):
        share = share_of(price.model)
        if price.model.upper().endswith("MIG"):
            # Kubernetes' spelling has no size. The largest slice that its jobs had keeps its cost, so that none rises.
            own = held.filter(model__iexact=price.model)
            share = own.filter(gpus__lt=F("devices")).aggregate(most=Max(F("gpus") / F("devices")))["most"] or 1
            # Slices of no known size still count as cards, so their days keep the price as it was.
            if last := own.filter(gpus__gte=F("devices")).aggregate(at=Max(Coalesce("until", "seen")))["at"]:
                price.pk, price.since = None, localdate(datetime.fromtimestamp(last / 1000, UTC)) + timedelta(days=1)
        if share != 1:
            price.per_hour = min(round(price.per_hour / Decimal(share), 4), Decimal("99999999.9999"))
            price.save()


class Migration(migrations.Migration):
    dependencies = [("usage", "0006_fill_ledger")]

    operations = [
        migrations.DeleteModel("Checkpoint"),
        migrations.DeleteModel("Entry"),
        migrations.DeleteModel("Resize"),
        migrations.RunSQL("DELETE FROM usage_total"),
        migrations.AddField("total", "partition", models.CharField(blank=True, max_length=255)),
        migrations.AddField("total", "qos", models.CharField(blank=True, max_length=255)),
        migrations.AddField("total", "keys", models.BinaryField(default=b""), preserve_default=False),
        migrations.RunPython(price_whole_cards),
    ]
