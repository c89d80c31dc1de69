"""Cutting a run into days and GPU models."""

from fractions import Fraction

import msgspec

from jobs.usage.days import by_day, day_of
from jobs.usage.figures import COIN, KWH, Figures
from jobs.usage.runs import Readings, Run
from jobs.usage.waits import LONGEST


class Part(msgspec.Struct, array_like=True, gc=False):
    day: int
    model: str
    figures: Figures
    wait: int | None = None


def split(run: Run, zone: str) -> list[Part]:
    """Time falls on the days when it was held, the outcome on the last day, and the wait on the day it began."""
    parts: dict[tuple[int, str], Part] = {}

    def part(day: int, model: str) -> Part:
        return parts.get((day, model)) or parts.setdefault((day, model), Part(day, model, Figures()))

    pieces = []
    for span in run.spans:
        for day, length in by_day(span.start, span.end, zone):
            figures, held = part(day, span.model).figures, length * max(0, span.gpus or 0)
            figures.held += held
            figures.unmeasured += held
            figures.unsized += length if span.gpus is None else 0
            if run.cost is None and held:
                figures.unbilled[span.model] = figures.held
            pieces.append((figures, held, length))
    last = part(day_of(run.until, zone), run.model).figures
    setattr(last, run.outcome, run.tasks)
    only_its_end_known = run.doubtful and run.queued == run.until
    if (run.outcome in ("succeeded", "running") or only_its_end_known) if run.started is None else run.doubtful:
        last.untimed = 1
    elif run.started is None and run.outcome != "waiting":
        last.never_started = run.tasks
    if run.wait is not None and run.queued is not None:
        first = part(day_of(run.queued, zone), run.model)
        if run.tasks == 1:
            first.wait = min(run.wait, LONGEST)
        else:
            first.figures.array_waits[min(run.wait, LONGEST)] = run.tasks
    if run.cost or run.readings:
        _apportion(run, pieces or [(last, 0, 1)])
    return list(parts.values())


def _apportion(run: Run, pieces: list[tuple[Figures, int, int]]) -> None:
    """Cost and readings are known only for the whole run, so each piece gets its share of the GPU time."""
    whole_held = sum(held for _, held, _ in pieces)
    by_gpu_time = whole_held and all(span.gpus is not None for span in run.spans)
    weights = [held if by_gpu_time else length for _, held, length in pieces]
    read = run.readings or Readings(0, 0, 0, 0, 0)
    # Readings can outlast a corrected end, and a card's slices are each measured.
    scale = min(1000, whole_held / read.measured) if by_gpu_time and read.measured else 1000
    amounts = [round(seconds * scale) for seconds in (read.measured, read.used, read.idle, read.metered)]
    amounts += [round(read.energy_wh * KWH / 1000), round(Fraction(run.cost) * COIN) if run.cost else 0]
    whole, so_far, given = sum(weights), 0, [0] * len(amounts)
    for (figures, held, _), weight in zip(pieces, weights, strict=True):
        so_far += weight
        due = [amount * so_far // whole for amount in amounts]  # cumulative, so that the shares add up exactly
        measured, used, idle, metered, energy, cost = (now - before for now, before in zip(due, given, strict=True))
        given = due
        figures.measured += measured
        figures.unmeasured -= min(held, measured)
        figures.used += used
        figures.idle += idle
        figures.metered += metered
        figures.energy += energy
        if cost:
            figures.cost[run.currency] = figures.cost.get(run.currency, 0) + cost
