from typing import Any

from django.db import migrations


def make_projects(apps: Any, schema_editor: Any) -> None:
    source = apps.get_model("fleet", "ProjectSource")
    seen = apps.get_model("usage", "SeenName").objects.filter(kind="project").values_list("provider", "name")
    source.objects.bulk_create((source(provider_id=pk, name=name) for pk, name in seen), 500, ignore_conflicts=True)


class Migration(migrations.Migration):
    dependencies = [("fleet", "0021_projects"), ("usage", "0010_backlog_done_until")]

    operations = [migrations.RunPython(make_projects, migrations.RunPython.noop)]
