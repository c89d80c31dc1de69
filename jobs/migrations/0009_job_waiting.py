from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0008_lapsed_summaries"),
    ]

    operations = [
        migrations.AddField(
            model_name="job",
            name="qos",
            field=models.CharField(blank=True, default="", max_length=255),
        ),
        migrations.AddField(
            model_name="job",
            name="waiting",
            field=models.TextField(blank=True, default=""),
        ),
    ]
