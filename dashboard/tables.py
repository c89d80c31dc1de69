"""Jobs and nodes as tables show them: with their buttons, and any action that is under way."""

from collections.abc import Sequence
from dataclasses import dataclass

from django.db.models import F, Model

from fleet.actions.request import Offer, offers_on_each
from fleet.actions.targets import targets_of
from fleet.models import Action
from fleet.permissions import Actor
from fleet.providers.reports import JobKind
from jobs.models import GpuUse, Job
from jobs.sync.linking import backing_jobs


@dataclass(frozen=True)
class Row:
    item: Model
    offers: list[Offer]
    under_way: str


def rows_for(actor: Actor, items: Sequence[Model]) -> list[Row]:
    if not items:
        return []
    targets = targets_of(items[0])
    actions = Action.objects.filter(target_type=targets.name, target_id__in=[item.pk for item in items])
    labels = dict(actions.filter(state__in=Action.OPEN_STATES).values_list("target_id", "verb_label"))
    offered = offers_on_each(actor, items) if actor.can_act else [[] for _ in items]
    return [Row(item, offers, labels.get(item.pk, "")) for item, offers in zip(items, offered, strict=True)]


@dataclass(frozen=True)
class JobRow(Row):
    work: Job  # the job that holds its GPUs: itself, or the pod that a server runs as
    use: GpuUse | None  # of its running attempt


def job_rows(actor: Actor, jobs: Sequence[Job]) -> list[JobRow]:
    if not jobs:
        return []
    work = {job.pk: job for job in jobs}
    if servers := [job for job in jobs if job.kind == JobKind.SERVER]:
        work |= backing_jobs(servers)
    running = GpuUse.objects.filter(attempt__job__in=[job.pk for job in work.values()], attempt__ended_at=None)
    uses = {use.job_id: use for use in running.annotate(job_id=F("attempt__job_id"))}
    return [
        JobRow(row.item, row.offers, row.under_way, work[row.item.pk], uses.get(work[row.item.pk].pk))
        for row in rows_for(actor, jobs)
    ]
