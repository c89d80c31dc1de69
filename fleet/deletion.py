"""Deleting a provider with all that belongs to it, in short transactions that can be taken up again."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from django.db import models, transaction
from django.db.models import Q

from fleet import audit, clusters, config
from fleet.batches import work_off
from fleet.broker import POLL_QUEUE, enqueue
from fleet.models import Action, AuditEntry, ChangeCounter, Chunk, Machine, Provider


def delete_provider(provider: Provider, seconds: float = config.REQUEST_SECONDS) -> bool:
    """False if a worker has to finish it. From the first transaction on it is archived, and cannot be restored."""
    with transaction.atomic():
        stored = next((item for item in clusters.lock_all() if item.pk == provider.pk), None)
        if stored and not stored.deleting:
            audit.record("remove", "provider", stored, config.audit_values(stored))
            if not stored.archived_at:
                config.mark_archived(stored, True)
            Provider.objects.filter(pk=stored.pk).update(deleting=True)
    if not (done := _finish(provider, time.monotonic() + seconds)):
        enqueue("fleet.tasks.finish_deletions", POLL_QUEUE)
    return done


def finish_deletions() -> None:
    """And archivings."""
    for provider in Provider.objects.exclude(archived_at=None):
        (_finish if provider.deleting else config.finish_archiving)(provider, float("inf"))


def _finish(provider: Provider, until: float) -> bool:
    if not config.finish_archiving(provider, until):
        return False
    for rows in _belongings(provider):
        # Under its lock, because the site's polls link their rows to these.
        if not work_off(rows.order_by("pk"), partial(_delete, provider, rows), provider.lock, until):
            return False
    with transaction.atomic():
        providers = clusters.lock_all()
        if stored := next((item for item in providers if item.pk == provider.pk), None):
            providers.remove(stored)
            stored.delete()
            clusters.place(providers, {stored.site})
    return True


def _delete(provider: Provider, rows: models.QuerySet[Any], ids: Sequence[int]) -> None:
    going = rows.filter(pk__in=ids)
    config.provider_deleting.send(Provider, provider=provider, rows=going)
    if rows.model is Action:
        _keep_outcomes(provider, ids)
    going.delete()
    ChangeCounter.bump("providers")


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


def _keep_outcomes(provider: Provider, action_ids: Sequence[int]) -> None:
    """An action's audit entry would go with it. The entry takes over what only the action said."""
    entries = list(AuditEntry.objects.filter(action__in=action_ids).select_related("action"))
    for entry in entries:
        assert entry.action
        told = {"provider": provider.name, "outcome": entry.action.state, "message": entry.action.message}
        entry.changes += [[name, None, value] for name, value in (entry.action.params | told).items() if value]
        entry.action = None
    AuditEntry.objects.bulk_update(entries, ["changes", "action"])
