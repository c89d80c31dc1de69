from typing import Any

from django.db import migrations

from fleet.db import JSONTextField, dialect


def tune(apps: Any, editor: Any) -> None:
    for statement in dialect().tune_for_rewrites("jobs_gpuuse", ["gpus", "spark"], whole_table=False):
        editor.execute(statement)


class Migration(migrations.Migration):
    dependencies = [("jobs", "0006_sorts_and_search")]

    operations = [
        migrations.AlterField("gpuuse", "gpus", JSONTextField(default=list)),
        migrations.AlterField("gpuuse", "spark", JSONTextField(default=dict)),
        migrations.RunPython(tune, migrations.RunPython.noop),
    ]
