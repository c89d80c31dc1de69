"""Keeping the entries and totals in step with the attempts that have ended.

The job store calls `record` in its own transaction, so a job and its usage are stored together or not at all.
Recording takes back what an attempt had added before, so doing it twice changes nothing.
"""

import time
from collections.abc import Iterable, Sequence
from datetime import date, timedelta
from typing import Any

import msgspec
from django.conf import settings
from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from fleet.models import Provider
from fleet.rows import CHUNK, chunks, delete_in_steps, save_all
from jobs.models import Attempt, GpuUse, Job
from jobs.usage.days import month_of
from jobs.usage.models import Entry, Total
from jobs.usage.processes import miscounted_processes
from jobs.usage.runs import Run, decode_run, ended_runs
from jobs.usage.split import Part, split
from jobs.usage.totals import CUTS, Changes
from jobs.usage.twins import corrects, identity, pruned_twins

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
