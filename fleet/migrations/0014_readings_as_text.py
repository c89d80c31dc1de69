from typing import Any

from django.db import migrations

from fleet.db import JSONTextField, dialect


def tune(apps: Any, editor: Any) -> None:
    for statement in (
        *dialect().tune_for_rewrites("fleet_machine", ["gpus", "host", "health_memory", "spark"], whole_table=True),
        *dialect().tune_for_rewrites("fleet_series", ["pending"], whole_table=True),
    ):
        editor.execute(statement)


class Migration(migrations.Migration):
    dependencies = [("fleet", "0013_node_rack")]

    operations = [
        migrations.AlterField("machine", "gpus", JSONTextField(default=list)),
        migrations.AlterField("machine", "host", JSONTextField(null=True)),
        migrations.AlterField("machine", "health_memory", JSONTextField(default=dict)),
        migrations.AlterField("machine", "spark", JSONTextField(default=dict)),
        migrations.RunPython(tune, migrations.RunPython.noop),
    ]
