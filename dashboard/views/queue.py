"""The queue: for each partition and model, who is next, what is asked for and when GPUs come free."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple
from urllib.parse import urlencode

from django.http import HttpResponse
from django.utils import timezone

from dashboard.accounts.permissions import SignedInRequest
from dashboard.live import Context, Fragment, live_view
from dashboard.pagination import parameters
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness
from jobs.queue.board import PoolRow, Waiter, next_in_line, own_waiters, queues
from jobs.queue.outlook import QUEUE_TOPIC, TOO_OLD, outlooks
from jobs.queue.pools import HOURS_AHEAD, NEXT_JOBS

MAX_CARDS = 8  # of each provider. Its other pools get a row each
NEXT_SHOWN = 4
OWN_SHOWN = 5
BOOKINGS_SHOWN = 3
MARKS = (1, 6, HOURS_AHEAD)  # hours


class Picture(NamedTuple):
    """The GPUs that are free in each minute of the next day, if nothing else starts. One unit is a minute or a GPU."""

    width: int
    height: int
    path: str
    bands: list[tuple[int, int, int]]  # of reservations: the start, the width and the GPUs
    marks: list[tuple[int, int]]  # so many are free after so many hours


@dataclass(frozen=True)
class Entry:
    row: PoolRow
    now: datetime
    waiters: list[Waiter] | None = None

    @property
    def query(self) -> str:
        """The filters of this page and of the list of jobs."""
        given = {"provider": self.row.provider.name, "partition": self.row.outlook.partition}
        return urlencode({name: value for name, value in given.items() if value})

    @property
    def next_release(self) -> tuple[datetime, int] | None:
        return next(iter(self.row.outlook.releases), None) if self.row.current else None

    @property
    def picture(self) -> Picture | None:
        pool, free, width = self.row.outlook, self.row.free, 60 * HOURS_AHEAD
        if free is None or not (pool.releases or pool.free_later):
            return None

        def minute(moment: datetime | None) -> int:
            return width if moment is None else max(0, min(width, round((moment - self.now) / timedelta(minutes=1))))

        def free_after(hours: int) -> int:
            return [free, *(gpus for at, gpus in pool.free_later if at <= self.now + timedelta(hours=hours))][-1]

        top = pool.load.gpus
        steps = "".join(f"H{minute(at)}V{top - gpus}" for at, gpus in pool.free_later if minute(at) < width)
        spans = [(minute(item.starts_at), minute(item.ends_at), item.gpus) for item in pool.bookings]
        bands = [(start, end - start, gpus) for start, end, gpus in spans if end > start]
        marks = [(free_after(hours), hours) for hours in MARKS]
        return Picture(width, top, f"M0 {top}V{top - free}{steps}H{width}V{top}Z", bands, marks)


def queue_page(request: SignedInRequest) -> HttpResponse:
    given = parameters(request, "provider", "partition", "model")

    def content(actor: Actor, sources: list[Freshness]) -> Context:
        found, now = queues(actor, sources, **given), timezone.now()
        alone = sum(len(queue.pools) for queue in found) == 1
        in_full = [[row for row in queue.pools if alone or row.outlook.load.jobs][:MAX_CARDS] for queue in found]
        waiters = iter(
            next_in_line(actor, [row for rows in in_full for row in rows], NEXT_JOBS if alone else NEXT_SHOWN)
        )
        sections = [
            {
                "queue": queue,
                "outdated": queue.made_at < now - TOO_OLD,
                "cards": [Entry(row, now, next(waiters)) for row in rows],
                "rest": [Entry(row, now) for row in queue.pools if all(row is not other for other in rows)],
            }
            for queue, rows in zip(found, in_full, strict=True)
        ]
        return {
            "sections": sections,
            "recorded": [queue for queue in found if queue.record and queue.record.p90_held is not None],
            "filtered": any(given.values()),
            "looked": bool(outlooks()),
            "bookings_shown": f":{BOOKINGS_SHOWN}",
        }

    def own(actor: Actor, sources: list[Freshness]) -> Context:
        waiters = own_waiters(actor)
        return {"waiters": waiters[:OWN_SHOWN], "more": len(waiters) > OWN_SHOWN}

    main = Fragment([QUEUE_TOPIC], content, common=request.user.sees_everyone)
    return live_view(request, "queue/queue", main, inserts={"own": Fragment([QUEUE_TOPIC], own)})
