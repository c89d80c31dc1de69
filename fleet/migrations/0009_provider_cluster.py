import json
import logging
from collections import defaultdict
from itertools import combinations
from typing import Any

import msgspec
from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor

import fleet.models.providers

logger = logging.getLogger(__name__)

FEWEST_SHARED = 3


def same_past(apps: Any, providers: list[Any]) -> set[tuple[int, int]]:
    """Pairs of providers, the earlier first, whose ended runs show that they are one cluster.

    Several runs have the same id, owner, name and times, and so do most of those in the period that they span.
    """
    pairs = [(a.pk, b.pk) for a, b in combinations(providers, 2) if a.kind == b.kind]
    entries = apps.get_model("usage", "Entry").objects.filter(provider__in={pk for pair in pairs for pk in pair})
    ends: dict[int, dict[int, int]] = defaultdict(dict)
    for stored in entries.values_list("run", flat=True).iterator(2000):
        _, provider, native_id, _, name, owner, _, _, _, _, queued, started, until, *_ = json.loads(bytes(stored))
        if started and started < until:
            ends[provider][hash((native_id, name, owner, queued, started, until))] = until
    found = set()
    for a, b in pairs:
        shared = sorted(ends[a][run] for run in ends[a].keys() & ends[b].keys())
        if len(shared) >= FEWEST_SHARED:
            meanwhile = min(sum(shared[0] <= end <= shared[-1] for end in ends[pk].values()) for pk in (a, b))
            found |= {(a, b)} if 2 * len(shared) > meanwhile else set()
    return found


def find_twins(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """From stored settings and facts, by the rules that polls go on to use, and from identical runs."""
    from fleet import clusters

    rows = apps.get_model("fleet", "Provider").objects.order_by("pk")
    providers = list(rows)
    proven = same_past(apps, providers)
    for position, provider in enumerate(providers):
        provider.cluster = fleet.models.providers.new_cluster()
        try:
            identity = clusters.read_identity(provider)
        except Exception:  # a plug-in's fault must not stop the upgrade
            logger.exception("Cannot tell which cluster the provider %s talks to", provider.name)
            continue
        provider.cluster_identity = msgspec.to_builtins(identity)
        same = clusters.matching(provider.kind, identity, providers[:position])
        alike = (other for other in providers if (other.pk, provider.pk) in proven)
        keys = {other.cluster for other in alike if not identity.contradicts(clusters.stored_identity(other))}
        same += [other for other in providers[:position] if other.cluster in keys]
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
    dependencies = [("fleet", "0008_gpu_spellings"), ("usage", "0001_initial")]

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
