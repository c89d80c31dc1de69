from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleet", "0010_node_intervals"),
    ]

    operations = [
        migrations.AddField(
            model_name="action",
            name="detail",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="action",
            name="new_job_id",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="feed",
            name="cause",
            field=models.CharField(blank=True, default="", max_length=16),
        ),
        migrations.AddField(
            model_name="node",
            name="drain_reason",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="node",
            name="drained_by",
            field=models.CharField(blank=True, default="", max_length=150),
        ),
        migrations.AddIndex(
            model_name="action",
            index=models.Index(
                condition=models.Q(("new_job_id__isnull", False)), fields=["new_job_id"], name="actions_by_new_job"
            ),
        ),
    ]
