"""What-if questions about capacity, and their results."""

from datetime import date, datetime
from typing import Any

import msgspec
from django.db.models import QuerySet
from django.http import HttpResponseBase
from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Status

from dashboard.api.actions import Problem
from dashboard.api.alerts import Body
from dashboard.api.auth import ApiRequest
from dashboard.api.responses import ListQuery, Out, slice_of
from dashboard.api.usage import CSV_FILE
from dashboard.capacity.replay.files import csv_response
from dashboard.capacity.replay.wording import summary
from jobs.capacity.replay import questions
from jobs.capacity.replay.models import Replay, State
from jobs.capacity.replay.results import Figure, Order, Verdict

router = Router(tags=["capacity"])


class ReplayWaitsOut(Out):
    """For GPUs, in seconds."""

    mean: float
    median: float
    p90: float


class ReplaySizeOut(Out):
    least_gpus: int
    most_gpus: int | None
    jobs: int


class ReplayShiftOut(Out):
    """A wait for GPUs in seconds: in the replay of the real fleet, and its range on the changed one."""

    before: float
    low: float
    high: float


class ReplayOutcomeOut(Out):
    gave_up: int = Field(description="Jobs that were cancelled before they would have started")
    still_waiting: int = Field(description="At the end, up to which their waits count")
    installed_gpu_hours: float
    gpu_hours: float
    use_pct: float | None = Field(description="`gpu_hours` as a share of `installed_gpu_hours`")


class ReplaySizeChangeOut(ReplaySizeOut):
    mean: ReplayShiftOut | None
    unfit_jobs: int


class ReplayAnswerOut(Out):
    jobs: int = Field(description="Those whose waits are compared, which is all but `unfit_jobs`")
    mean: ReplayShiftOut | None = Field(description="Any wait is null if it is not reproduced, or if no job fits")
    median: ReplayShiftOut | None
    p90: ReplayShiftOut | None
    before: ReplayOutcomeOut = Field(description="The replay of the real fleet")
    after: ReplayOutcomeOut
    sizes: list[ReplaySizeChangeOut]
    quota_wait: float = Field(description="Mean seconds for a quota or another rule. It is in no other figure")
    unexplained: float = Field(description="The share of the real waiting whose cause was not seen, from 0 to 1")
    unfit_jobs: int = Field(description="That could not have run on the changed fleet")
    unfit_gpu_hours: float


class ReplayCheckOut(Out):
    figure: Figure
    whole_period: bool = Field(description="False: only the jobs that had no part in choosing the policy")
    real: float = Field(description="This and the next two are seconds")
    replayed: float
    allowed: float = Field(description="A larger difference is `too_far`")
    error_pct: float | None = Field(description="Null if the real wait is under five minutes")
    too_far: bool = Field(description="For any answer")
    reproduced: bool = Field(description="Within a third or five minutes, as an answer about this figure needs")


class ReplayPolicyOut(Out):
    order: Order
    slack: float = Field(description="Each job blocks its GPUs for this share longer than it ran")


class ReplayStretchOut(Out):
    since: datetime
    jobs: int
    real: float = Field(description="This and the next are mean waits in seconds")
    replayed: float


class ReplaySizeMatchOut(ReplaySizeOut):
    real: ReplayWaitsOut
    replayed: ReplayWaitsOut
    reproduced: bool = Field(description="Of the mean")


class ReplayMatchOut(Out):
    policy: ReplayPolicyOut
    since: datetime = Field(description="The jobs before this chose the policy, and those after it are checked")
    jobs: int
    checks: list[ReplayCheckOut]
    overlap: float | None = Field(description="The share of the waiting that falls in the right stretch, from 0 to 1")
    timely: bool = Field(description="Whether `overlap` passes")
    stretch_days: int
    stretches: list[ReplayStretchOut]
    sizes: list[ReplaySizeMatchOut]


