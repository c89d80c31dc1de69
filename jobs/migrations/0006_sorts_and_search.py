from django.db import migrations, models
from django.db.models.functions import Coalesce, Lower

from fleet.db import SecondsBetween
from jobs.indexes import WordIndex


def text(name: str) -> models.Func:
    return models.Func(models.F(name), template="NULLIF(%(expressions)s, '')", output_field=models.CharField())


REPLACED = ("jobs_job_ended_a_6339d1_idx", "job_words", "jobs_by_name", "jobs_by_submitted_at")
INDEXES = (
    WordIndex(fields=["name", "owner", "project", "gpu_model", "label", "native_id", "nodes"], name="job_words"),
    models.Index(fields=["ended_at", "id", "front"], name="jobs_by_ended_at"),
    models.Index(fields=["submitted_at", "id", "front", "ended_at"], name="jobs_by_submitted_at"),
    models.Index(Lower(Coalesce(text("name"), text("label"))), "id", "front", name="jobs_by_title"),
    models.Index(Lower(text("owner")), "id", "front", name="jobs_by_any_case_owner"),
    models.Index(SecondsBetween("started_at", "ended_at"), "id", "front", name="jobs_by_run_time"),
)


class Migration(migrations.Migration):
    dependencies = [("jobs", "0005_leave_usage_to_the_ledger")]

    operations = [
        migrations.AddField("gpuuse", "util", models.FloatField(null=True)),
        *(migrations.RemoveIndex("job", name) for name in REPLACED),
        *(migrations.AddIndex("job", index) for index in INDEXES),
    ]
