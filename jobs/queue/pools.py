"""Each pool's demand and supply, for the page of the queue."""

from collections.abc import Mapping

from msgspec import Struct

from jobs.queue.blockers import Blocker
from jobs.queue.snapshot import Snapshot


class PoolOutlook(Struct):
    partition: str
    model: str


def summarize_pools(snapshot: Snapshot, blockers: Mapping[int, Blocker]) -> list[PoolOutlook]:
    return [PoolOutlook(*pool) for pool in snapshot.pools]
