"""Whose usage a viewer sees by name. The page, the CSV files, the API and the lists of budgets all ask here."""

from dataclasses import dataclass

from fleet.models import Provider
from fleet.people import Actor

OTHERS = "(others)"  # stands for every owner and project that the viewer may not see


@dataclass(frozen=True)
class Sight:
    own: frozenset[tuple[int, str]] | None = None  # by provider id, the owners seen by name; None is all
    only_own: bool = False  # the rest are left out, and not merely nameless

    def shows(self, provider: int, owner: str) -> bool:
        return self.own is None or (provider, owner) in self.own


EVERYONE = Sight()


def sight_of(actor: Actor, *, mine: bool = False) -> Sight:
    if actor.sees_everyone and not mine:
        return EVERYONE
    providers = Provider.objects.defer("facts")
    return Sight(frozenset((provider.pk, name) for provider in providers for name in actor.names_at(provider)), mine)
