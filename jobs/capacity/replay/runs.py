"""A cluster's runs in one stretch of time, from the ledger into arrays. Times are whole Unix seconds."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from django.conf import settings
from django.db.models import Q

from fleet.db import snapshot
from jobs.queue.forecast.state import Floats, Ints
from jobs.usage import causes
from jobs.usage.models import UsageInterval, UsageRun
from jobs.usage.periods import day_of
from jobs.usage.runs import Run
from jobs.usage.totals import CHARGE

MOST_RUNS = 2_000_000
RUNS_AT_ONCE = 20_000
_UNSEEN = (None, causes.UNKNOWN)
_FOR_GPUS = (causes.HARDWARE, causes.RESERVATION, *_UNSEEN)  # the waits that more GPUs could shorten
_NUMBERS = ("pk", "eligible", "started", "until", "asked", "time_limit")
_CAUSES = ("cause", "cause_since", "earlier_causes")


class CannotReplay(Exception):
    """Its text is for the person who asked."""


class Want(NamedTuple):
    """Where a run ran or waited last, and what it had asked for, if it was seen waiting."""

    partition: str
    model: str
    asked_partition: str | None
    asked_model: str | None


class Runs(NamedTuple):
    """Whatever is not known, or has not happened, is NaN."""

    came: Floats  # when it would have become eligible, had all its waiting for other things than GPUs come first
    held_back: Floats  # for how long a quota or another rule kept it waiting
    started: Floats
    ended: Floats
    cards: Floats  # the most that it held of one model, or else those that it asked for
    card_seconds: Floats  # from the stretch's beginning on, also past its end
    limit: Floats
    user: Ints
    want: Ints


def read_runs(
    providers: Collection[int], since: int, until: int, polled: int, progress: Callable[[float], None]
) -> tuple[Runs, list[Want]]:
    """`polled`: up to when live runs are known. A run and its intervals are read at one moment, but not all runs."""
    first, last = (day_of(1000 * time, settings.TIME_ZONE) for time in (since, until))
    rows = UsageRun.objects.filter(provider__in=providers, first_day__lte=last + 1).exclude(outcome="")
    rows = rows.filter(Q(until=None) | Q(last_day__gte=first - 1, until__gt=1000 * since))
    if UsageRun.objects.filter(provider__in=providers, tallied=None).exists():
        raise CannotReplay("After an upgrade, gpudeck is still reading what older jobs asked for. Ask again later.")
    ids = np.sort(np.fromiter(rows.values_list("pk", flat=True)[: MOST_RUNS + 1].iterator(RUNS_AT_ONCE), np.int64))
    if len(ids) > MOST_RUNS:
        raise CannotReplay(f"The period has more than {MOST_RUNS:,} jobs. Choose a shorter one.")
    users: dict[str, int] = defaultdict(count().__next__)
    wants: dict[tuple[Any, ...], int] = defaultdict(count().__next__)
    intervals = UsageInterval.objects.exclude(condition=CHARGE).values_list("run", "since", "until", "gpus")
    parts = [_table([], [], since, polled, users, wants)]
    for place in range(0, len(ids), RUNS_AT_ONCE):
        span = ids[place : place + RUNS_AT_ONCE][[0, -1]].tolist()
        with snapshot():
            some = rows.filter(pk__range=span).values_list(*_NUMBERS, *_CAUSES, "owner", *Want._fields)
            parts.append(_table(sorted(some), list(intervals.filter(run__id__range=span)), since, polled, users, wants))
        progress(min(1, (place + RUNS_AT_ONCE) / len(ids)))
    return Runs(*map(np.concatenate, zip(*parts, strict=True))), [Want(*want) for want in wants]


def _table(
    rows: Sequence[Any], intervals: Sequence[Any], since: int, polled: int, users: dict[str, int], wants: dict[Any, int]
) -> Runs:
    ids, eligible, started, ended, asked, minutes = np.array([row[:6] for row in rows], float).reshape(-1, 6).T
    came, held_back = eligible.copy(), np.array([np.nan if row[6] in _UNSEEN else 0 for row in rows], float)
    for place, row in enumerate(rows):
        if row[1] is not None and (row[8] or row[6] not in _FOR_GPUS):
            came[place], held_back[place] = _apart_from_rules(row, 1000 * polled)
    table = np.array(intervals, float).reshape(-1, 4)
    run, begins, ends, gpus = table[np.isin(table[:, 0], ids)].T
    places = ids.searchsorted(run)
    lengths = (np.where(np.isnan(ends), 1000 * polled, ends) - np.maximum(begins, 1000 * since)).clip(0) / 1000
    first, most = np.full((2, len(rows)), np.nan)
    np.fmin.at(first, places, begins)
    np.fmax.at(most, places, gpus)
    card_seconds = np.bincount(places, gpus * lengths, len(rows))
    # One that started and has no interval held no GPU.
    cards = np.where(np.isnan(first), np.where(np.isnan(started), asked, 0), most)
    came, held_back, started, ended = np.floor(np.array([came, held_back, np.fmin(started, first), ended]) / 1000)
    return Runs(
        came,
        held_back,
        started,
        ended,
        np.where(np.isnan(card_seconds), np.nan, cards),
        card_seconds.astype(float),
        60 * minutes,
        np.array([users[row[9]] for row in rows], np.intp),
        np.array([wants[row[10:]] for row in rows], np.intp),
    )


def _apart_from_rules(row: Sequence[Any], polled: int) -> tuple[int, int]:
    """`Runs.came` and `Runs.held_back`, in milliseconds."""
    run = Run(row[0], 0, 0, "", "", eligible=row[1], started=row[2], until=row[3])
    run.cause, run.cause_since, run.earlier_causes = row[6:9]
    came, held_back = max(row[1], run.started or run.until or polled), 0
    for since, until, cause in causes.stretches_of(run, came):
        if cause in _FOR_GPUS:
            came -= until - since
        else:
            held_back += until - since
    return came, held_back
