"""What single jobs have held and cost so far, for their pages and the API."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from django.conf import settings
from django.utils import timezone

from fleet.db import chunks
from fleet.polling.freshness import Freshness
from jobs.models import Attempt, Job
from jobs.usage.figures import HOUR
from jobs.usage.live import Horizons
from jobs.usage.models import UsageInterval
from jobs.usage.periods import midnight
from jobs.usage.prices import Prices
from jobs.usage.runs import HELD, UNCERTAIN, Interval
from jobs.usage.totals import CHARGE

_COLUMNS = ("run", "provider", "kind", "seen", "day", *Interval.__struct_fields__)


@dataclass
class Use:
    gpu_hours: float | None = 0  # None if one of its sizes is not known
    device_seconds: float = 0  # a slice or a share counts as one
    uncertain_gpu_hours: float = 0
    unpriced: bool = False
    cost: dict[str, float] = field(default_factory=dict)  # at our prices


def use_of(attempts: Iterable[Attempt], sources: Sequence[Freshness] = ()) -> dict[int, Use]:
    """By attempt, for those that have held a GPU. `sources` are their providers, if those have just been read."""
    by_run = {attempt.run_id: attempt.pk for attempt in attempts if attempt.gpus != 0 or attempt.started_at}
    held = UsageInterval.objects.exclude(condition=CHARGE).values_list(*_COLUMNS)
    horizons = Horizons(timezone.now(), sources).by_kind if by_run else {}  # first: polls store, then move them
    if not (rows := [row for ids in chunks(list(by_run)) for row in held.filter(run__in=ids)]):
        return {}
    prices = Prices()
    changes = [(day, midnight(day, settings.TIME_ZONE)) for day in prices.changes if day]
    found: dict[int, Use] = defaultdict(Use)
    for run, provider, kind, seen, day, since, until, condition, *_, partition, qos, model, devices, gpus in rows:
        use, until = found[by_run[run]], until or max(since, seen, horizons.get((provider, kind), (0,))[0])
        if condition == UNCERTAIN:
            use.uncertain_gpu_hours += (gpus or 0) * (until - since) / HOUR
            continue
        use.device_seconds += (devices or 0) * (until - since) / 1000
        use.gpu_hours = None if gpus is None or use.gpu_hours is None else use.gpu_hours + gpus * (until - since) / HOUR
        edges = [(day, since), *(change for change in changes if since < change[1] < until), (0, until)]
        for (day, start), (_, end) in pairwise(edges) if condition == HELD else ():
            if gpus is not None and (rate := prices.rate(model, partition, qos, day)):
                use.cost[rate[0]] = use.cost.get(rate[0], 0) + float(rate[1]) * gpus * (end - start) / HOUR
            else:
                use.unpriced = True
    return dict(found)


def total_cost(attempts: Sequence[Attempt], uses: dict[int, Use]) -> dict[str, float]:
    """By currency, the latest last. A provider's own figure comes before our prices."""
    cost: dict[str, float] = {}
    for attempt in attempts:
        own = uses.get(attempt.pk, Use()).cost if attempt.cost is None else {attempt.currency: attempt.cost}
        for currency, amount in own.items():
            cost[currency] = cost.pop(currency, 0) + amount
    return cost


def gpu_hours(job: Job, attempts: Sequence[Attempt], uses: dict[int, Use]) -> float | None:
    """Of its latest attempt. The ledger has none for a server that runs as another job."""
    return uses[attempts[-1].pk].gpu_hours if attempts and attempts[-1].pk in uses else job.gpu_hours
