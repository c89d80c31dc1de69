from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleet", "0016_reservation_listed"),
    ]

    operations = [
        migrations.AddField(
            model_name="reservation",
            name="confirmed",
            field=models.BooleanField(default=True),
        ),
        migrations.AddField(
            model_name="reservation",
            name="cordon_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="reservation",
            name="cordon_minutes",
            field=models.IntegerField(null=True),
        ),
        migrations.AddField(
            model_name="reservation",
            name="ended_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="reservation",
            name="observed_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="reservation",
            name="planned_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="reservation",
            name="planned_by",
            field=models.CharField(blank=True, default="", max_length=150),
        ),
        migrations.AddField(
            model_name="reservation",
            name="reason",
            field=models.TextField(blank=True, default=""),
        ),
    ]
