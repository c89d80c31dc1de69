"""The totals are made again from the runs. A price for a slice becomes one for a whole card, so that costs stay."""

from decimal import Decimal
from importlib import import_module
from typing import Any

from django.db import migrations, models
from django.db.models import F, Max
from django.db.models.functions import Lower

share_of = import_module("jobs.usage.migrations.0006_fill_ledger").share_of


def price_whole_cards(apps: Any, schema_editor: Any) -> None:
    held = apps.get_model("usage", "UsageInterval").objects.filter(devices__gt=0).exclude(kind="process")
    # Kubernetes' spelling has no size. The largest slice that its jobs had stands for it, and for the jobs whose size
    # was not kept. Those then cost what they did, and no job costs more.
    sized = held.filter(model__iendswith="MIG", gpus__lt=F("devices")).values_list(Lower("model"))
    largest = dict(sized.annotate(share=Max(F("gpus") / F("devices"))))
    for model, share in largest.items():
        held.filter(model__iexact=model, gpus=F("devices")).update(gpus=F("gpus") * share)
    for price in apps.get_model("usage", "Price").objects.all():
        if (share := largest.get(price.model.lower()) or share_of(price.model)) != 1:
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
        migrations.AddField("total", "keys", models.BinaryField(default=b""), preserve_default=False),
        migrations.RunPython(price_whole_cards),
    ]
