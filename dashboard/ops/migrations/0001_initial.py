from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Heartbeat",
            fields=[
                ("process", models.CharField(max_length=16, primary_key=True, serialize=False)),
                ("host", models.CharField(max_length=255)),
                ("at", models.DateTimeField()),
                ("own_clock", models.DateTimeField()),
            ],
        ),
    ]
