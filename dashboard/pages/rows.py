"""Jobs and nodes as tables show them: with their buttons, and any action that is under way."""

from collections.abc import Sequence
from dataclasses import dataclass

from django.db.models import Model, QuerySet

from fleet.actions.request import Offer, offers
from fleet.actions.targets import targets_of
from fleet.models import Action
from fleet.people import Actor


@dataclass(frozen=True)
class Row:
    item: Model
    offers: list[Offer]
    under_way: str


def rows_for(actor: Actor, items: Sequence[Model]) -> list[Row]:
    if not items:
        return []
    targets = targets_of(items[0])
    actions = Action.objects.filter(target_type=targets.name, target_id__in=[item.pk for item in items])
    verbs = dict(actions.filter(state__in=Action.OPEN_STATES).values_list("target_id", "verb"))
    labels = {verb.name: verb.label for verb in targets.verbs}
    return [
        Row(item, offers(actor, item) if actor.can_act else [], labels.get(verbs.get(item.pk, ""), ""))
        for item in items
    ]


def actions_on(item: Model) -> QuerySet[Action]:
    actions = Action.objects.filter(target_type=targets_of(item).name, target_id=item.pk)
    return actions.prefetch_related("provider").order_by("-pk")[:20]
