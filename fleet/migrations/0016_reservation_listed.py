from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleet", "0015_feed_progress"),
    ]

    operations = [
        migrations.AddField(
            model_name="reservation",
            name="listed",
            field=models.BooleanField(default=True),
        ),
    ]
