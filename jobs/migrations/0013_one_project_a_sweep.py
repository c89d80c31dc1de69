from typing import Any

from django.db import migrations, models


def take_out_moved_tasks(apps: Any, schema_editor: Any) -> None:
    """The worker gives the tasks that are in another project than their array a sweep of their own."""
    tasks = apps.get_model("jobs", "Job").objects.filter(sweep__kind="array")
    moved = tasks.exclude(project=models.F("sweep__project"))
    backlogs = apps.get_model("jobs", "SweepBacklog").objects
    for provider, pk in moved.values_list("provider").annotate(models.Max("pk")):
        backlogs.get_or_create(provider_id=provider, defaults={"last_job": pk})
        backlogs.filter(provider=provider, last_job__lt=pk).update(last_job=pk)
    apps.get_model("jobs", "Sweep").objects.filter(pk__in=moved.values("sweep")).update(outdated=True)
    moved.update(sweep=None)


class Migration(migrations.Migration):
    dependencies = [("jobs", "0012_sweep_backlog")]

    operations = [migrations.RunPython(take_out_moved_tasks, migrations.RunPython.noop)]
