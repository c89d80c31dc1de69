from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("fleet", "0001_initial")]

    operations = [migrations.AddField(model_name="feed", name="job_kinds", field=models.JSONField(default=list))]
