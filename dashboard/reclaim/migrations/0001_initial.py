"""Takes over four models from the alerts app. Their tables stay as they are."""

import django.utils.timezone
from django.apps.registry import Apps
from django.db import migrations, models
from django.db.migrations.state import ProjectState

MOVED = {"policy": "policy", "indexorder": "indexorder", "reprieve": "exemption", "case": "case"}


def _relabel(apps: Apps, old: tuple[str, str], new: tuple[str, str]) -> None:
    """The rows keep their ids, so a permission that was granted stays granted."""
    for content_type in apps.get_model("contenttypes", "ContentType").objects.filter(app_label=old[0], model=old[1]):
        content_type.app_label, content_type.model = new
        content_type.save()
        for permission in apps.get_model("auth", "Permission").objects.filter(content_type=content_type):
            permission.codename = permission.codename.replace(old[1], new[1])
            permission.name = permission.name.replace(old[1], new[1])
            permission.save()


def move_content_types(apps: Apps, schema_editor: object) -> None:
    for old, new in MOVED.items():
        _relabel(apps, ("alerts", old), ("reclaim", new))


def move_content_types_back(apps: Apps, schema_editor: object) -> None:
    for old, new in MOVED.items():
        _relabel(apps, ("reclaim", new), ("alerts", old))


class AddToState(migrations.SeparateDatabaseAndState):
    """Django builds the model classes once afterwards, and not after each model. That shortens every first start."""

    def state_forwards(self, app_label: str, state: ProjectState) -> None:
        vars(state).pop("apps", None)
        super().state_forwards(app_label, state)


MODELS = [
    migrations.CreateModel(
        name="Policy",
        fields=[
            ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
            ("project", models.CharField(blank=True, max_length=255)),
            (
                "mode",
                models.CharField(
                    choices=[
                        ("trial", "Trial: only list what would be stopped"),
                        ("enforce", "Enforce: warn twice, then stop"),
                        ("off", "Off: leave these jobs alone"),
                    ],
                    default="trial",
                    max_length=16,
                ),
            ),
            ("warn_after", models.IntegerField(default=3600)),
            ("warn_again_after", models.IntegerField(default=6300)),
            ("stop_after", models.IntegerField(default=7200)),
            ("later_warn_after", models.IntegerField(default=14400)),
            ("later_warn_again_after", models.IntegerField(default=17100)),
            ("later_stop_after", models.IntegerField(default=18000)),
            ("snooze", models.IntegerField(default=28800)),
            ("stops_per_hour", models.IntegerField(default=5)),
            ("exempt_owners", models.JSONField(blank=True, default=list)),
            ("exempt_projects", models.JSONField(blank=True, default=list)),
            ("exempt_partitions", models.JSONField(blank=True, default=list)),
            ("exempt_qos", models.JSONField(blank=True, default=list)),
            ("exempt_limit", models.IntegerField(blank=True, null=True)),
            ("changed_by", models.CharField(blank=True, max_length=150)),
            ("changed_at", models.DateTimeField(auto_now=True)),
            (
                "provider",
                models.ForeignKey(
                    blank=True,
                    null=True,
                    on_delete=models.CASCADE,
                    related_name="+",
                    to="fleet.provider",
                ),
            ),
        ],
        options={
            "db_table": "alerts_policy",
            "constraints": [
                models.UniqueConstraint(fields=("provider", "project"), name="one_policy_per_scope"),
                models.UniqueConstraint(
                    condition=models.Q(("provider", None)), fields=("project",), name="one_policy_per_project"
                ),
            ],
        },
    ),
    migrations.CreateModel(
        name="IndexOrder",
        fields=[
            (
                "provider",
                models.OneToOneField(
                    on_delete=models.CASCADE,
                    primary_key=True,
                    related_name="+",
                    serialize=False,
                    to="fleet.provider",
                ),
            ),
            ("confirmed_by", models.CharField(max_length=150)),
            ("confirmed_at", models.DateTimeField(default=django.utils.timezone.now)),
        ],
        options={"db_table": "alerts_indexorder"},
    ),
    migrations.CreateModel(
        name="Exemption",
        fields=[
            (
                "job",
                models.OneToOneField(
                    on_delete=models.CASCADE,
                    primary_key=True,
                    related_name="exemption",
                    serialize=False,
                    to="jobs.job",
                ),
            ),
            ("until", models.DateTimeField(null=True)),
            ("granted_by", models.CharField(max_length=150)),
            ("times", models.IntegerField(default=0)),
        ],
        options={"db_table": "alerts_reprieve"},
    ),
    migrations.CreateModel(
        name="Case",
        fields=[
            ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
            ("trial", models.BooleanField()),
            ("job_attempt", models.CharField(blank=True, max_length=255)),
            ("gpus", models.IntegerField()),
            ("idle_since", models.DateTimeField()),
            ("opened_at", models.DateTimeField(default=django.utils.timezone.now)),
            ("held_back", models.TextField(blank=True)),
            ("stop_at", models.DateTimeField(null=True)),
            ("stopped_at", models.DateTimeField(db_index=True, null=True)),
            ("saved_gpu_hours", models.FloatField(null=True)),
            ("closed_at", models.DateTimeField(null=True)),
            ("outcome", models.TextField(blank=True)),
            (
                "action",
                models.ForeignKey(null=True, on_delete=models.SET_NULL, related_name="+", to="fleet.action"),
            ),
            (
                "attempt",
                models.ForeignKey(on_delete=models.CASCADE, related_name="+", to="jobs.attempt"),
            ),
            (
                "job",
                models.ForeignKey(on_delete=models.CASCADE, related_name="reclaim_cases", to="jobs.job"),
            ),
            (
                "first_warning",
                models.ForeignKey(null=True, on_delete=models.SET_NULL, related_name="+", to="alerts.delivery"),
            ),
            (
                "second_warning",
                models.ForeignKey(null=True, on_delete=models.SET_NULL, related_name="+", to="alerts.delivery"),
            ),
            (
                "policy",
                models.ForeignKey(
                    null=True,
                    on_delete=models.SET_NULL,
                    related_name="cases",
                    to="reclaim.policy",
                ),
            ),
        ],
        options={
            "db_table": "alerts_case",
            "constraints": [
                models.UniqueConstraint(
                    condition=models.Q(("closed_at", None)), fields=("job",), name="one_open_case_per_job"
                )
            ],
        },
    ),
]


class Migration(migrations.Migration):
    dependencies = [
        ("alerts", "0006_watched_minutes"),
        ("auth", "0012_alter_user_first_name_max_length"),
        ("contenttypes", "0002_remove_content_type_name"),
    ]

    operations = [
        migrations.RunPython(move_content_types, move_content_types_back),
        AddToState(state_operations=MODELS),
    ]
