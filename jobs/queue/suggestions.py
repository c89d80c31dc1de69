"""What would start a waiting job sooner."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from math import ceil
from typing import Any, NamedTuple

from django.utils import timezone

from fleet.actions.request import offers
from fleet.permissions import Actor
from fleet.polling.freshness import current_providers
from fleet.providers.reports import JobState, Waiting
from fleet.providers.utils.text import duration, exact_minutes
from jobs.models import Job
from jobs.queue.alternatives import Alternative, alternatives
from jobs.queue.blockers import Blocker, BlockerKind
from jobs.queue.explanation import placement_on, scope_of
from jobs.queue.placement import Shape, closing, fits_now, has_room
from jobs.queue.standing import names_of
from jobs.queue.windows import longest_limit

SHORTEST_LIMIT = 5  # minutes
EARLIER_RUNS = timedelta(days=90)
ENOUGH_RUNS, MOST_RUNS = 3, 500
HEADROOM = 1.25  # over the longest earlier run
WORTH_CUTTING = 0.75  # of the limit
_FOR_WANT_OF_GPUS = (
    *(BlockerKind.RESERVATION, BlockerKind.QUOTA, BlockerKind.NODES),
    *(BlockerKind.PRIORITY, BlockerKind.RESOURCES),
)


@dataclass(frozen=True)
class Suggestion:
    """An action on the job, or else another way to submit it."""

    text: str
    verb: str | None = None
    body: dict[str, Any] = field(default_factory=dict)
    label: str = ""  # of its button
    caution: str = ""
    alternative: Alternative | None = None


class _Runs(NamedTuple):
    """The owner's earlier runs of the same name and size."""

    succeeded: int
    longest: float  # seconds, however it ended
    cut_short: bool  # one used all its time, so nobody knows what it needed


def suggestions(actor: Actor, job: Job, blocker: Blocker) -> list[Suggestion]:
    """For those who may act on the job, and only what they may do. The surest come first."""
    if actor.why_forbidden(job.provider, job.owner) or job.provider_id not in (current := current_providers()):
        return []
    allowed = {offer.verb.name for offer in offers(actor, job) if not offer.blocked}
    is_theirs = job.owner in actor.names_at(job.provider)
    whose = "Your" if is_theirs else "Its owner's"
    found = list(_to_free_it(blocker))
    if "shorten" in allowed and job.time_limit:
        by_amount: dict[int, Suggestion] = {}
        for item in _to_shorten(job, blocker, whose):
            by_amount.setdefault(item.body["minutes"], item)
        found += by_amount.values()
    if blocker.kind in _FOR_WANT_OF_GPUS or blocker.too_large:
        names = names_of(actor) if is_theirs else {}
        found += [
            Suggestion(item.text, label="Show how", caution=item.caution, alternative=item)
            for item in alternatives(job, {**names, job.provider_id: {job.owner}}, current)
        ]
    return [item for item in found if item.verb is None or item.verb in allowed]


def _to_free_it(blocker: Blocker) -> Iterator[Suggestion]:
    if blocker.kind is BlockerKind.HELD:
        yield Suggestion("Lift the hold, and it waits in line again.", "unhold", label="Lift the hold")
    if blocker.kind is BlockerKind.DEPENDENCY and blocker.never:
        yield Suggestion("Stop it, and submit it again once the job before it has worked.", "stop", label="Stop")


