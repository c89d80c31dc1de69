from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("jobs", "0003_read_slurm_history_again")]

    operations = [
        migrations.AddField("attempt", "counted_as", models.BigIntegerField(null=True)),
        migrations.AddField("attempt", "eligible_at", models.DateTimeField(null=True)),
        migrations.AddField("attempt", "gone_by", models.DateTimeField(null=True)),
        migrations.AddField("attempt", "resized_at", models.DateTimeField(null=True)),
    ]
