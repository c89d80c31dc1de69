"""Sweeps in the API. `GET jobs?sweep=ID` lists the tasks of one."""

from datetime import datetime
from typing import Any

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router

from dashboard.api.actions import Problem, Verbs, verbs_of_each
from dashboard.api.auth import ApiRequest
from dashboard.api.responses import ListQuery, Out, slice_of
from fleet.db import snapshot
from fleet.polling.freshness import current_providers
from fleet.providers.reports import JobState
from fleet.providers.utils.indexes import index_list
from jobs.filters import STATE_CHOICES
from jobs.models import Sweep, SweepKind
from jobs.permissions import visible_sweeps
from jobs.sweeps.failures import FailedTask, failed_indexes, failed_tasks_of_each, failure_groups
from jobs.sweeps.finding import distinct_sweeps, filter_sweeps
from jobs.sweeps.progress import Finish, finish_of, gpu_hours_of, spread_of, tasks_of

router = Router(tags=["sweeps"])


class SweepFailureOut(Out):
    cause: str = Field(description="The `kind` of a job's `cause`")
    exit_code: int | None
    count: int
    nodes: list[str] = Field(description="The one with the most of these failures first")
    node_counts: dict[str, int]


class SweepOut(Out):
    id: int
    provider: str
    kind: SweepKind
    name: str = Field(description="In a burst, a star stands for a number that differs")
    label: str | None = Field(description="The id of an array, or the label of an indexed job")
    owner: str | None
    project: str | None
    state: JobState
    tasks: int | None = Field(description="Null if its provider does not say how many wait")
    counts: dict[JobState, int] = Field(description="Tasks by state. A state with none is left out")
    failures: list[SweepFailureOut] = Field(description="By cause and exit code, the largest group first")
    submitted_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    stale: bool


class RunTimesOut(Out):
    of: JobState = Field(description="The tasks that succeeded, or if none has, those that failed")
    count: int
    shortest: float
    median: float
    p90: float
    longest: float


class FinishOut(Out):
    earliest: datetime
    likely: datetime
    latest: datetime


class SweepDetail(SweepOut, Verbs):
    failed_indexes: str | None = Field(description="As `--array=` takes them")
    gpu_hours: float | None = Field(description="Over all attempts")
    failed_gpu_hours: float | None = Field(description="The part of them in attempts that failed")
    run_seconds: RunTimesOut | None
    finish: FinishOut | None = Field(description="An estimate, if as many tasks keep running at once as do now")


class SweepList(Out):
    items: list[SweepOut]
    next: str | None


class SweepQuery(ListQuery):
    state: str = Field("all", pattern=f"^({'|'.join(STATE_CHOICES)}|)$", description="Of the whole sweep")
    owner: str = ""
    person: str = Field("", description="The `key` of a person, for their sweeps under all their names")
    project: str = Field("", description="With the names that are joined to it, and the projects below it")
    mine: bool = False


def _describe(sweep: Sweep, failed: list[FailedTask], current: set[int]) -> dict[str, Any]:
    return {
        **vars(sweep),
        **{name: getattr(sweep, name) or None for name in ("label", "owner", "project")},
        "provider": sweep.provider.name,
        "tasks": None if sweep.uncounted else sweep.total,
        "failures": failure_groups(failed),
        "stale": not sweep.ended and sweep.provider_id not in current,
    }


@router.get("/sweeps", response=SweepList)
def list_sweeps(request: ApiRequest, query: Query[SweepQuery]) -> dict[str, Any]:
    sweeps = filter_sweeps(request.auth, **query.model_dump(exclude={"limit", "cursor"}))
    sweeps = sweeps if query.provider else distinct_sweeps(sweeps)
    with snapshot():
        items, cursor = slice_of(sweeps.prefetch_related("provider"), query, newest_first=True)
        failed = failed_tasks_of_each(items)
    current = current_providers()
    return {"items": [_describe(sweep, failed[sweep.pk], current) for sweep in items], "next": cursor}


@router.get("/sweeps/{int:sweep_id}", response={200: SweepDetail, 404: Problem})
def get_sweep(request: ApiRequest, sweep_id: int) -> dict[str, Any]:
    with snapshot():
        sweep = get_object_or_404(visible_sweeps(request.auth).select_related("provider"), pk=sweep_id)
        tasks, hours, failed = tasks_of(sweep), gpu_hours_of(sweep), failed_tasks_of_each([sweep])[sweep.pk]
    finish = None if sweep.ended else finish_of(sweep, tasks)
    return _describe(sweep, failed, current_providers()) | {
        **verbs_of_each(request.auth, [sweep])[0],
        "failed_indexes": index_list(failed_indexes(sweep, failed)) or None,
        "gpu_hours": hours.total,
        "failed_gpu_hours": hours.failed,
        "run_seconds": spread_of(tasks),
        "finish": finish if isinstance(finish, Finish) else None,
    }
