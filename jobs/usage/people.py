"""Who is who. A person is an account with its names at the providers, or a provider's name that has no account.

One name at two providers is one person only where that is known: an admin has linked both or given both providers the
site's own user names, the two are one cluster, or one is a hub whose server for that name ran at the other.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from django.contrib.auth import get_user_model

from fleet import projects
from fleet.cache import shared
from fleet.models import ChangeCounter, Identity, Provider
from jobs.permissions import OTHERS
from jobs.usage.models import HubName, SeenName

TOPIC = "people"
MAX_KEY_LENGTH = 400  # a user name with its provider's

Name = tuple[int, str]  # a provider's id, and a user name there


@dataclass(eq=False, slots=True)
class Person:
    name: str  # of their account, or else at their providers. Namesakes share it
    address: str  # unique, and it says nothing of namesakes: one with no account has their provider in brackets
    key: str = ""  # unique too, and just their name wherever that is clear. It labels their row in reports
    user_id: int | None = None
    names: list[Name] = field(default_factory=list)  # for an account, exactly what `Actor.names_at` gives
    also: list[Name] = field(default_factory=list)  # known to be theirs, but with no link they give no rights

    @property
    def counted(self) -> list[Name]:
        """All whose usage is theirs."""
        return self.names + self.also

    def key_for(self, *, private: bool) -> str:
        """For links. Under privacy, the key would tell whether they have a namesake."""
        return self.address if private else self.key


class People:
    """Shared between requests, so nothing in it may be changed."""

    def __init__(
        self,
        providers: Iterable[Provider],
        accounts: Mapping[str, int],
        links: Mapping[Name, int],
        owners: Collection[Name],
        members: Collection[Name],
        served: Iterable[tuple[int, int, str]],
    ) -> None:
        self._providers = {provider.pk: provider for provider in providers}
        self._site_wide = {pk for pk, provider in self._providers.items() if provider.settings.get("same_usernames")}
        self._accounts = {(pk, name): user for pk in self._site_wide for name, user in accounts.items()} | dict(links)
        self._of_site: dict[str, Person] = {}
        self.by_user = {pk: Person(name, name, user_id=pk) for name, pk in accounts.items()}
        self.by_name: dict[Name, Person] = {}
        self.by_key: dict[str, Person] = {}
        self._by_address: dict[str, Person] = {}
        clusters, names = {pk: it.cluster for pk, it in self._providers.items()}, {*self._accounts, *owners, *members}
        hubs, alike = defaultdict(set), defaultdict(list)
        for pk, hub, name in (row for row in served if row[0] in clusters and row[1] in clusters):
            hubs[clusters[pk], name].add(clusters[hub])
            names.add((hub, name))
        # Two hubs may have given one name to two people, and then nothing tells whose the scheduler's is.
        origins = {key: its.pop() for key, its in hubs.items() if len(its) == 1}
        for pk, name in sorted(names):
            if name and pk in clusters:
                alike[origins.get((clusters[pk], name), clusters[pk]), name].append((pk, name))
        for group in alike.values():
            self._place(group)
        self._label({self.by_name[name] for name in owners if name in self.by_name})

    def _place(self, names: list[Name]) -> None:
        """These are one person's, unless an admin has given them to several."""
        claimed = {name: person for name in names if (person := self.by_user.get(self._accounts.get(name, 0)))}
        for name, person in claimed.items():
            self.by_name[name] = person
            person.names.append(name)
        if not (rest := [name for name in names if name not in claimed]):
            return
        provider_id, text = rest[0]
        if len(accounts := set(claimed.values())) == 1:
            person = accounts.pop()
        elif any(pk in self._site_wide for pk, _ in rest):
            person = self._of_site.setdefault(text, Person(text, text))
        else:
            person = Person(text, f"{text} ({self._providers[provider_id].name})")
        (person.also if person.user_id else person.names).extend(rest)
        self.by_name.update(dict.fromkeys(rest, person))

    def _label(self, with_usage: set[Person]) -> None:
        """An account that has names keeps its own. Otherwise a name goes to its only bearer, or its only owner."""
        people = list(dict.fromkeys([*self.by_user.values(), *self._of_site.values(), *self.by_name.values()]))
        for person in people:
            person.address = _claim(self._by_address, person.address, person)
        rank = {it: 0 if it.address == it.name and it.names else 1 if it in with_usage else 2 for it in people}
        bearers = Counter((person.name, rank[person]) for person in people)
        best = dict(sorted(bearers, key=lambda pair: -pair[1]))
        plain = {it: rank[it] == best[it.name] and bearers[it.name, rank[it]] == 1 for it in people}
        for person in sorted(people, key=lambda person: not plain[person]):
            longer = f"{person.name} (account)" if person.user_id else person.address
            person.key = _claim(self.by_key, person.name if plain[person] else longer, person)

    def account_of(self, provider_id: int, name: str) -> int | None:
        """The reverse of `Actor.names_at`: who has the rights of this owner."""
        return self._accounts.get((provider_id, name))

    def key_of(self, provider_id: int, name: str, *, private: bool = False) -> str:
        return person.key_for(private=private) if (person := self.by_name.get((provider_id, name))) else name

    def find(self, key: str, *, private: bool = False) -> Person | None:
        """The reverse of `Person.key_for`. An address works for every viewer, so a link outlasts a new namesake."""
        return (None if private else self.by_key.get(key)) or self._by_address.get(key)


def _claim(taken: dict[str, Person], text: str, person: Person) -> str:
    while text in taken or text == OTHERS:  # a provider's name can be any text
        text += "'"
    taken[text] = person
    return text


def keys_among(people: Collection[Person]) -> dict[Person, str]:
    """Labels for someone who may know only of these people."""
    bearers = Counter(text for person in people for text in {person.name, person.address})
    return {it: it.name if bearers[it.name] == 1 and it.name != OTHERS else it.address for it in people}


@shared(TOPIC, projects.TOPIC, seconds=3600)
def everyone() -> People:
    """All accounts, all owners in the ledger, and all members of projects."""
    links = {(pk, name): user for pk, name, user in Identity.objects.values_list("provider", "username", "user")}
    accounts = dict(get_user_model().objects.values_list("username", "pk"))
    owners = set(SeenName.objects.filter(kind="owner").values_list("provider", "name"))
    sources = (source for project in projects.project_tree().projects for source in project.sources)
    members = {(source.provider_id, name) for source in sources for name in (*source.members, *source.coordinators)}
    served = HubName.objects.values_list("provider", "hub", "name")
    return People(Provider.objects.defer("facts"), accounts, links, owners, members, served)


def note_change(update_fields: Collection[str] | None = None, **signal: object) -> None:
    """After an account or a link was saved or deleted. Writes in bulk send no signal, and call it themselves."""
    if update_fields is None or not {"username", "user", "provider"}.isdisjoint(update_fields):
        ChangeCounter.bump(TOPIC)


def note_served(names: Collection[tuple[int, int, str]]) -> None:
    """Takes the ids of a scheduler and a hub, with the owner that a server and its job there both have."""
    known = HubName.objects.filter(provider__in={row[0] for row in names}, name__among={row[2] for row in names})
    if new := set(names) - set(known.values_list("provider", "hub", "name")):
        rows = [HubName(provider_id=pk, hub_id=hub, name=name) for pk, hub, name in new]
        HubName.objects.bulk_create(rows, batch_size=500, ignore_conflicts=True)
        note_owners()


def note_owners() -> None:
    """The ledger has new owners. It shares the counter of new projects, since polls that locked two could deadlock."""
    ChangeCounter.bump(projects.TOPIC)
