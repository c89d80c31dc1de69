"""Slurm's history is read again: its records give suspensions, QOS names and eligible times, which were not stored."""

from typing import Any

from django.db import migrations, models


def rewind(apps: Any, schema_editor: Any) -> None:
    for provider in apps.get_model("fleet", "Provider").objects.filter(kind="slurm"):
        # No further back than the stored jobs, or it would bring back those that were pruned.
        jobs = apps.get_model("jobs", "Job").objects.filter(provider=provider)
        if "history_until" in provider.facts and (oldest := jobs.aggregate(at=models.Min("ended_at"))["at"]):
            provider.facts["history_until"] = min(provider.facts["history_until"], int(oldest.timestamp()))
            provider.facts.pop("history_window", None)
            provider.save(update_fields=["facts"])


class Migration(migrations.Migration):
    dependencies = [("jobs", "0004_attempt_facts"), ("usage", "0007_remove_entries")]

    operations = [
        migrations.RemoveField("attempt", "gpu_model"),
        migrations.RemoveField("attempt", "project"),
        migrations.DeleteModel("Loss"),
        migrations.RunPython(rewind),
    ]
