"""The quota filters that the pages and the API share. Whose a quota is depends on their jobs too."""

from datetime import timedelta

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from fleet.models import Provider, Quota
from fleet.people import Actor
from jobs.models import LIVE, Job
from jobs.privacy import own_jobs, owned_by

RECENT = timedelta(days=30)


def filter_quotas(actor: Actor, *, q: str = "", provider: str = "", mine: bool = False) -> QuerySet[Quota]:
    quotas = Quota.objects.filter(provider__name=provider) if provider else Quota.objects.all()
    if q:
        quotas = quotas.filter(Q(subject__icontains=q) | Q(title__icontains=q) | Q(project__icontains=q) | Q(key=q))
    if mine:
        return quotas.filter(pk__in=_theirs(actor))
    if actor.sees_everyone:
        return quotas
    waiting = own_jobs(actor).filter(LIVE, provider=OuterRef("provider"), waits_on=OuterRef("key"))
    return quotas.filter(Q(pk__in=_theirs(actor)) | Exists(waiting))


def _theirs(actor: Actor) -> list[int]:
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
