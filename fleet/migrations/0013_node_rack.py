from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleet", "0012_fill_details_and_drains"),
    ]

    operations = [
        migrations.AddField(
            model_name="node",
            name="reported_rack",
            field=models.CharField(blank=True, default="", max_length=255),
        ),
    ]
