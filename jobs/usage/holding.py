"""How many GPUs of which model an attempt held, from when to when."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

NO_GPU = "no GPU"  # the model of a job that asked for none


class Span(NamedTuple):
    start: int  # epoch milliseconds
    end: int
    model: str
    gpus: int | None


class Hold(NamedTuple):
    """Allocations that are alike, added up."""

    start: int
    end: int | None
    model: str
    gpus: int | None


def spans_of(
    start: int, end: int, model: str, gpus: int | None, holds: Sequence[Hold], resizes: Sequence[tuple[int, int]]
) -> list[Span]:
    """Allocations decide where they count GPUs. Otherwise the attempt's own count at the time does."""
    if end <= start:
        return []
    # The first allocations begin with the run, even after its start was corrected.
    first = min((hold.start for hold in holds), default=start)
    timed = [(start if hold.start == first else hold.start, hold.end or end, hold) for hold in holds]
    changes = {at for begin, until, _ in timed for at in (begin, until)} | {until for until, _ in resizes}
    spans = []
    for begin, until in pairwise([start, *sorted(at for at in changes if start < at < end), end]):
        active = [hold for held_from, held_until, hold in timed if held_from <= begin < held_until]
        if holds and not active:
            continue  # it had given them back, as some providers' suspended jobs do
        if any(hold.gpus for hold in active) and all(hold.gpus is not None for hold in active):
            by_model: dict[str, int] = defaultdict(int)
            for hold in active:
                by_model[hold.model or model] += hold.gpus or 0
            spans += [Span(begin, until, name, count) for name, count in sorted(by_model.items()) if count]
        else:
            count = next((earlier for at, earlier in resizes if begin < at), gpus)
            if count == 0 and (gpus != 0 or resizes):
                continue  # it was waiting again, or scaled to nothing
            models = {hold.model or model for hold in active}
            spans.append(
                Span(begin, until, NO_GPU if count == 0 else models.pop() if len(models) == 1 else model, count)
            )
    return spans
