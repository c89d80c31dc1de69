"""The job and quota filters that the pages and the API share."""

from collections.abc import Iterable

from django.db.models import Exists, F, Func, OuterRef, Q, QuerySet, TextField
from django.db.models.functions import Cast
from django.utils import timezone

from fleet.actions.targets import Invalid
from fleet.cache import shared
from fleet.clusters import once
from fleet.db import Among
from fleet.models import Provider, Quota
from fleet.permissions import Actor
from fleet.projects import TOPIC as PROJECTS_TOPIC
from fleet.projects import Source, project_tree
from fleet.providers.reports import ENDED_STATES, LIVE_STATES, JobKind, JobState
from jobs.models import LIVE, Job
from jobs.permissions import RECENT, led_by, named_in, own_jobs, owned_by
from jobs.search import matching, of_model, ran_on, values_of
from jobs.spans import during
from jobs.usage.people import everyone

STATE_GROUPS = {"active": LIVE_STATES, "ended": ENDED_STATES, "all": frozenset(JobState)}
STATE_CHOICES = (*STATE_GROUPS, *JobState)
OF_THE_WHOLE = Q(subject=F("project")) & ~Q(scope="user")  # of quotas. A person can have the name of their project
WIDE = 20_000  # jobs. Projects with more are so common that a list soon finds them in its own order


def distinct_jobs(jobs: QuerySet[Job]) -> QuerySet[Job]:
    """A job that two providers of one cluster list comes once. Ids are reused, so an ended one must match in time."""
    jobs = once(jobs, "native_id", "kind", "queued_at")
    return once(jobs, "native_id", "kind", among=LIVE)


def copies(live: QuerySet[Job]) -> QuerySet[Job]:
    """Those of the live jobs that another provider of their cluster stands for."""
    kept = once(live, "native_id", "kind")
    return live.none() if kept is live else live.exclude(pk__in=kept.values("pk"))


def workloads(live: QuerySet[Job]) -> QuerySet[Job]:
    """Each once, for totals: a server counts as the job that it runs as, and a deployment by its jobs."""
    backed = Job.objects.filter(LIVE, front__isnull=False).values("front")
    return once(live, "native_id", "kind").exclude(pk__in=backed).exclude(kind=JobKind.SERVICE, gpus=0)


def _project_column(names: set[str]) -> Func | F:
    """By its index of projects, SQLite would fetch and sort all of a department's jobs to show fifty."""
    wide = Job.objects.filter(project__among=names).values("pk")[: WIDE + 1].count() > WIDE
    return Cast("project", TextField()) if wide else F("project")


def whose(actor: Actor, *, mine: bool) -> Q:
    """Of jobs or sweeps: those that they may see, or only their own."""
    if actor.sees_everyone and not mine:
        return Q()
    own = owned_by(actor, Provider.objects.defer("facts"))
    if mine or not actor.reach:
        return own
    return own | named_in(_project_column({name for _, name in actor.reach}), actor.reach)


def in_project(name: str) -> Q:
    """Of jobs or sweeps: those under any of the project's names, or in a project below it."""
    if not name:
        return Q()
    project = project_tree().get(name)
    names = {name, *(spelling for _, spelling in (project.reach if project else ()))}
    return Q(Among(_project_column(names), names))


def of_person(actor: Actor, key: str) -> Q:
    """Of jobs or sweeps: those under any of the names of the `Person` with that key."""
    if not key:
        return Q()
    person = everyone().find(key, private=not actor.sees_everyone)
    return named_in("owner", person.counted if person else ())


