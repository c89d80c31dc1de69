"""Stores the time in an alert's detail as a value, and forgets the models that the reclaim app has taken over."""

import re
from datetime import datetime
from typing import Any

from django.apps.registry import Apps
from django.db import connection, migrations, models
from django.db.models import Q
from django.utils import timezone

FORMAT = "%d %b %Y, %H:%M"
TIME = r" (?P<time>\d\d [A-Z][a-z]{2} \d{4}, \d\d:\d\d (?:[A-Za-z]+|[+-]\d+))"
# Only where gpudeck itself wrote a time. A provider's text may hold what looks like one.
SENTENCES = {
    "idle": f"Idle since{TIME}",
    "deadline": f"Its time is up at{TIME}",
    "server_ready": f"That was on{TIME}",
    "job_finished": rf"(?:It ran for [^.]*\. )?That was on{TIME}",
    "job_failed": f".* That was on{TIME}",
    "server_failed": f".* That was on{TIME}",
}
AFTER_A_REASON = ("job_failed", "server_failed")


def _written(moment: datetime) -> str:
    return timezone.localtime(moment).strftime(f"{FORMAT} %Z")


def _read(words: str) -> datetime | None:
    """None for a time from when the site had another zone, which stays text as it always did."""
    try:
        local = datetime.strptime(words.rpartition(" ")[0], FORMAT).replace(tzinfo=timezone.get_current_timezone())
    except ValueError:
        return None
    readings = (local.replace(fold=fold) for fold in (0, 1))  # an hour comes twice when summer time ends
    return next((moment for moment in readings if _written(moment) == words), None)


def take_times_out(apps: Apps, schema_editor: object) -> None:
    alerts = apps.get_model("alerts", "Alert").objects
    timed = alerts.filter(Q(kind__in=("idle", "deadline")) | Q(detail__contains="That was on"))
    changed = []
    for pk, kind, detail, ended_at in timed.values_list("pk", "kind", "detail", "job__ended_at"):
        found = re.match(SENTENCES[kind], detail) if kind in SENTENCES else None
        if not (found and (moment := _read(found["time"]))):
            continue
        if kind in AFTER_A_REASON and not (ended_at and _written(ended_at) == found["time"]):
            continue  # the provider's reason has this sentence too
        before, after = detail[: found.start("time") - 1], detail[found.end("time") :]
        changed.append((before + after, connection.ops.adapt_datetimefield_value(moment), len(before), pk))
    with connection.cursor() as cursor:  # a large site has 90 days of these, too many for `bulk_update`
        columns = "detail = %s, detail_time = %s, detail_time_index = %s"
        cursor.executemany(f"UPDATE alerts_alert SET {columns} WHERE id = %s", changed)


def put_times_back(apps: Apps, schema_editor: object) -> None:
    timed: Any = apps.get_model("alerts", "Alert").objects.exclude(detail_time=None)
    for alert in timed:
        index = alert.detail_time_index
        alert.detail = f"{alert.detail[:index]} {_written(alert.detail_time)}{alert.detail[index:]}"
        alert.detail_time = alert.detail_time_index = None
        alert.save()


class Migration(migrations.Migration):
    dependencies = [("alerts", "0006_watched_minutes"), ("reclaim", "0001_initial")]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[migrations.DeleteModel(name) for name in ("Case", "Policy", "IndexOrder", "Reprieve")]
        ),
        migrations.AddField("alert", "detail_time", models.DateTimeField(null=True)),
        migrations.AddField("alert", "detail_time_index", models.IntegerField(null=True)),
        migrations.RunPython(take_times_out, put_times_back),
    ]
