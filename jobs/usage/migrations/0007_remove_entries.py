"""The totals are made again from the runs. A price for a slice becomes one for a whole card, so that costs stay."""

import re
from decimal import Decimal
from importlib import import_module
from typing import Any

from django.db import migrations, models
from django.db.models import F, Max
from django.db.models.functions import Lower

share_of = import_module("jobs.usage.migrations.0006_fill_ledger").share_of
SLICES_ON_CARDS = re.compile(r"\b([1-9][0-9]*) MIG slices?(?: in use)? on ([1-9][0-9]*) GPU")


def price_whole_cards(apps: Any, schema_editor: Any) -> None:
    held = apps.get_model("usage", "UsageInterval").objects.filter(devices__gt=0).exclude(kind="process")
    # Kubernetes' spelling has no size. The largest slice that its jobs had stands for it, and for the jobs whose size
    # was not kept. Those then cost what they did, and no job costs more.
    sized = held.filter(model__iendswith="MIG", gpus__lt=F("devices")).values_list(Lower("model"))
    largest = dict(sized.annotate(share=Max(F("gpus") / F("devices"))))
    # Under the "single" strategy a job asks for plain GPUs. Only its node says how many of those a card has.
    for slots, details in apps.get_model("fleet", "Node").objects.values_list("gpus", "details").iterator():
        if found := SLICES_ON_CARDS.search(details.get("nvidia.com/gpu", "").replace(",", "")):
            for model in {slot["model"].lower() for slot in slots if slot["model"].endswith("MIG")}:
                largest[model] = max(largest.get(model, 0), min(1, int(found[2]) / int(found[1])))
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
