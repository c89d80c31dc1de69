from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleet", "0017_reservation_records"),
    ]

    operations = [
        migrations.AddField(
            model_name="reservation",
            name="magnetic",
            field=models.BooleanField(default=False),
        ),
    ]
