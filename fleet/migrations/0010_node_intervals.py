import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from itertools import zip_longest
from typing import Any

import django.db.models.deletion
from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.models import F

CONDITIONS = {
    "reserved": "reserved",
    "maintenance": "drained",
    "draining": "drained",
    "drained": "drained",
    "down": "down",
    "unknown": "not known",
}


def backfill(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """The history has states and reasons only, so a node's GPUs and partitions are those that it had last."""
    alias, interval = schema_editor.connection.alias, apps.get_model("fleet", "NodeInterval")
    nodes: Any = apps.get_model("fleet", "Node").objects.using(alias).annotate(site=F("provider__site"))
    # A node that took a machine over from a retired one was its duplicate until then.
    counted: dict[tuple[str, object], list[tuple[datetime, datetime]]] = defaultdict(list)
    rows = []
    for node in nodes.order_by(F("retired_at").asc(nulls_last=True), "pk").prefetch_related("events").iterator(500):
        others = counted[node.site, node.machine_id or node.name.lower()]
        changes = list(_changes(node, [at for span in others for at in span]))
        slots = Counter(gpu["model"] for gpu in node.gpus) or {"": node.gpus_total}
        for (start, condition, reason), end in zip_longest(changes, [at for at, *_ in changes[1:]]):
            rows += [
                interval(
                    provider_id=node.provider_id,
                    node=node.name,
                    feed=node.feed or "metrics",
                    partitions=sorted(node.partitions),
                    model=model,
                    models_since=changes[0][0],
                    slots=count,
                    gpus=count and count * _share(model),
                    condition=condition,
                    reason=reason,
                    duplicate=node.duplicate or any(since <= start < until for since, until in others),
                    started_at=start,
                    ended_at=end,
                )
                for model, count in slots.items()
                if condition != "retired"
            ]
        if node.retired_at and not node.duplicate:
            others.append((changes[0][0], node.retired_at))
        if len(rows) > 5000:
            interval.objects.using(alias).bulk_create(rows, 500)
            rows = []
    interval.objects.using(alias).bulk_create(rows, 500)


def _changes(node: Any, cuts: list[datetime]) -> Iterator[tuple[datetime, str, str]]:
    """The time, condition and reason of each change, and the same again at each of `cuts`."""
    events = {event.at: (event.state, event.reason) for event in sorted(node.events.all(), key=lambda item: item.pk)}
    # The node itself is the last word, and the only one once its events have been pruned.
    events[max([node.observed_at, *events])] = ("retired", "") if node.retired_at else (node.state, node.reason)
    last = None
    for at in sorted({*events, *cuts}):
        now = last
        if at in events:
            state, reason = events[at]
            now = (state if state == "retired" else CONDITIONS.get(state, "in service"), reason)
        if now and (now != last or at in cuts):
            yield at, *now
        last = now


def _share(model: str) -> float:
    """Of a card, for a MIG slice. An A30 has four slices, and the other cards that were in use have seven."""
    found = re.search(r"(?<![0-9])([1-7])g[._][0-9]+gb", model.lower())
    if not found:
        return 1
    return min(
        1, int(found[1]) / (4 if re.search(r"a30(?![0-9])|1g[._]6gb|2g[._]12gb|4g[._]24gb", model.lower()) else 7)
    )


class Migration(migrations.Migration):
    dependencies = [
        ("fleet", "0009_provider_cluster"),
    ]

    operations = [
        migrations.CreateModel(
            name="NodeInterval",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("node", models.CharField(max_length=255)),
                ("feed", models.CharField(max_length=32)),
                ("partitions", models.JSONField(default=list)),
                ("model", models.CharField(blank=True, max_length=80)),
                ("models_since", models.DateTimeField()),
                ("slots", models.IntegerField(null=True)),
                ("gpus", models.FloatField(null=True)),
                (
                    "condition",
                    models.CharField(
                        choices=[
                            ("in service", "In Service"),
                            ("reserved", "Reserved"),
                            ("drained", "Drained"),
                            ("down", "Down"),
                            ("not known", "Unknown"),
                        ],
                        max_length=16,
                    ),
                ),
                ("reason", models.TextField(blank=True)),
                ("observed", models.BooleanField(default=True)),
                ("duplicate", models.BooleanField(default=False)),
                ("started_at", models.DateTimeField()),
                ("ended_at", models.DateTimeField(db_index=True, null=True)),
                (
                    "provider",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="node_intervals",
                        to="fleet.provider",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(fields=["provider", "node", "models_since", "model"], name="models_of_nodes"),
                    models.Index(
                        condition=models.Q(("ended_at", None)), fields=["provider", "node"], name="open_node_intervals"
                    ),
                ],
            },
        ),
        migrations.RunPython(backfill, migrations.RunPython.noop),
    ]
