"""A person's own jobs on the overview: those that need them, and then the rest."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import IntEnum, auto
from functools import cached_property
from typing import Any, NamedTuple

from django.db.models import FilteredRelation, Q, QuerySet
from django.urls import reverse
from django.utils import timezone

from dashboard.alerts.models import TOPIC as ALERTS_TOPIC
from dashboard.live import Context, Fragment, Subject
from dashboard.live.subjects import JOB_COLUMNS, latest_actions
from dashboard.reclaim.models import open_cases
from dashboard.tables import job_rows
from dashboard.templatetags.display import minutes
from dashboard.templatetags.readings import IDLE_MINUTES
from fleet.models import ActionState, Provider
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness
from fleet.providers.reports import LIVE_STATES, JobKind, JobState
from jobs.filters import distinct_jobs
from jobs.models import Job, Training
from jobs.permissions import owned_by
from jobs.training import outlook

NEEDS_SHOWN = 4
JOBS_SHOWN = 6
RECENT = timedelta(days=1)
ENDING_SOON = timedelta(hours=1)
TOPICS = ("jobs", "actions", "metrics", "training", ALERTS_TOPIC)

_OF_ITS_RUN = {
    "read_until": "run__gpu_use__read_until",
    "idle_gpus": "run__gpu_use__idle_gpus",
    "idle_seconds": "run__gpu_use__idle_streak_seconds",
    "training": "run__training__id",
    "step": "run__training__step",
}


class Glance(NamedTuple):
    """Enough of a job to rank it, and to tell that it has changed."""

    pk: int
    fingerprint: int
    state: str
    front: int | None
    missing_since: datetime | None
    last_seen_at: datetime | None
    observed_at: datetime
    provider: int
    kind: str
    started_at: datetime | None
    ended_at: datetime | None
    deadline: datetime | None
    read_until: datetime | None
    idle_gpus: int | None
    idle_seconds: float | None
    training: int | None
    step: int | None


class Why(IntEnum):
    """The most pressing first."""

    WILL_BE_STOPPED = auto()
    WILL_MISS_DEADLINE = auto()
    NOT_A_NUMBER = auto()
    FAILED = auto()
    NEAR_LIMIT = auto()
    STALLED = auto()
    OUTCOME_UNKNOWN = auto()
    IDLE = auto()


class Need(NamedTuple):
    why: Why
    job: int
    at: datetime | None = None
    amount: int | None = None  # minutes short, or idle GPUs


def _glances(jobs: QuerySet[Job]) -> list[Glance]:
    jobs = jobs.alias(run=FilteredRelation("attempts", condition=Q(attempts__ended_at=None)))
    columns = (*JOB_COLUMNS, "provider", "kind", "started_at", "ended_at", "deadline", *_OF_ITS_RUN.values())
    return sorted(map(Glance._make, jobs.values_list(*columns)), key=lambda job: job.pk)


@dataclass
class OwnWork:
    """For one request: its fragments and their versions share one reading of the person's jobs."""

    actor: Actor
    sources: Sequence[Freshness]
    now: datetime = field(default_factory=timezone.now)

    @cached_property
    def jobs(self) -> list[Glance]:
        """Those that are live, or ended in the last day."""
        mine = owned_by(self.actor, [item.provider for item in self.sources])
        recent = Q(ended_at=None) | Q(ended_at__gt=self.now - RECENT)
        found = _glances(distinct_jobs(Job.objects.filter(mine, recent, front=None)))
        return list({job.pk: job for job in found if job.ended_at or job.state in LIVE_STATES}.values())

    @cached_property
    def backing(self) -> dict[int | None, Glance]:
        """By server: the job that holds its GPUs."""
        servers = [job.pk for job in self.jobs if job.kind == JobKind.SERVER and not job.ended_at]
        return {job.front: job for job in _glances(Job.objects.filter(front__in=servers, ended_at=None))} if servers else {}

    def version(self) -> object:
        actions = latest_actions()
        under_way = [found for job in self.jobs if (found := actions.get(("job", job.pk)))]
        return hash((*self.jobs, *self.backing.values())), under_way

    @cached_property
    def needs(self) -> list[Need]:
        """Each job once, by its most pressing need. Among equals, what is nearest to now comes first."""
        found = [*self._training_needs(), *(need for job in self.jobs for need in self._needs_of(job))]
        found.sort(key=lambda need: (need.why, abs((need.at or self.now) - self.now), -need.job))
        return list({need.job: need for need in reversed(found)}.values())[::-1]
