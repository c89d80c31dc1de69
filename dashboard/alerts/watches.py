"""Watches: notifying someone, once, when enough GPUs of a model are free."""

from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from dashboard.alerts import notifications
from dashboard.alerts.context import EvaluationContext, EvaluationLease
from dashboard.alerts.models import SETTINGS_TOPIC, TOPIC, Watch
from dashboard.alerts.notifications import Message
from dashboard.links import link
from fleet import audit, capacity
from fleet.actions.targets import Forbidden, Invalid
from fleet.models import ChangeCounter, Node, Partition
from fleet.permissions import Actor
from fleet.providers.utils.text import clean, counted
from jobs.queue.finder import reserved_slots

WATCH_LASTS = timedelta(days=7)
MOST_PER_PERSON = 10


def _nodes() -> list[Node]:
    return list(Node.objects.current().defer("details", "ref").prefetch_related("provider"))


def gpu_models() -> list[str]:
    return [pool.model for pool in capacity.pools(_nodes(), ()) if pool.model]


@transaction.atomic
def add(actor: Actor, model: str, gpus: int, *, one_node: bool = False) -> Watch:
    if not actor.can_act or actor.user_id is None:
        raise Forbidden("Viewers cannot wait for GPUs.")
    pools = {pool.model.lower(): pool for pool in capacity.pools(_nodes(), ()) if pool.model}
    if (pool := pools.get(model.lower())) is None:
        raise Invalid(f"There is no GPU model '{clean(model, 40)}'. There are: {', '.join(pools) or 'none yet'}.")
    if not 1 <= gpus <= pool.total:
        raise Invalid(f"Give a number from 1 to {pool.total:,}: that is how many {pool.model} GPUs there are.")
    theirs = Watch.objects.filter(user=actor.user_id)
    waiting = theirs.filter(met_at=None, expires_at__gt=timezone.now())
    if same := waiting.filter(model=pool.model, gpus=gpus, one_node=one_node).first():
        return same
    if waiting.count() >= MOST_PER_PERSON:
        raise Invalid(f"You can wait for at most {MOST_PER_PERSON} things at a time. Remove one first.")
    for met in theirs.exclude(met_at=None).order_by("-pk")[MOST_PER_PERSON:]:
        met.delete()
    watch = Watch.objects.create(
        user_id=actor.user_id, model=pool.model, gpus=gpus, one_node=one_node, expires_at=timezone.now() + WATCH_LASTS
    )
    audit.record("add", "notification", watch.user, None, _audit_values(watch), concerns=watch.user_id)
    ChangeCounter.bump(SETTINGS_TOPIC)
    ChangeCounter.bump(TOPIC)
    return watch


def _audit_values(watch: Watch) -> audit.Values:
    return {"waits for": counted(watch.gpus, f"{watch.model} GPU") + " on one node" * watch.one_node}


@transaction.atomic
def remove(watch: Watch) -> None:
    audit.record("remove", "notification", watch.user, _audit_values(watch), concerns=watch.user_id)
    watch.delete()
    ChangeCounter.bump(TOPIC)


def check_watches(lease: EvaluationLease, context: EvaluationContext) -> None:
    waiting = list(Watch.objects.filter(met_at=None, expires_at__gt=context.now).select_related("user"))
    if not waiting:
        return
    closed = set(Partition.objects.filter(accepts_jobs=False).values_list("provider", "name"))
    usable = [
        node
        for node in _nodes()
        if node.provider_id in context.current
        and not (node.partitions and all((node.provider_id, name) in closed for name in node.partitions))
    ]
    common, stale = capacity.pools(usable, ()), context.sources.keys() - context.current
    for watch in waiting:
        pools = capacity.own_pools(common, reserved_slots(watch.user.as_actor()), stale)
        pool = next((pool for pool in pools if pool.model.lower() == watch.model.lower()), None)
        free = 0 if pool is None else pool.most_on_one_node if watch.one_node else pool.free or 0
        if free < watch.gpus:
            continue
        with lease.writing():
            if Watch.objects.filter(pk=watch.pk).update(met_at=context.now):
                where = " on one node" if watch.one_node else ""
                subject = f"{counted(free, f'{watch.model} GPU')} {'is' if free == 1 else 'are'} free{where}"
                body = f"You asked to hear when {watch.gpus:,} would be. Nothing is held for you."
                notifications.post(Message("gpus_free", subject, body, link("overview")), [watch.user])
