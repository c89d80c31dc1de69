from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleet", "0010_node_intervals"),
    ]

    operations = [
        migrations.AddField(
            model_name="node",
            name="reported_rack",
            field=models.CharField(blank=True, default="", max_length=255),
        ),
    ]
