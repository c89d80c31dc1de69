"""The jobs, actions, audit entries and usage that a person may see. Pages and the API read them through here."""

from collections.abc import Iterable
from dataclasses import dataclass

from django.db.models import Q, QuerySet

from fleet.models import Action, AuditEntry, Provider
from fleet.permissions import Actor, Role
from fleet.projects import Reach
from jobs.models import Job, Sweep

OTHERS = "(others)"  # shown in place of every owner and project that the viewer may not see


def owned_by(actor: Actor, providers: Iterable[Provider]) -> Q:
    mine = Q(pk__in=[])
    for provider in providers:
        mine |= Q(provider=provider, owner__in=actor.names_at(provider))
    return mine


def own_jobs(actor: Actor) -> QuerySet[Job]:
    return Job.objects.filter(owned_by(actor, Provider.objects.defer("facts")))


def visible_jobs(actor: Actor) -> QuerySet[Job]:
    """For looking up by id. It includes the pod that their server runs as, whoever that is listed under."""
    if actor.sees_everyone:
        return Job.objects.all()
    mine = owned_by(actor, Provider.objects.defer("facts"))
    return Job.objects.filter(mine | Q(front__in=Job.objects.filter(mine)))


def visible_sweeps(actor: Actor) -> QuerySet[Sweep]:
    """All the tasks of a sweep have its owner, so whoever sees it may see each of them."""
    if actor.sees_everyone:
        return Sweep.objects.all()
    return Sweep.objects.filter(owned_by(actor, Provider.objects.defer("facts")))


def visible_actions(actor: Actor) -> QuerySet[Action]:
    """Their own, anyone's on their jobs and sweeps, and those on nodes, which affect everyone."""
    if actor.sees_everyone:
        return Action.objects.all()
    on_theirs = Q(target_type="job", target_id__in=own_jobs(actor).values("pk"))
    on_theirs |= Q(target_type="sweep", target_id__in=visible_sweeps(actor).values("pk"))
    return Action.objects.filter(Q(user=actor.user_id) | Q(target_type="node") | on_theirs)


def visible_audit(actor: Actor) -> QuerySet[AuditEntry]:
    """An entry is for those who may see its target. One of a type that is not named here is for admins."""
    if actor.role is Role.ADMIN:
        return AuditEntry.objects.all()
    seen = Q(concerns=actor.user_id) | Q(target_type="person", target_id=actor.user_id)
    seen |= Q(target_type="fault") | Q(target_type="alert", user=actor.user_id)
    if actor.sees_everyone:
        seen |= Q(action__isnull=False) | Q(target_type="job")
    else:
        seen |= Q(action__in=visible_actions(actor)) | Q(target_type="job", target_id__in=own_jobs(actor).values("pk"))
    if actor.is_operator:
        seen |= Q(target_type__in=("alert", "request", "gpu_request", "policy"))
    return AuditEntry.objects.filter(seen)


@dataclass(frozen=True)
class Visibility:
    """Whose usage a viewer sees by name, on the page, in the CSV files and in the API."""

    own: frozenset[tuple[int, str]] | None = None  # by provider id, the owners seen by name; None is all
    only_own: bool = False  # the rest are left out, and not merely nameless
    led: Reach = frozenset()  # the projects in which every owner is seen by name

    def shows(self, provider: int, owner: str) -> bool:
        return self.own is None or (provider, owner) in self.own


EVERYONE = Visibility()


def visibility_of(actor: Actor, *, mine: bool = False) -> Visibility:
    if actor.sees_everyone and not mine:
        return EVERYONE
    providers = Provider.objects.defer("facts")
    own = frozenset((provider.pk, name) for provider in providers for name in actor.names_at(provider))
    return Visibility(own, mine, frozenset() if mine else reach_of(actor, providers))


def reach_of(actor: Actor, providers: Iterable[Provider]) -> Reach:
    """All that they lead."""
    return frozenset((provider.pk, name) for provider in providers for name in actor.projects_at(provider))
