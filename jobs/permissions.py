"""The jobs, actions, audit entries and usage that a person may see. Pages and the API read them through here."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta

from django.db.models import Exists, F, Func, OuterRef, Q, QuerySet, Subquery
from django.db.models.lookups import IsNull

from fleet.db import Among
from fleet.models import Action, AuditEntry, Provider
from fleet.permissions import Actor, Leadership, Role
from fleet.projects import Reach
from jobs.models import Job, Sweep

OTHERS = "(others)"  # shown in place of every owner and project that the viewer may not see
RECENT = timedelta(days=30)  # for so long after their last job in a project, its quotas count as a person's


def owned_by(actor: Actor, providers: Iterable[Provider]) -> Q:
    mine = Q(pk__in=[])
    for provider in providers:
        mine |= Q(provider=provider, owner__in=actor.names_at(provider))
    return mine


def own_jobs(actor: Actor) -> QuerySet[Job]:
    return Job.objects.filter(owned_by(actor, Provider.objects.defer("facts")))


def named_in(column: str | F | Func, names: Iterable[tuple[int, str]]) -> Q:
    """Of jobs or sweeps: those whose column has one of these names, at the provider whose id goes with it."""
    by_provider = defaultdict(set)
    for provider_id, name in names:
        by_provider[provider_id].add(name)
    found = Q(pk__in=[])
    for provider_id, its in sorted(by_provider.items()):
        found |= Q(Among(F(column) if isinstance(column, str) else column, its), provider=provider_id)
    return found


def led_by(actor: Actor) -> Q:
    return named_in("project", actor.reach)


def owned_or_led(actor: Actor) -> Q:
    """The jobs or sweeps that they see under privacy."""
    return owned_by(actor, Provider.objects.defer("facts")) | led_by(actor)


def visible_jobs(actor: Actor) -> QuerySet[Job]:
    """For looking up by id. It includes the pod that a visible server runs as, whoever that is listed under."""
    if actor.sees_everyone:
        return Job.objects.all()
    mine = owned_by(actor, Provider.objects.defer("facts"))
    seen = mine | Q(front__in=Job.objects.filter(mine))
    if actor.reach:  # for EXISTS, PostgreSQL would first gather all the jobs that a department ever had
        front = Subquery(Job.objects.filter(led_by(actor), pk=OuterRef("front")).values("pk")[:1])
        seen |= led_by(actor) | (Q(front__isnull=False) & Q(IsNull(front, False)))
    return Job.objects.filter(seen)


def visible_sweeps(actor: Actor) -> QuerySet[Sweep]:
    """All the tasks of a sweep have its owner and its project, so whoever sees it may see each of them."""
    return Sweep.objects.all() if actor.sees_everyone else Sweep.objects.filter(owned_or_led(actor))


def points_at_led(model: type[Job | Sweep], column: str, actor: Actor) -> Q:
    """Rows whose column has the id of something that they lead. A department has too many jobs to list their ids."""
    return Q(Exists(model.objects.filter(led_by(actor), pk=OuterRef(column)))) if actor.reach else Q(pk__in=[])


def _on_their(target_type: str, model: type[Job | Sweep], actor: Actor) -> Q:
    """Of actions or audit entries: those on what they own or lead."""
    own = model.objects.filter(owned_by(actor, Provider.objects.defer("facts"))).values("pk")
    return Q(Q(target_id__in=own) | points_at_led(model, "target_id", actor), target_type=target_type)


def visible_actions(actor: Actor) -> QuerySet[Action]:
    """Their own, anyone's on the jobs and sweeps that they own or lead, and those on nodes, which affect everyone."""
    if actor.sees_everyone:
        return Action.objects.all()
    on_theirs = _on_their("job", Job, actor) | _on_their("sweep", Sweep, actor)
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
        seen |= Q(action__in=visible_actions(actor)) | _on_their("job", Job, actor)
    if actor.is_operator:
        seen |= Q(target_type__in=("alert", "request", "gpu_request", "policy"))
    return AuditEntry.objects.filter(seen)


@dataclass(frozen=True)
class Visibility:
    """Whose usage a viewer sees by name, on the page, in the CSV files and in the API."""

    own: frozenset[tuple[int, str]] | None = None  # by provider id, the owners seen by name; None is all
    only_own: bool = False  # the rest are left out, and not merely nameless
    led: Reach = frozenset()  # the projects in which every owner is seen by name
    leads: frozenset[str] = frozenset()  # the keys of the projects that they lead
    partly: frozenset[str] = frozenset()  # those of them that have more than their provider's part
    named: frozenset[str] = frozenset()  # the casefolded names that they lead at any provider, even a deleted one

    @property
    def private(self) -> bool:
        return self.own is not None

    def shows(self, provider: int, owner: str, project: str) -> bool:
        if self.own is None or (provider, owner) in self.own:
            return True
        return (provider, project) in self.led or project.casefold() in self.named


EVERYONE = Visibility()


def visibility_of(actor: Actor, *, mine: bool = False) -> Visibility:
    if actor.sees_everyone and not mine:
        return EVERYONE
    providers = Provider.objects.defer("facts")
    own = frozenset((provider.pk, name) for provider in providers for name in actor.names_at(provider))
    if mine:
        return Visibility(own, only_own=True)
    led = {it: how for top in actor.led_projects for it in top.subtree() if (how := actor.leadership(it))}
    named = (it for it in led if any(actor.user_id in above.named_leads | above.group_leads for above in it.line()))
    return Visibility(
        own,
        led=actor.reach,
        leads=frozenset(project.key for project in led),
        partly=frozenset(project.key for project, how in led.items() if how is Leadership.PART),
        named=frozenset(key for project in named for key in project.keys),
    )
