"""The totals are made again from the runs. A price for a slice becomes one for a whole card, so that costs stay."""

from decimal import Decimal
from importlib import import_module
from typing import Any

from django.db import migrations, models

share_of = import_module("fleet.migrations.0010_node_intervals")._share


def price_whole_cards(apps: Any, schema_editor: Any) -> None:
    for price in apps.get_model("usage", "Price").objects.all():
        if (share := share_of(price.model)) != 1:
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
