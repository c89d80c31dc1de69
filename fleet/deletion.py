"""Deleting a provider with all that belongs to it, in short transactions that can be taken up again."""

import time
from collections.abc import Iterator
from typing import Any

from django.db import models, transaction
from django.db.models import Q

from fleet import audit, clusters, config
from fleet.broker import POLL_QUEUE, enqueue
from fleet.db import CHUNK
from fleet.models import Action, AuditEntry, Chunk, Machine, Provider

REQUEST_SECONDS = 5  # a worker does the rest


def delete_provider(provider: Provider, seconds: float = REQUEST_SECONDS) -> bool:
    """False if a worker has to finish it. From the first transaction on it is archived, and cannot be restored."""
    with transaction.atomic():
        stored = next((item for item in clusters.lock_all() if item.pk == provider.pk), None)
        if stored and not stored.deleting:
            audit.record("remove", "provider", stored, config.audit_values(stored))
            if not stored.archived_at:
                config.set_archived(stored, True)
            config.provider_deleting.send(Provider, provider=stored)
            Provider.objects.filter(pk=stored.pk).update(deleting=True)
    if not (done := _finish(provider, time.monotonic() + seconds)):
        enqueue("fleet.tasks.finish_deletions", POLL_QUEUE)
    return done


def finish_deletions() -> None:
    for provider in Provider.objects.filter(deleting=True):
        _finish(provider, float("inf"))


def _finish(provider: Provider, until: float) -> bool:
    for rows in _belongings(provider):
        left = rows
        while ids := list(left.order_by("pk").values_list("pk", flat=True)[:CHUNK]):
            left = rows.filter(pk__gt=ids[-1])  # or each step would pass over the other providers' rows again
            if time.monotonic() > until:
                return False
            with transaction.atomic():
                provider.lock_site(provider.site)  # the site's polls link their rows to these
                if rows.model is Action:
                    _keep_outcomes(provider, ids)
                rows.model._base_manager.filter(pk__in=ids).delete()
    with transaction.atomic():
        providers = clusters.lock_all()
        if stored := next((item for item in providers if item.pk == provider.pk), None):
            providers.remove(stored)
            stored.delete()
            clusters.place(providers, {stored.site})
    return True


def _belongings(provider: Provider) -> Iterator[models.QuerySet[Any]]:
    """The rows of every app that go with it."""
    yield Action.objects.filter(provider=provider)
    read = Q(gpus_provider=provider) | Q(host_provider=provider)
    if not Provider.objects.filter(site=provider.site).exclude(pk=provider.pk).exists():
        yield Chunk.objects.filter(series__machine__in=Machine.objects.filter(read))
        yield Machine.objects.filter(read)
    for relation in Provider._meta.get_fields(include_hidden=True):
        if isinstance(relation, models.ManyToOneRel) and relation.on_delete is models.CASCADE:
            model: Any = relation.related_model
            yield model._base_manager.filter(**{relation.field.name: provider})


def _keep_outcomes(provider: Provider, action_ids: list[int]) -> None:
    """An action's audit entry would go with it. The entry takes over what only the action said."""
    entries = list(AuditEntry.objects.filter(action__in=action_ids).select_related("action"))
    for entry in entries:
        assert entry.action
        told = {"provider": provider.name, "outcome": entry.action.state, "message": entry.action.message}
        entry.changes += [[name, None, value] for name, value in (entry.action.params | told).items() if value]
        entry.action = None
    AuditEntry.objects.bulk_update(entries, ["changes", "action"])