class ReplayScopeOut(Out):
    since: datetime = Field(description="This and the next bound the part of the period in which the nodes were known")
    until: datetime
    pools: list[str] = Field(description="Those that change, and all that share jobs with them")
    unseen_hours: float = Field(description="In short gaps, through which each node is taken to have stayed as it was")
    left_out: int = Field(description="The provider's jobs whose size is not known, or that fitted no known nodes")


class ReplayOut(Out):
    id: int
    question: str
    provider: str
    first_day: date
    last_day: date
    add_gpus: int
    model: str | None
    partition: str | None
    remove_nodes: list[str]
    asked_at: datetime
    ended_at: datetime | None
    state: State
    progress: float = Field(description="From 0 to 1")
    error: str | None
    verdict: Verdict | None = Field(description="This and the rest are null until it is done")
    summary: str | None
    scope: ReplayScopeOut | None
    match: ReplayMatchOut | None = Field(description="How close the replay of the real fleet is to what happened")
    answer: ReplayAnswerOut | None = Field(description="Null unless the verdict is `good` or `no_waits`")


class ReplayList(Out):
    items: list[ReplayOut]
    next: str | None


class ReplayIn(Body):
    first: date | None = Field(None, alias="from", description="Default: 30 days before the end")
    last: date | None = Field(None, alias="to", description="Included. Default: today")
    add_gpus: int = Field(0, strict=True)
    model: str = Field("", max_length=255, description="This and the next two are needed only where there is a choice")
    partition: str = Field("", max_length=255)
    provider: str = Field("", max_length=255)
    remove_nodes: list[str] = Field([], max_length=questions.MOST_NODES, description="Names or host lists")


def _replays() -> QuerySet[Replay]:
    return Replay.objects.select_related("provider").defer("provider__facts")


def _described(replay: Replay) -> dict[str, Any]:
    shown = {name: getattr(replay, name) or None for name in ("model", "partition", "error")}
    shown |= {"question": str(replay), "provider": replay.provider.name}
    shown |= dict.fromkeys(("verdict", "summary", "scope", "match", "answer"))
    if result := replay.result:
        shown |= msgspec.structs.asdict(result) | {"summary": summary(result)}
    return vars(replay) | shown


@router.get("/capacity/replays", response=ReplayList)
def list_replays(request: ApiRequest, query: Query[ListQuery]) -> dict[str, Any]:
    """The newest first. They name no person, project or job."""
    rows = _replays().filter(provider__name=query.provider) if query.provider else _replays()
    items, cursor = slice_of(rows, query, newest_first=True)
    return {"items": list(map(_described, items)), "next": cursor}


@router.post("/capacity/replays", response={202: ReplayOut, **dict.fromkeys((403, 422, 429), Problem)})
def start_replay(request: ApiRequest, body: ReplayIn) -> Status[dict[str, Any]]:
    """For operators. A worker replays the period's jobs with these GPUs added and these nodes removed."""
    change = body.model_dump(exclude={"first", "last"})
    change["remove_nodes"] = ",".join(body.remove_nodes)
    return Status(202, _described(questions.ask(request.auth, body.first, body.last, **change)))


@router.get("/capacity/replays/{int:replay_id}", response={200: ReplayOut, 404: Problem})
def get_replay(request: ApiRequest, replay_id: int) -> dict[str, Any]:
    return _described(get_object_or_404(_replays(), pk=replay_id))


@router.get("/capacity/replays/{int:replay_id}.csv", openapi_extra=CSV_FILE)
def replay_as_csv(request: ApiRequest, replay_id: int) -> HttpResponseBase:
    return csv_response(get_object_or_404(_replays(), pk=replay_id))


@router.post(
    "/capacity/replays/{int:replay_id}/cancel", response={200: ReplayOut, **dict.fromkeys((403, 404, 409), Problem)}
)
def cancel_replay(request: ApiRequest, replay_id: int) -> dict[str, Any]:
    questions.cancel(request.auth, replay := get_object_or_404(_replays(), pk=replay_id))
    return _described(replay)
