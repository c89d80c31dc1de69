"""Who sees what of a reservation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from fleet.models import Provider, Reservation
from fleet.permissions import Actor


@dataclass(frozen=True)
class Shown:
    """A reservation as one viewer may see it. Its times and nodes, in `row`, are for everyone."""

    row: Reservation
    name: str = ""  # empty if it is hidden
    reason: str = ""
    planned_by: str = ""
    users: tuple[str, ...] = ()
    accounts: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    mine: bool = False  # it takes the viewer's jobs

    @property
    def title(self) -> str:
        kind = "Maintenance" if self.row.maintenance else "Reserved"
        return f"{kind}: {self.name}" if self.name else kind


def shown_to(actor: Actor, rows: Iterable[Reservation]) -> list[Shown]:
    """The privacy rule. Maintenance has a public name and reason. Others show their name only to their own people."""
    providers: dict[int, Provider] = {}
    accounts_at = cache(lambda pk: providers[pk].offline_adapter().accounts())
    found = []
    for row in rows:
        names: set[str] = set()
        if actor.name and (row.users or row.accounts):
            if row.provider_id not in providers:
                providers[row.provider_id] = row.provider
            names = actor.names_at(providers[row.provider_id])
        chains: dict[str, Sequence[Sequence[str]]] = {
            name: accounts_at(row.provider_id).get(name, ()) if row.accounts else [[]] for name in names
        }
        report = row.as_report()
        mine = any(report.admits(name, chain) for name in names for chain in chains[name])
        if actor.sees_everyone:
            people = tuple(row.users), tuple(row.accounts), tuple(row.groups)
            found.append(Shown(row, row.name, row.reason, row.planned_by, *people, mine=mine))
        elif mine or row.maintenance:
            own = {account for name in names for chain in chains[name] for account in chain}
            users, accounts = (
                tuple(filter(names.__contains__, row.users)),
                tuple(filter(own.__contains__, row.accounts)),
            )
            found.append(Shown(row, row.name, row.reason if row.maintenance else "", "", users, accounts, mine=mine))
        else:
            found.append(Shown(row))
    return found
