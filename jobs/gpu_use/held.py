"""What an attempt holds and has held, where that changed during its run."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from django.utils import timezone

from jobs.gpu_use.links import Link
from jobs.gpu_use.tally import Tally
from jobs.models import Attempt, Job
from jobs.usage.days import milliseconds
from jobs.usage.holding import spans_of
from jobs.usage.runs import holds_of, resizes_of

Resized = Mapping[int, float | None]  # GPU-seconds by attempt. None if one of its sizes is not known


@dataclass
class Holds:
    now: Counter[str] = field(default_factory=Counter)  # by node. A hold of unknown size is of at least one GPU
    shrunk: set[str] = field(default_factory=set)  # the nodes on which it has let go of some

    def add(self, node: str, gpus: int | None, *, ended: bool) -> None:
        if ended:
            self.shrunk.add(node)
        else:
            self.now[node] += 1 if gpus is None else gpus

    def gave_back(self, tally: Tally) -> bool:
        """Should this take an unread GPU for one that was given back, the others fall short of what is held."""
        if tally.link == Link.PLATFORM or tally.node not in self.shrunk:
            return False
        return tally.node not in self.now or tally.util is None

    def among(self, tallies: Sequence[Tally]) -> list[Tally]:
        return [tally for tally in tallies if not self.gave_back(tally)]


def still_held(attempt: Attempt, tallies: Sequence[Tally]) -> list[Tally]:
    holds = Holds()
    for allocation in attempt.allocations.all():
        holds.add(allocation.node, allocation.gpus, ended=allocation.ended_at is not None)
    return holds.among(tallies)


def resized_attempts(jobs: Iterable[Job]) -> Resized:
    """Those that did not keep one size throughout, counted as the usage report counts them."""
    seen = {job.pk: job.last_seen_at for job in jobs}
    resizes = resizes_of(Attempt.objects.filter(job__in=list(seen)))
    if not resizes:
        return {}
    attempts = Attempt.objects.filter(pk__in=list(resizes))
    holds, found = holds_of(attempts), {}
    for attempt in attempts:
        if attempt.started_at:
            end = attempt.ended_at or seen[attempt.job_id] or timezone.now()
            period = milliseconds(attempt.started_at), milliseconds(end)
            spans = spans_of(*period, "", attempt.gpus, holds[attempt.pk], resizes[attempt.pk])
            seconds = sum((span.gpus or 0) * (span.end - span.start) for span in spans) / 1000
            found[attempt.pk] = None if any(span.gpus is None for span in spans) else seconds
    return found


def gpu_hours(job: Job, attempts: Sequence[Attempt], resized: Resized) -> float | None:
    """Of the last of the job's attempts."""
    if not attempts or attempts[-1].pk not in resized:
        return job.gpu_hours
    seconds = resized[attempts[-1].pk]
    return None if seconds is None else seconds / 3600
