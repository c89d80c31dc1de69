from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleet", "0014_readings_as_text"),
    ]

    operations = [
        migrations.AddField(
            model_name="feed",
            name="last_progress",
            field=models.JSONField(null=True),
        ),
    ]
