from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("usage", "0008_backlog")]

    operations = [
        migrations.AddField("statement", "unfinished", models.BooleanField(default=False)),
        migrations.AlterField("statement", "month", models.DateField()),
        migrations.AlterField("statement", "number", models.PositiveIntegerField()),
        *(
            migrations.AddConstraint(
                "statement",
                models.UniqueConstraint(
                    fields=[name], condition=models.Q(unfinished=False), name=f"one_statement_a_{name}"
                ),
            )
            for name in ("month", "number")
        ),
    ]
