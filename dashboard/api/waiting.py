"""What the API says of a waiting job: its blocker, forecast and priority, and what would start it sooner."""

from datetime import datetime
from typing import Any, Literal

from ninja import Field

from dashboard.api.responses import Out
from dashboard.templatetags.waiting import why_it_waits
from fleet.permissions import Actor
from jobs.models import Job
from jobs.queue.blockers import BlockerKind
from jobs.queue.explanation import explain
from jobs.queue.outlook import JobOutlook
from jobs.queue.priorities import priority_parts
from jobs.queue.suggestions import suggestions


class ForecastOut(Out):
    start_p50: datetime = Field(description="It probably starts by then")
    start_p90: datetime | None = Field(description="Nine times in ten by then. The scheduler's estimate has no range")
    source: Literal["history", "scheduler"]


class BlockerOut(Out):
    kind: BlockerKind
    name: str | None = Field(description="Of the reservation, quota, job or nodes, or whose hold it is")
    text: str
    never: bool = Field(description="It cannot start as it is")
    not_before: datetime | None
    free_by: datetime | None = Field(
        description="When running jobs' limits leave it enough GPUs, or enough of the quota"
    )
    place: int | None = Field(description="Among the jobs that wait for the same GPUs, from 1")
    job_ids: list[int] = Field(description="Of the jobs that it depends on")
    used_by: list[dict[str, Any]] = Field(description="Of a quota: `owner`, null for others, `gpus` and `jobs`")


class PriorityOut(Out):
    name: str
    title: str
    meaning: str
    points: float
    most: float | None


class SoonerOut(Out):
    text: str
    verb: str | None = Field(description="To follow it, POST `body` to `jobs/{id}/VERB`. Null: submit it another way")
    body: dict[str, Any] | None
    command: str | None = Field(description="What to submit instead")


def describe_wait(actor: Actor, job: Job) -> dict[str, Any]:
    if (why := explain(actor, job)) is None:
        return {"blocker": None, "priority_parts": [], "suggestions": []}
    blocker = why.blocker
    return {
        "blocker": {
            **{name: getattr(blocker, name) for name in ("kind", "never", "not_before", "place")},
            "name": why.name or None,
            "free_by": why.quota_free_by or blocker.free_by,
            "text": why_it_waits(job, JobOutlook(job.attempt, blocker)),
            "job_ids": [other.pk for _, other in why.dependencies if other],
            "used_by": [{**user._asdict(), "owner": user.owner or None} for user in why.quota_users],
        },
        "priority_parts": [part._asdict() for part in priority_parts(job)],
        "suggestions": [
            {
                "text": f"{item.text} {item.caution}".rstrip(),
                "verb": item.verb,
                "body": item.body if item.verb else None,
                "command": (item.alternative and item.alternative.command) or None,
            }
            for item in suggestions(actor, job, blocker)
        ],
    }