def _to_shorten(job: Job, blocker: Blocker, whose: str) -> Iterator[Suggestion]:
    limit, runs = job.time_limit or 0, _earlier_runs(job)
    ceiling = job.provider.offline_adapter().time_ceiling(job.as_report())

    def to(minutes: int, effect: str, because: str = "") -> Iterator[Suggestion]:
        if SHORTEST_LIMIT <= minutes < limit and (ceiling is None or minutes <= ceiling.minutes):
            too_short = runs.longest > minutes * 60
            caution = f"{whose} runs of this name took up to {duration(runs.longest)}." if too_short else ""
            label, body = f"Shorten to {exact_minutes(minutes)}", {"minutes": limit - minutes, "from_limit": limit}
            yield Suggestion(f"{because} {label}{effect}".lstrip(), "shorten", body, label, caution)

    if blocker.never and ceiling:
        yield from to(ceiling.minutes, f", the most that {ceiling.source} allows.")
    if not blocker.in_line and blocker.kind is not BlockerKind.RESERVATION:
        return
    if gap := _gap(job, blocker):
        yield from to(longest_limit(gap.start, gap.end), gap.effect)
    if runs.succeeded >= ENOUGH_RUNS and not runs.cut_short:
        minutes = 5 * ceil(max(runs.longest * HEADROOM / 60, runs.longest / 60 + 5) / 5)
        if minutes <= limit * WORTH_CUTTING:
            took = f"{whose} {runs.succeeded:,} runs of this name took at most {duration(runs.longest)}."
            yield from to(minutes, ", and it fits into more gaps.", took)


class _Gap(NamedTuple):
    start: datetime
    end: datetime
    effect: str


def _gap(job: Job, blocker: Blocker) -> _Gap | None:
    """A time in which GPUs would stand free, for want of a job that is short enough."""
    wait = job.wait or Waiting()
    awaits_its_own = wait.reservation and blocker.name == wait.reservation
    if not job.gpus or awaits_its_own or blocker.kind not in (BlockerKind.RESERVATION, BlockerKind.PRIORITY):
        return None
    placement, scope, shape = placement_on(job.provider), scope_of(job), Shape.of(job.gpus, wait)
    now = placement.now
    roomy = [name for name in placement.nodes(scope) if has_room(placement.hosts[name], job.gpus, wait)]
    groups = [group for group in placement.group(scope, roomy) if not group.closed_at(now)]
    if not fits_now(shape, groups):
        # The first window on any of its nodes, since it is not known on which of them the GPUs come free.
        starts = [it.starts_at for group in placement.groups(scope) for it in group.windows if it.starts_at > now]
        if blocker.kind is BlockerKind.RESERVATION and blocker.free_by and starts and not blocker.rivals:
            return _Gap(max(now, blocker.free_by), min(starts), " and it may still run first, once GPUs come free.")
        return None
    window = closing(shape, groups, now)
    if blocker.rivals:
        ends = [*filter(None, [blocker.rivals_start, window and window.starts_at])]
        return _Gap(now, min(ends), " and it may start now, in a gap before the jobs ahead of it.") if ends else None
    if window is None:
        return None
    windows = (it for group in groups for it in group.windows)
    partly_reserved = any(not it.whole_nodes and it.starts_at < window.starts_at for it in windows)
    sure = not (wait.constrained or wait.required_nodes or partly_reserved or _near_a_quota(job))
    return _Gap(now, window.starts_at, " and it can start now." if sure else " and it may start now.")


def _near_a_quota(job: Job) -> bool:
    """A scheduler gives one reason, and so does not say that a quota would stop the job next."""
    adapter, report = job.provider.offline_adapter(), job.as_report()
    gpus, limited = job.gpus or 0, job.provider.quotas.filter(unlimited=False, used__isnull=False)
    return any(
        quota.left is not None
        and quota.left < (gpus if quota.unit == "GPUs" else gpus * (job.time_limit or 1))
        and adapter.quota_covers(quota.as_report(), report)
        for quota in limited.defer("trail", "details")
    )


def _earlier_runs(job: Job) -> _Runs:
    alike = Job.objects.filter(owner=job.owner, ended_at__gt=timezone.now() - EARLIER_RUNS, name=job.name)
    alike = alike.filter(provider=job.provider, gpus=job.gpus, started_at__isnull=False) if job.name else alike.none()
    rows = alike.order_by("-ended_at").values_list("state", "started_at", "ended_at", "time_limit")[:MOST_RUNS]
    runs = [(state, (end - start).total_seconds(), limit) for state, start, end, limit in rows if start and end]
    return _Runs(
        sum(state == JobState.SUCCEEDED for state, _, _ in runs),
        max((seconds for _, seconds, _ in runs), default=0),
        any(state != JobState.SUCCEEDED and limit and seconds >= (limit - 1) * 60 for state, seconds, limit in runs),
    )
