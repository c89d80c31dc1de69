from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("usage", "0009_unfinished_statements")]

    operations = [migrations.AddField("backlog", "done_until", models.BigIntegerField(default=0))]
