"""What would start a waiting job sooner."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache, partial
from math import ceil, inf
from typing import Any, NamedTuple

from django.db.models import Min
from django.utils import timezone

from fleet.actions.request import offers
from fleet.permissions import Actor
from fleet.polling.freshness import current_providers
from fleet.providers.reports import HOLDING_STATES, JobState, Waiting
from fleet.providers.utils.text import duration, exact_minutes
from jobs.models import Job
from jobs.queue.alternatives import Alternative, alternatives, with_less_time
from jobs.queue.blockers import Blocker, BlockerKind
from jobs.queue.explanation import placement_of, scope_of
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
    open_ended: bool  # one used all its time, or still runs and is the longest, so nobody knows what it needs
    asked_less: bool  # all had a lower limit than this job

    def warning(self, whose: str, minutes: int) -> str:
        return f"{whose} runs of this name took up to {duration(self.longest)}." if self.longest > minutes * 60 else ""


def suggestions(actor: Actor, job: Job, blocker: Blocker) -> list[Suggestion]:
    """For those who may act on the job, and only what they may do. The surest come first."""
    if actor.why_forbidden(job) or job.provider_id not in (current := current_providers()):
        return []
    allowed = {offer.verb.name for offer in offers(actor, job) if not offer.blocked}
    is_theirs = actor.owns(job)
    # What else its owner has run, and where else they may submit, is beyond a lead's project.
    only_leads = not (is_theirs or actor.sees_everyone)
    whose = "Your" if is_theirs else "Its owner's"
    found = list(_to_free_it(blocker))
    runs = cache(partial(_earlier_runs, job, in_its_project=only_leads))
    by_amount: dict[int, Suggestion] = {}
    if "shorten" in allowed and job.time_limit:
        for item in _to_shorten(job, blocker, whose, runs()):
            by_amount.setdefault(item.body["minutes"], item)
        found += by_amount.values()
    if not only_leads and (blocker.kind in _FOR_WANT_OF_GPUS or blocker.too_large):
        names = {**(names_of(actor) if is_theirs else {}), job.provider_id: {job.owner}}
        # It has no limit to take time off, or one of its partitions allows less than the gap.
        unshortened = blocker.kind is BlockerKind.RESERVATION and not blocker.own and not by_amount
        if unshortened and (shorter := with_less_time(job, names, current)):
            caution = runs().warning(whose, shorter.need.minutes or 0)
            found.append(Suggestion(shorter.text, label="Show how", caution=caution, alternative=shorter))
        found += [
            Suggestion(item.text, label="Show how", caution=item.caution, alternative=item)
            for item in alternatives(job, names, current)
        ]
    return [item for item in found if item.verb is None or item.verb in allowed]


def _to_free_it(blocker: Blocker) -> Iterator[Suggestion]:
    if blocker.kind is BlockerKind.HELD:
        yield Suggestion("Lift the hold, and it waits in line again.", "unhold", label="Lift the hold")
    if blocker.kind is BlockerKind.DEPENDENCY and blocker.never:
        yield Suggestion("Stop it, and submit it again once the job before it has worked.", "stop", label="Stop")


def _to_shorten(job: Job, blocker: Blocker, whose: str, runs: _Runs) -> Iterator[Suggestion]:
    limit, least = job.time_limit or 0, max(SHORTEST_LIMIT, (job.wait and job.wait.min_minutes) or 0)
    ceiling = job.provider.offline_adapter().time_ceiling(job.as_report())

    def to(minutes: int, effect: str, because: str = "", doubt: str = "") -> Iterator[Suggestion]:
        if least <= minutes < limit and (ceiling is None or minutes <= ceiling.minutes):
            caution = runs.warning(whose, minutes) or doubt
            label, body = f"Shorten to {exact_minutes(minutes)}", {"minutes": limit - minutes, "from_limit": limit}
            yield Suggestion(f"{because} {label}{effect}".lstrip(), "shorten", body, label, caution)

    if blocker.never and ceiling:
        yield from to(ceiling.minutes, f", the most that {ceiling.source} allows.")
    if not blocker.in_line and blocker.kind is not BlockerKind.RESERVATION:
        return
    if gap := _gap(job, blocker):
        yield from to(longest_limit(gap.start, gap.end), gap.effect)
    if runs.succeeded >= ENOUGH_RUNS and not runs.open_ended:
        minutes = 5 * ceil(max(runs.longest * HEADROOM / 60, runs.longest / 60 + 5) / 5)
        if minutes <= limit * WORTH_CUTTING:
            took = f"{whose} {runs.succeeded:,} runs of this name took at most {duration(runs.longest)}."
            doubt = "They asked for less time than this one, which may have more to do." if runs.asked_less else ""
            yield from to(minutes, ", and it fits into more gaps.", took, doubt)


class _Gap(NamedTuple):
    start: datetime
    end: datetime
    effect: str


def _gap(job: Job, blocker: Blocker) -> _Gap | None:
    """A time in which GPUs would stand free, for want of a job that is short enough."""
    wait = job.wait or Waiting()
    kinds = (BlockerKind.RESERVATION, BlockerKind.PRIORITY) if job.gpus else (BlockerKind.RESERVATION,)
    if job.gpus is None or blocker.own or blocker.kind not in kinds:
        return None
    placement, scope, shape = placement_of(job), scope_of(job), Shape.of(job.gpus, wait)
    now, scope = placement.now, placement.narrowed(scope, shape, wait.required_nodes)
    roomy = [name for name in placement.nodes(scope) if has_room(placement.hosts[name], job.gpus or shape.gpus, wait)]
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
    # Of a job without GPUs, neither the rivals nor the quotas are known.
    sure = job.gpus and not (wait.constrained or wait.required_nodes or partly_reserved or _near_a_quota(job))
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


def _earlier_runs(job: Job, *, in_its_project: bool) -> _Runs:
    now = timezone.now()
    alike = Job.objects.filter(owner=job.owner, name=job.name, provider=job.provider, gpus=job.gpus)
    alike = alike.filter(project=job.project) if in_its_project else alike
    alike = alike.filter(started_at__isnull=False) if job.name else alike.none()
    ended = alike.filter(ended_at__gt=now - EARLIER_RUNS).order_by("-ended_at")
    rows = ended.values_list("state", "started_at", "ended_at", "time_limit")[:MOST_RUNS]
    runs = [(state, (end - start).total_seconds(), limit) for state, start, end, limit in rows if start and end]
    longest = max((seconds for _, seconds, _ in runs), default=0)
    began = alike.filter(ended_at=None, state__in=HOLDING_STATES).aggregate(first=Min("started_at"))["first"]
    so_far = (now - began).total_seconds() if began else 0
    limits = [limit or inf for state, _, limit in runs if state == JobState.SUCCEEDED]
    timed_out = any(
        state != JobState.SUCCEEDED and limit and seconds >= (limit - 1) * 60 for state, seconds, limit in runs
    )
    asked_less = max(limits, default=inf) < (job.time_limit or inf)
    return _Runs(len(limits), max(longest, so_far), timed_out or so_far > longest, asked_less)
