"""The usage of attempts that have not ended, which the ledger does not hold.

It is read when a report asks. Where there are many, a worker adds them up now and then, and reports use that
checkpoint while it is recent. Those of its attempts that have reached the ledger since are taken back out.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta

import msgspec
from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from fleet.providers.reports import LIVE_STATES
from fleet.rows import chunks, save_all
from jobs.models import Job
from jobs.usage.figures import Figures, negated, summed
from jobs.usage.ledger import decode_parts
from jobs.usage.models import Checkpoint, Entry
from jobs.usage.runs import Run, decode_run, live_runs
from jobs.usage.snapshot import snapshot
from jobs.usage.split import split
from jobs.usage.totals import CUTS

MANY = 500  # live jobs
RENEWED_AFTER = timedelta(minutes=2)
TRUSTED_FOR = timedelta(minutes=5)
_UNCOMMITTED_FOR = timedelta(minutes=30)  # far more than a poll lasts, or the clocks of two workers differ
_AN_IMPORT = 10_000  # entries
_ATTEMPTS = "attempts"  # the checkpoint's row that lists them


class DaySum(msgspec.Struct, array_like=True, gc=False):
    day: int
    provider: int
    owner: str
    project: str
    model: str
    figures: Figures
    waits: list[int]  # sorted


_decode_sums = msgspec.json.Decoder(list[DaySum]).decode


class Ongoing:
    """For use inside a `snapshot`. `wanted` only saves work: the sums can hold other attempts too."""

    def __init__(self, wanted: Q, now: datetime, *, readings: bool = True) -> None:
        recent = Checkpoint.objects.filter(pk=_ATTEMPTS, zone=settings.TIME_ZONE, at__range=(now - TRUSTED_FOR, now))
        checkpoint = recent.defer("content").first()
        self.as_of = checkpoint.at if checkpoint else None
        if checkpoint:
            self._single = list(_taken_back(checkpoint.at))
        else:
            self._single = list(_day_sums(live_runs(wanted, now, readings=readings)))

    def sums(self, cut: str) -> list[DaySum]:
        stored = _decode_sums(Checkpoint.objects.get(pk=cut).content) if self.as_of else []
        return stored + self._single


def renew_checkpoint() -> None:
    now, zone = timezone.now(), settings.TIME_ZONE
    last = Checkpoint.objects.filter(pk=_ATTEMPTS).defer("content").first()
    if last and last.zone == zone and now - RENEWED_AFTER < last.at <= now:
        return
    if Job.objects.filter(state__in=LIVE_STATES).values("pk")[: MANY + 1].count() <= MANY:
        if last:
            Checkpoint.objects.all().delete()
        return
    with snapshot():
        runs = live_runs(Q(), now)
    single = list(_day_sums(runs))
    contents: dict[str, object] = {_ATTEMPTS: sorted(run.attempt for run in runs)}
    contents |= {cut: _added_up(single, names) for cut, names in CUTS.items()}
    rows = [Checkpoint(cut=cut, at=now, zone=zone, content=msgspec.json.encode(item)) for cut, item in contents.items()]
    with transaction.atomic():
        save_all(Checkpoint, rows)


def _day_sums(runs: Iterable[Run]) -> Iterator[DaySum]:
    for run in runs:
        for part in split(run, settings.TIME_ZONE):
            waits = [] if part.wait is None else [part.wait]
            yield DaySum(part.day, run.provider, run.owner, run.project, part.model, part.figures, waits)


def _added_up(single: list[DaySum], names: tuple[str, ...]) -> list[DaySum]:
    owners, projects, models = (name in names for name in ("owner", "project", "model"))
    alike = defaultdict(list)
    for item in single:
        alike[item.day, item.provider, item.owner * owners, item.project * projects, item.model * models].append(item)
    return [
        DaySum(*key, summed([item.figures for item in items]), sorted(wait for item in items for wait in item.waits))
        for key, items in alike.items()
    ]


def _taken_back(since: datetime) -> Iterator[DaySum]:
    """Those written lately are far fewer to look through than the checkpoint's own, except after an import."""
    lately = Entry.objects.filter(written_at__gte=since - _UNCOMMITTED_FOR)
    if not (lately.exists() and (ids := msgspec.json.decode(Checkpoint.objects.get(pk=_ATTEMPTS).content))):
        return
    written = set(lately.filter(pk__range=(ids[0], ids[-1])).values_list("pk", flat=True)[:_AN_IMPORT])
    ids = list(written.intersection(ids)) if len(written) < _AN_IMPORT else ids
    entries = (row for some in chunks(ids) for row in Entry.objects.filter(pk__in=some).values_list("run", "parts"))
    for encoded, parts in entries:
        run = decode_run(encoded)
        for part in decode_parts(parts):
            figures = negated(part.figures)
            if part.wait is not None:
                figures.array_waits[part.wait] = -1
            yield DaySum(part.day, run.provider, run.owner, run.project, part.model, figures, [])