def filter_jobs(
    actor: Actor,
    *,
    q: str = "",
    state: str = "",
    provider: str = "",
    owner: str = "",
    person: str = "",
    project: str = "",
    partition: str = "",
    kind: str = "",
    node: str = "",
    model: str = "",
    since: str = "",
    until: str = "",
    sweep: str = "",
    cause: str = "",
    mine: bool = False,
    gpu: bool = False,
) -> QuerySet[Job]:
    """Raises Invalid, with words for the reader, for a time or a host list that it cannot take."""
    exact = {"provider__name": provider, "owner": owner, "kind": kind}
    scope = in_project(project) & whose(actor, mine=mine)
    jobs = Job.objects.filter(
        scope, of_person(actor, person), **{column: value for column, value in exact.items() if value}
    )
    if sweep:
        if not (sweep.isascii() and sweep.isdigit() and len(sweep) <= 18):
            raise Invalid(f"“sweep” must be the id of a sweep, as in its page's address. It is “{sweep[:40]}”.")
        jobs = jobs.filter(sweep=int(sweep))
    if cause:
        # The failure of its last attempt is the one that ended with it.
        failed = Job.objects.filter(failures__kind=cause, failures__ended_at=F("ended_at"))
        jobs = jobs.filter(pk__in=failed.values("pk"), state=JobState.FAILED)
    if partition:
        # The live jobs are few, so SQLite is kept from looking them up among all that the partition ever had.
        only_live = STATE_GROUPS.get(state or "all", {state}) <= LIVE_STATES
        jobs = jobs.alias(queue=Cast("partition", TextField()) if only_live else F("partition"))
        jobs = jobs.filter(_in_partition(partition))
    if not (provider or sweep):
        listed = Q(front=None)
        if project or (actor.reach and not (mine or actor.sees_everyone)):
            # A server can be in another project than the job that it runs as, which then stands for itself.
            unlisted_front = ~Exists(Job.objects.filter(scope, pk=OuterRef("front")))
            listed |= Q(unlisted_front, Q() if project else led_by(actor))
        jobs = jobs.filter(listed)
    if state == "ended":  # nearly all of them, so SQLite is kept from looking them up by state
        jobs = jobs.exclude(LIVE)
    elif state and state != "all":
        jobs = jobs.filter(LIVE if state == "active" else Q(state=state))
    if node:
        jobs = jobs.filter(ran_on([node]))
    if gpu:
        jobs = jobs.filter(gpus__gt=0)
    jobs = jobs if provider or sweep else distinct_jobs(jobs)
    if model:
        jobs = jobs.filter(of_model(model))
    return jobs.filter(during(since, until), matching(q))


def project_names(actor: Actor) -> list[str]:
    """Of the jobs that they may see, and of what they lead."""
    if actor.sees_everyone:
        return _all_projects()
    own = own_jobs(actor).exclude(project="").values_list("project", flat=True).distinct()
    led = (project.name for project in actor.led_projects)
    return sorted({*own, *led, *(name for _, name in actor.reach)}, key=str.lower)


@shared("jobs", PROJECTS_TOPIC)
def _all_projects() -> list[str]:
    """With the projects above them, which may have no jobs of their own."""
    names, tree = set(filter(None, values_of(Job, "project"))), project_tree()
    above = (project.parent for name in names if (project := tree.get(name)))
    return sorted(names | {it.name for parent in above if parent for it in parent.line()}, key=str.lower)


def _in_partition(name: str) -> Q:
    """A batch job that has not started can name several, as in `short,long`."""
    lists = [names for names in values_of(Job, "partition") if names != name and name in names.split(",")]
    if not lists:
        return Q(queue=name)
    # A server's profile is one name, commas and all.
    return Q(queue__in=[name, *lists]) & (Q(queue=name) | ~Q(kind=JobKind.SERVER))


def filter_quotas(actor: Actor, *, q: str = "", provider: str = "", mine: bool = False) -> QuerySet[Quota]:
    quotas = Quota.objects.filter(provider__name=provider) if provider else Quota.objects.all()
    if q:
        quotas = quotas.filter(Q(subject__icontains=q) | Q(title__icontains=q) | Q(project__icontains=q) | Q(key=q))
    if mine:
        return quotas.filter(pk__in=_own_quota_ids(actor))
    if actor.sees_everyone:
        return quotas
    waiting = own_jobs(actor).filter(LIVE, provider=OuterRef("provider"), waits_on=OuterRef("key"))
    return quotas.filter(Q(pk__in=_own_quota_ids(actor)) | Exists(waiting) | led_by(actor))


def quotas_above(sources: Iterable[Source]) -> Q:
    """Those that also bind these. A provider enforces them along its own tree, wherever an admin has put a project."""
    tree = project_tree()
    above = {(it.provider_id, it.name) for source in sources for it in tree.source_line(source)[1:]}
    return OF_THE_WHOLE & named_in("project", above)


def _own_quota_ids(actor: Actor) -> list[int]:
    """The ids of the quotas that name the person, and of those of their recent jobs' projects."""
    providers = [provider for provider in Provider.objects.defer("facts") if actor.names_at(provider)]
    names = {provider.pk: actor.names_at(provider) for provider in providers}
    rows = Quota.objects.filter(provider__in=providers).values_list("pk", "provider", "members", "project")
    projects = set()
    if any(project and not members for _, _, members, project in rows):
        recent = Q(ended_at=None) | Q(ended_at__gt=timezone.now() - RECENT)
        projects = set(
            Job.objects.filter(owned_by(actor, providers), recent).values_list("provider", "project").distinct()
        )
    return [
        pk
        for pk, provider_id, members, project in rows
        if names[provider_id].intersection(members) or (project and not members and (provider_id, project) in projects)
    ]
