"""The live jobs, counted by project, state and size."""

from typing import NamedTuple

from django.db.models import Count, QuerySet

from fleet.cache import shared
from fleet.db import chunks
from jobs.filters import workloads
from jobs.models import LIVE, Job

Place = tuple[int, str]  # a provider's id, and a project as it spells it


class Alike(NamedTuple):
    """A server counts as the job that it runs as, and the two can be in different projects."""

    place: Place
    servers_place: Place | None
    state: str
    tasks: int | None
    gpus: int | None
    rows: int


def live_sizes(jobs: QuerySet[Job]) -> list[Alike]:
    columns = ("front", "provider", "project", "state", "tasks", "gpus")
    counted = list(workloads(jobs.filter(LIVE)).values_list(*columns).annotate(Count("pk")))
    # Few jobs have a server, and a join would double the time.
    servers, ids = Job.objects.values_list("pk", "provider", "project"), [row[0] for row in counted if row[0]]
    places = {pk: (hub, name) for some in chunks(ids) for pk, hub, name in servers.filter(pk__in=some)}
    return [Alike((pk, name), places.get(front), *rest) for front, pk, name, *rest in counted]


@shared("jobs")
def all_live_sizes() -> list[Alike]:
    return live_sizes(Job.objects.all())
