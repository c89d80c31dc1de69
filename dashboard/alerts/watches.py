"""Watches: notifying someone, once, when enough GPUs of a model are free."""

from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from dashboard.alerts import notifications
from dashboard.alerts.context import EvaluationContext, EvaluationLease
from dashboard.alerts.models import SETTINGS_TOPIC, TOPIC, Watch
from dashboard.alerts.notifications import Message
from dashboard.links import link
from fleet import audit, capacity, catalog
from fleet.actions.targets import Forbidden, Invalid
from fleet.capacity import Pool
from fleet.models import ChangeCounter, Node, Partition
from fleet.permissions import Actor
from fleet.providers.utils.text import clean, counted
from jobs.queue.standing import reserved_slots

WATCH_LASTS = timedelta(days=7)
MOST_PER_PERSON = 10


def _nodes() -> list[Node]:
    return list(Node.objects.current().defer("details", "ref").prefetch_related("provider"))


def gpu_models() -> list[str]:
    """Each model, and each size of one that comes in several."""
    label, pools = catalog.current().label, capacity.pools(_nodes(), ())
    named = (name for pool in pools if pool.model for name in (pool.label, *sorted(map(label, pool.spellings))))
    return list(dict.fromkeys(named))


def _pool_of(model: str, nodes: list[Node]) -> list[Pool]:
    """The GPUs that would serve someone who waits for this model, as one pool or none."""
    known = catalog.current()
    pools = capacity.pools(nodes, (), lambda spelling: "wanted" * known.satisfies(model, spelling))
    return [pool for pool in pools if pool.model and known.satisfies(model, pool.model)]


@transaction.atomic
def add(actor: Actor, model: str, gpus: int, *, one_node: bool = False) -> Watch:
    if not actor.can_act or actor.user_id is None:
        raise Forbidden("Viewers cannot wait for GPUs.")
    if (pool := next(iter(_pool_of(model, _nodes())), None)) is None:
        there = ", ".join(gpu_models()) or "none yet"
        raise Invalid(f"There is no GPU model '{clean(model, 40)}'. There are: {there}.")
    name = next((it for it in sorted(pool.spellings) if it.lower() == model.lower()), catalog.current().label(model))
    if not 1 <= gpus <= pool.total:
        raise Invalid(f"Give a number from 1 to {pool.total:,}: that is how many {name} GPUs there are.")
    theirs = Watch.objects.filter(user=actor.user_id)
    waiting = theirs.filter(met_at=None, expires_at__gt=timezone.now())
    if same := waiting.filter(model=name, gpus=gpus, one_node=one_node).first():
        return same
    if waiting.count() >= MOST_PER_PERSON:
        raise Invalid(f"You can wait for at most {MOST_PER_PERSON} things at a time. Remove one first.")
    for met in theirs.exclude(met_at=None).order_by("-pk")[MOST_PER_PERSON:]:
        met.delete()
    watch = Watch.objects.create(
        user_id=actor.user_id, model=name, gpus=gpus, one_node=one_node, expires_at=timezone.now() + WATCH_LASTS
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
    common = {model: _pool_of(model, usable) for model in {watch.model for watch in waiting}}
    stale, label = context.sources.keys() - context.current, catalog.current().label
    for watch in waiting:
        pools = capacity.own_pools(common[watch.model], reserved_slots(watch.user.as_actor()), stale)
        pool = next(iter(pools), None)
        free = 0 if pool is None else pool.most_on_one_node if watch.one_node else pool.free or 0
        if free < watch.gpus:
            continue
        with lease.writing():
            if Watch.objects.filter(pk=watch.pk).update(met_at=context.now):
                where = " on one node" if watch.one_node else ""
                subject = f"{counted(free, f'{label(watch.model)} GPU')} {'is' if free == 1 else 'are'} free{where}"
                body = f"You asked to hear when {watch.gpus:,} would be. Nothing is held for you."
                notifications.post(Message("gpus_free", subject, body, link("overview")), [watch.user])
