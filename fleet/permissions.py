"""Who is asking, and the one rule for what they may act on."""

from dataclasses import dataclass
from functools import cached_property

from django.conf import settings
from django.db import models

from fleet.models import Identity, Provider
from fleet.projects import Reach, Tree, project_tree


class Role(models.TextChoices):
    VIEWER = "viewer"
    RESEARCHER = "researcher"
    OPERATOR = "operator"
    ADMIN = "admin"


@dataclass
class Actor:
    user_id: int | None  # None for a policy
    name: str
    role: Role

    @property
    def is_operator(self) -> bool:
        return self.role in (Role.OPERATOR, Role.ADMIN)

    @property
    def is_admin(self) -> bool:
        return self.role is Role.ADMIN

    @property
    def can_act(self) -> bool:
        return self.role is not Role.VIEWER

    @property
    def sees_everyone(self) -> bool:
        """The privacy rule. Without this, other people's work shows only as load."""
        return self.is_operator or not settings.PRIVATE_JOBS

    @cached_property
    def _links(self) -> list[Identity]:
        if not (self.user_id or self.name):
            return []
        return list(Identity.objects.filter(models.Q(user_id=self.user_id) | models.Q(username=self.name)))

    def names_at(self, provider: Provider) -> set[str]:
        links = [link for link in self._links if link.provider_id == provider.pk]
        names = {link.username for link in links if link.user_id == self.user_id}
        # A name that an admin has linked to someone else is not ours, however alike.
        taken = any(link.username == self.name for link in links)
        if self.name and provider.settings.get("same_usernames") and not taken:
            names.add(self.name)
        return names

    @cached_property
    def _tree(self) -> Tree:
        return project_tree()

    @cached_property
    def _led(self) -> Reach:
        return self._tree.led_by(self.user_id)

    def projects_at(self, provider: Provider) -> set[str]:
        """The provider's projects that they lead, as its jobs spell them. Those below a project are included."""
        led = {name for provider_id, name in self._led if provider_id == provider.pk}
        return led | self._tree.coordinated_by(provider.pk, self.names_at(provider))

    def may_see_inside(self, provider: Provider, owner: str) -> bool:
        """Whether they may read a job's log, and report its training progress."""
        return self.is_operator or owner in self.names_at(provider)

    def why_forbidden(self, provider: Provider | None, owner: str | None, *, spends: bool = False) -> str:
        """Empty if this person may act on a thing with that owner. Nodes and faults have none."""
        if self.is_operator:
            return ""
        if not self.can_act:
            return "Viewers cannot act."
        if provider is None or owner is None:
            return "Only operators can do this."
        if owner not in self.names_at(provider):
            return "Only its owner or an operator can do this. If it is yours, ask an admin to link your user name."
        if spends and not provider.settings.get("researchers_may_spend"):
            return "This spends money, so only operators can do it."
        return ""
