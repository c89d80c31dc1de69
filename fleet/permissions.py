"""Who is asking, and the one rule for what they may act on."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, Protocol

from django.conf import settings
from django.contrib.auth import get_user_model
from django.db import models

from fleet.cache import shared
from fleet.models import Identity, Provider
from fleet.projects import TOPIC, Project, Reach, Tree, project_tree


class Role(models.TextChoices):
    VIEWER = "viewer"
    RESEARCHER = "researcher"
    OPERATOR = "operator"
    ADMIN = "admin"


class Leadership(IntEnum):
    """How much of a project, with all below it, someone leads."""

    NONE = 0
    PART = 1  # a coordinator at one provider, where the project has more than that
    WHOLE = 2


class Work(Protocol):
    """A job, a sweep or the subject of an action. The rule takes it whole, so no caller can leave out the project."""

    @property
    def provider(self) -> Provider: ...

    @property
    def owner(self) -> str | None: ...

    @property
    def project(self) -> str: ...


class _Leads(NamedTuple):
    tree: Tree
    providers: list[Provider]  # that have coordinators
    # Whoever is in neither of these leads nothing, which is then known without a query.
    users: set[int]
    names: set[str]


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
        """The privacy rule. Without this, the work of others shows only as load, outside the projects they lead."""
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
    def _among_leads(self) -> _Leads | None:
        if not (self.user_id or self.name):
            return None
        leads = _leads()
        return leads if self.user_id in leads.users or self.name in leads.names else None

    @cached_property
    def reach(self) -> Reach:
        """All that they lead, with the projects below it. It is empty for most people."""
        return self._with_coordinated(Tree.led_by)

    @cached_property
    def mandate(self) -> Reach:
        """The part of their reach in which they act. The rest rolls up to them only because of its name."""
        return self._with_coordinated(Tree.entrusted_to)

    def _with_coordinated(self, of_named_lead: Callable[[Tree, int | None], Reach]) -> Reach:
        if not self._among_leads:
            return frozenset()
        tree, providers = self._among_leads.tree, self._among_leads.providers
        coordinated = ((it.pk, name) for it in providers for name in tree.coordinated_by(it.pk, self.names_at(it)))
        return frozenset(pair for pair in (*of_named_lead(tree, self.user_id), *coordinated) if pair[1])

    def projects_at(self, provider: Provider) -> set[str]:
        """The provider's projects that they lead, as its jobs spell them."""
        return {name for provider_id, name in self.reach if provider_id == provider.pk}

    def leadership(self, project: Project) -> Leadership:
        """To lead a project is not to lead the one above it, even in part."""
        if any(self.user_id in above.named_leads or self.user_id in above.group_leads for above in project.line()):
            return Leadership.WHOLE
        if not any((source.provider_id, source.name) in self.reach for source in project.sources):
            return Leadership.NONE
        return Leadership.WHOLE if project.reach <= self.reach else Leadership.PART

    @cached_property
    def led_projects(self) -> list[Project]:
        """Those that they lead wholly or in part, by name, without those that are below another of them."""
        projects = self._among_leads.tree.projects if self._among_leads else []
        led = dict.fromkeys(project for project in projects if self.leadership(project))
        return [project for project in led if sum(above in led for above in project.line()) == 1]

    def owns(self, work: Work) -> bool:
        return work.owner in self.names_at(work.provider)

    def leads(self, work: Work) -> bool:
        return (work.provider.pk, work.project) in self.reach

    def is_entrusted_with(self, work: Work) -> bool:
        return self.leads(work) and (work.provider.pk, work.project) in self.mandate

    def may_see(self, work: Work) -> bool:
        """Whether they see it by name. `jobs.permissions` says the same of many at once."""
        return self.sees_everyone or self.owns(work) or self.leads(work)

    def may_see_inside(self, work: Work) -> bool:
        """Whether they may read its log."""
        as_lead = logs_open_to_leads(work.provider) and self.is_entrusted_with(work)
        return self.is_operator or self.owns(work) or as_lead

    def may_report_for(self, work: Work) -> bool:
        """Whether they may report its training progress, which is the job's own word."""
        return self.can_act and (self.is_operator or self.owns(work))

    def why_forbidden(self, work: Work | None, *, spends: bool = False) -> str:
        """Empty if this person may act on it. None is for what nobody owns, such as a node or a fault."""
        if self.is_operator:
            return ""
        if not self.can_act:
            return "Viewers cannot act."
        if work is None or work.owner is None:
            return "Only operators can do this."
        if not (self.owns(work) or self.leads(work)):
            lead = ", or a lead of its project" if work.project else ""
            link = "If it is yours, ask an admin to link your user name."
            return f"Only its owner or an operator can do this{lead}. {link}"
        if not (self.owns(work) or self.is_entrusted_with(work)):
            return (
                f"Only another provider puts a project named {work.project} below yours, so you cannot act on it here. "
                "If it is the same project, an admin can confirm that by setting its parent."
            )
        if spends and not work.provider.settings.get("researchers_may_spend"):
            return "This spends money, so only operators can do it."
        return ""


def logs_open_to_leads(provider: Provider) -> bool:
    """Off by default: a log can hold secrets, and gpudeck reads it with more rights than a provider gives a lead."""
    return bool(provider.settings.get("leads_may_read_logs"))


def actor_of(user_id: int | None) -> Actor | None:
    """None unless the account is there and active."""
    found = get_user_model().objects.filter(pk=user_id or 0, is_active=True).values_list("username", "role").first()
    return Actor(user_id, found[0], Role(found[1])) if found else None


@shared(TOPIC)
def _leads() -> _Leads:
    tree = project_tree()
    sources = [source for project in tree.projects for source in project.sources if source.coordinators]
    names = {name for source in sources for name in source.coordinators}
    users = {pk for project in tree.projects for pk in (*project.named_leads, *project.group_leads)}
    users.update(Identity.objects.filter(username__among=names).values_list("user", flat=True))
    providers = Provider.objects.filter(pk__in={source.provider_id for source in sources}).defer("facts")
    return _Leads(tree, list(providers), users, names)
