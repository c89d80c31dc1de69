import logging

import msgspec
from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor

import fleet.models.providers

logger = logging.getLogger(__name__)


def find_twins(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """From stored settings and facts, by the rules that polls go on to use."""
    from fleet import clusters

    rows = apps.get_model("fleet", "Provider").objects.order_by("pk")
    providers = list(rows)
    for position, provider in enumerate(providers):
        provider.cluster = fleet.models.providers.new_cluster()
        try:
            identity = clusters.read_identity(provider)
        except Exception:  # a plug-in's fault must not stop the upgrade
            logger.exception("Cannot tell which cluster the provider %s talks to", provider.name)
            continue
        provider.cluster_identity = msgspec.to_builtins(identity)
        same = clusters.matching(provider.kind, identity, providers[:position])
        for member in [*same, provider]:
            member.cluster = same[0].cluster if same else provider.cluster
    rows.bulk_update(providers, ["cluster", "cluster_identity"])

    planned = clusters.planned_sites(providers)
    nodes = apps.get_model("fleet", "Node").objects.filter(retired_at=None)
    joined = {planned[provider.pk] for provider in providers if clusters.twins_of(provider, providers)}
    for provider in providers:
        if planned[provider.pk] in joined and planned[provider.pk] != provider.site:
            clusters.move_to_site(provider, planned[provider.pk], apps.get_model("fleet", "Machine").objects.all())
            nodes.filter(provider=provider).update(fingerprint=0)  # so that its next poll links the site anew
    for provider in providers:
        earlier = nodes.filter(provider__cluster=provider.cluster, provider__lt=provider.pk, duplicate=False)
        nodes.filter(provider=provider, name__in=earlier.values("name")).update(duplicate=True)


class Migration(migrations.Migration):
    dependencies = [("fleet", "0008_gpu_spellings")]

    operations = [
        migrations.AddField(
            "provider", "cluster", models.CharField(default=fleet.models.providers.new_cluster, max_length=32)
        ),
        migrations.AddField("provider", "cluster_identity", models.JSONField(default=dict)),
        migrations.AddField("provider", "default_site", models.CharField(blank=True, default="", max_length=64)),
        migrations.AddField("provider", "former_names", models.JSONField(default=list)),
        migrations.AddField("provider", "deleting", models.BooleanField(default=False)),
        migrations.RunPython(find_twins, migrations.RunPython.noop),
    ]
