"""Who hears of what."""

from collections.abc import Iterable
from functools import cached_property

from django.conf import settings

from dashboard.accounts.models import User
from dashboard.alerts.kinds import TOPICS
from dashboard.alerts.models import Destination, Preference
from fleet.models import Identity, Provider

Recipient = User | Destination


def why_unreachable(user: User) -> str:
    if not settings.EMAIL_HOST:
        return "No mail server is set up."
    if not user.is_active:
        return f"The account {user.username} is switched off."
    return "" if user.email else f"{user.username} has no e-mail address."


class Audience:
    """Reads people and destinations once, however many alerts there are."""

    @cached_property
    def users(self) -> dict[int, User]:
        return User.objects.filter(is_active=True).in_bulk()

    @cached_property
    def _operators(self) -> list[User]:
        return [user for user in self.users.values() if user.is_staff]

    @cached_property
    def _by_name(self) -> dict[str, User]:
        return {user.username: user for user in self.users.values()}

    @cached_property
    def _links(self) -> dict[tuple[int, str], int]:
        return {(pk, name): user for pk, name, user in Identity.objects.values_list("provider", "username", "user")}

    @cached_property
    def _choices(self) -> dict[int, dict[str, bool]]:
        return dict(Preference.objects.values_list("user", "choices"))

    @cached_property
    def _destinations(self) -> list[Destination]:
        return list(Destination.objects.filter(enabled=True))

    def owner(self, provider: Provider, name: str) -> User | None:
        """The reverse of `Actor.names_at`."""
        if linked := self._links.get((provider.pk, name)):
            return self.users.get(linked)
        return self._by_name.get(name) if provider.settings.get("same_usernames") else None

    def hears(self, user: User, topic: str) -> bool:
        return self._choices.get(user.pk, {}).get(topic, TOPICS[topic].heard)

    def of(self, topic: str, concerned: Iterable[User] = ()) -> list[Recipient]:
        people = concerned if TOPICS[topic].personal else self._operators
        destinations = [destination for destination in self._destinations if topic in destination.topics]
        return [*(user for user in people if self.hears(user, topic)), *destinations]
