from typing import Any

from django.db import migrations, models
from django.utils import timezone

from fleet.db import dialect


def mark_recent(apps: Any, editor: Any) -> None:
    # A row that finds no room on its page moves to one that has some, so the few live ones soon all have it.
    for statement in dialect().leave_room("jobs_gpuuse", 30):
        editor.execute(statement)
    apps.get_model("jobs", "GpuUse").objects.filter(read_until__gt=timezone.now()).update(lapsed=False)


class Migration(migrations.Migration):
    dependencies = [("jobs", "0007_summaries_as_text")]

    operations = [
        # The old rows get the opposite of the default, which PostgreSQL does without writing to them.
        migrations.SeparateDatabaseAndState(
            database_operations=[migrations.AddField("gpuuse", "lapsed", models.BooleanField(default=True))],
            state_operations=[migrations.AddField("gpuuse", "lapsed", models.BooleanField(default=False))],
        ),
        migrations.AddIndex(
            "gpuuse", models.Index(condition=models.Q(lapsed=False), fields=["attempt"], name="recent_uses")
        ),
        migrations.RunPython(mark_recent, migrations.RunPython.noop),
        migrations.RemoveIndex("gpuuse", "jobs_gpuuse_read_un_4b2136_idx"),
    ]
