"""Jobs, nodes and quotas as tables show them, with any action that is under way.

A list's rows are the same whoever looks, since a row's menu is fetched apart. Only an item's own page has `offers`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from django.db.models import F, Model

from fleet.actions.request import Offer, offers, offers_on_each
from fleet.actions.targets import targets_of
from fleet.cache import shared
from fleet.models import Action
from fleet.permissions import Actor
from fleet.providers.reports import JobKind
from jobs.models import GpuUse, Job
from jobs.queue.explanation import current_outlook
from jobs.queue.outlook import JobOutlook
from jobs.sync.linking import backing_jobs


@dataclass(frozen=True)
class Row:
    item: Model
    under_way: str
    offers: Sequence[Offer] = field(default=(), kw_only=True)


@shared("actions")
def under_way() -> dict[tuple[str, int], str]:
    """By target: the label of its open action."""
    actions = Action.objects.filter(due_at__isnull=False, state__in=Action.OPEN_STATES).order_by("pk")
    return {(kind, pk): label for kind, pk, label in actions.values_list("target_type", "target_id", "verb_label")}


def list_rows(items: Sequence[Model]) -> list[Row]:
    if not items:
        return []
    kind, labels = targets_of(items[0]).name, under_way()
    return [Row(item, labels.get((kind, item.pk), "")) for item in items]


def _shown(offered: list[Offer]) -> list[Offer]:
    return [offer for offer in offered if offer.shown]


def offers_for(actor: Actor, item: Model) -> list[Offer]:
    return _shown(offers(actor, item)) if actor.can_act else []


def rows_for(actor: Actor, items: Sequence[Model]) -> list[Row]:
    """With this person's buttons."""
    rows = list_rows(items)
    if not actor.can_act:
        return rows
    return [
        replace(row, offers=_shown(offered)) for row, offered in zip(rows, offers_on_each(actor, items), strict=True)
    ]


@dataclass(frozen=True)
class JobRow(Row):
    work: Job  # the job that holds its GPUs: itself, or the pod that a server runs as
    use: GpuUse | None  # of its running attempt
    outlook: JobOutlook | None  # while it waits


def job_rows(jobs: Sequence[Job]) -> list[JobRow]:
    if not jobs:
        return []
    work = {job.pk: job for job in jobs}
    if servers := [job for job in jobs if job.kind == JobKind.SERVER]:
        work |= backing_jobs(servers)
    running = GpuUse.objects.filter(attempt__job__in=[job.pk for job in work.values()], attempt__ended_at=None)
    uses = {use.job_id: use for use in running.annotate(job_id=F("attempt__job_id"))}
    return [
        JobRow(row.item, row.under_way, work[job.pk], uses.get(work[job.pk].pk), current_outlook(job))
        for job, row in zip(jobs, list_rows(jobs), strict=True)
    ]
