"""Who is who. A person is an account with the names that are linked to it, or a provider's name that has no account.

Names at two providers are one person only where an admin has said so: by linking both, or by giving both providers the
site's own user names.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from django.contrib.auth import get_user_model

from fleet import projects
from fleet.cache import shared
from fleet.models import Identity, Provider
from jobs.usage.models import SeenName

TOPIC = "people"


@dataclass(eq=False, slots=True)
class Person:
    key: str  # unique. It labels their row in reports, and is in the address of their page
    user_id: int | None = None
    names: list[tuple[int, str]] = field(default_factory=list)  # each with its provider's id


class People:
    """Shared between requests, so nothing in it may be changed."""

    def __init__(self, providers: list[Provider], accounts: dict[str, int], links: dict[tuple[int, str], int]) -> None:
        self.by_user = {pk: Person(username, pk) for username, pk in accounts.items()}
        self.by_name: dict[tuple[int, str], Person] = {}
        self.by_key: dict[str, Person] = {}
        self._providers, self._accounts, self._links = {item.pk: item for item in providers}, accounts, links

    def _place(self, names: set[tuple[int, str]]) -> None:
        unlinked: dict[tuple[str, str], Person] = defaultdict(lambda: Person(""))
        for provider_id, name in sorted(names):
            if provider := self._providers.get(provider_id):
                site_wide = provider.settings.get("same_usernames")
                user_id = self._links.get((provider_id, name)) or (self._accounts.get(name) if site_wide else None)
                person = self.by_user.get(user_id or 0) or unlinked[name, "" if site_wide else provider.cluster]
                person.names.append((provider_id, name))
                self.by_name[provider_id, name] = person
        self.by_key = {person.key: person for person in self.by_user.values() if person.names}
        uses = Counter([*self.by_key, *(name for name, _ in unlinked)])
        for (name, _), person in unlinked.items():
            self._add(person, name if uses[name] == 1 else f"{name} ({self._providers[person.names[0][0]].name})")
        for person in (person for person in self.by_user.values() if not person.names):
            self._add(person, f"{person.key} (account)" if person.key in self.by_key else person.key)

    def _add(self, person: Person, key: str) -> None:
        while key in self.by_key:  # a provider's name can be any text
            key += "'"
        person.key, self.by_key[key] = key, person

    def key_of(self, provider_id: int, name: str) -> str:
        return person.key if (person := self.by_name.get((provider_id, name))) else name


@shared(TOPIC, projects.TOPIC)
def everyone() -> People:
    """All accounts, all owners in the ledger, and all members of projects."""
    links = {(pk, name): user for pk, name, user in Identity.objects.values_list("provider", "username", "user")}
    accounts = dict(get_user_model().objects.values_list("username", "pk"))
    people = People(list(Provider.objects.defer("facts")), accounts, links)
    sources = (source for project in projects.project_tree().projects for source in project.sources)
    listed = {(source.provider_id, name) for source in sources for name in (*source.members, *source.coordinators)}
    people._place({*links, *listed, *SeenName.objects.filter(kind="owner").values_list("provider", "name")})
    return people
