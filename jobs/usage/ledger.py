"""Keeping the entries and totals in step with the attempts that have ended.

The job store calls `record` in its own transaction, so a job and its usage are stored together or not at all.
Recording takes back what an attempt had added before, so doing it twice changes nothing.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime, timedelta
from typing import Any

import msgspec
from django.conf import settings
from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from fleet.db import CHUNK, chunks, delete_in_steps, fingerprint, save_all, snapshot
from fleet.models import Provider
from fleet.providers.reports import LIVE_STATES
from jobs.models import Attempt, GpuUse, Job
from jobs.usage.models import Checkpoint, Entry, Total
from jobs.usage.periods import CLOCK_SLACK, month_of
from jobs.usage.runs import Run, decode_run, ended_runs, live_runs, miscounted_processes
from jobs.usage.totals import CUTS, Changes, Figures, Part, negated, split, summed

# A provider can remember a job for longer than we keep it, and hand it over again. Its entry is then already there.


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


KEPT_DAYS = 3660

decode_parts = msgspec.json.Decoder(list[Part]).decode


def record(job_ids: Sequence[int]) -> None:
    for ids in map(list, chunks(job_ids)):
        with transaction.atomic():
            _lock(Job.objects.filter(pk__in=ids))
            own = list(Entry.objects.filter(pk__in=Attempt.objects.filter(job__in=ids).values("pk")))
            recorded = {entry.pk: decode_run(entry.run) for entry in own}
            runs = ended_runs(ids)
            twins = pruned_twins([run for run in runs if run.attempt not in recorded])
            recorded |= {attempt: decode_run(entry.run) for attempt, entry in twins.items()}
            runs = [run for run in runs if run.attempt not in twins or corrects(run, recorded[run.attempt])]
            for run in runs:
                if run.attempt in recorded and not run.doubtful:
                    run.readings = run.readings or recorded[run.attempt].readings  # they went with the pruned job
            replace([*own, *(twins[run.attempt] for run in runs if run.attempt in twins)], runs)
            record(miscounted_processes(ids))


def record_late_readings(instance: GpuUse, **signal: Any) -> None:
    """A platform's own readings can arrive after the end of their run."""
    if instance.attempt.ended_at:
        record([instance.attempt.job_id])


def record_all(jobs: QuerySet[Job]) -> None:
    last = 0
    while ids := list(jobs.filter(pk__gt=last).order_by("pk").values_list("pk", flat=True)[:CHUNK]):
        record(ids)
        last = ids[-1]


def replace(old: Iterable[Entry], runs: Iterable[Run]) -> None:
    before = {entry.pk: entry for entry in old}
    changes, zone, now, written = Changes(), settings.TIME_ZONE, timezone.now(), []
    for run in runs:
        encoded, entry = msgspec.json.encode(run), before.get(run.attempt)
        if entry and (bytes(entry.run), entry.zone) == (encoded, zone):
            del before[run.attempt]
            continue
        parts = split(run, zone)
        changes.add(run, parts)
        days = [part.day for part in parts]
        written.append(
            Entry(
                id=run.attempt,
                provider_id=run.provider,
                identity=identity(run),
                run=encoded,
                zone=zone,
                parts=msgspec.json.encode(parts),
                first_day=date.fromordinal(min(days)),
                last_day=date.fromordinal(max(days)),
                written_at=now,
            )
        )
    for entry in before.values():
        changes.add(decode_run(entry.run), decode_parts(entry.parts), take_back=True)
    for ids in chunks(list(before.keys() - {entry.pk for entry in written})):
        Entry.objects.filter(pk__in=ids).delete()
    save_all(Entry, written)
    changes.save()


def _lock(rows: QuerySet[Any]) -> None:
    sites = Provider.objects.filter(pk__in=rows.values("provider")).values_list("site", flat=True)
    for site in sorted(set(sites)):
        Provider.lock_site(site)


def follow_time_zone(seconds: float) -> bool:
    """Splits again the entries that were made in another time zone. False if some are left after that long."""
    stop_at, zone = time.monotonic() + seconds, settings.TIME_ZONE
    for elsewhere in (Q(zone__lt=zone), Q(zone__gt=zone)):  # unlike "not equal", these use the index
        while ids := list(Entry.objects.filter(elsewhere).order_by("zone").values_list("pk", flat=True)[:CHUNK]):
            if time.monotonic() > stop_at:
                return False
            with transaction.atomic():
                _lock(Entry.objects.filter(pk__in=ids))
                entries = list(Entry.objects.filter(pk__in=ids))
                replace(entries, [decode_run(entry.run) for entry in entries])
    return True


def prune() -> None:
    oldest = timezone.localdate() - timedelta(days=max(KEPT_DAYS, settings.RETENTION_DAYS + 1))
    first = month_of(oldest.toordinal())
    delete_in_steps(Entry.objects.filter(last_day__lt=date.fromordinal(first)))
    delete_in_steps(Total.objects.filter(cut__in=list(CUTS), monthly__in=(0, 1), start__lt=first))


# The usage of attempts that have not ended, which the ledger does not hold.
#
# It is read when a report asks. Where there are many, a worker adds them up now and then, and reports use that
# checkpoint while it is recent. Those of its attempts that have reached the ledger since are taken back out.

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
