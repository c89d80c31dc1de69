"""A provider can remember a job for longer than we keep it, and hand it over again. Its entry is then already there."""

from collections import defaultdict
from collections.abc import Sequence

from fleet.rows import chunks, fingerprint
from jobs.models import Attempt
from jobs.usage.days import CLOCK_SLACK
from jobs.usage.models import Entry
from jobs.usage.runs import Run, decode_run


def identity(run: Run) -> int:
    return fingerprint((run.provider, run.native_id))


def pruned_twins(runs: Sequence[Run]) -> dict[int, Entry]:
    """By attempt. Ids are reused and a job has several runs, so each entry goes to the run that ended nearest to it."""
    pruned = defaultdict(list)
    for some in chunks(list(set(map(identity, runs)))):
        alike = Entry.objects.filter(identity__in=some)
        kept = Attempt.objects.filter(pk__in=alike.values("pk"))
        for entry in alike.exclude(pk__in=kept.values("pk")):
            pruned[entry.identity].append((decode_run(entry.run), entry))
    pairs = [
        (abs(run.until - old.until), run.attempt, entry)
        for run in (runs if pruned else ())
        for old, entry in pruned[identity(run)]
        if _is_same(run, old)
    ]
    found: dict[int, Entry] = {}
    taken = set()
    for _, attempt, entry in sorted(pairs, key=lambda pair: pair[0]):
        if attempt not in found and entry.pk not in taken:
            found[attempt] = entry
            taken.add(entry.pk)
    return found


def corrects(run: Run, old: Run) -> bool:
    """Otherwise the old one stands, since history lacks what was seen meanwhile, such as an earlier size."""
    same = (run.started, run.until, run.outcome) == (old.started, old.until, old.outcome)
    return not same or run.cost not in (None, old.cost)


def _is_same(run: Run, old: Run) -> bool:
    times = ((run.queued, old.queued), (run.started, old.started), (run.until, old.until))
    return any(new is not None and before is not None and abs(new - before) <= CLOCK_SLACK for new, before in times)
