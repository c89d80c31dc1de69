"""Running jobs whose nodes are wanted before they end: for maintenance, or by a reservation that shuts them out."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from fleet.models import Provider
from fleet.permissions import Actor
from fleet.providers.reports import HOLDING_STATES
from fleet.upcoming import Booking, Upcoming
from jobs.models import Job


class Clash(NamedTuple):
    booking: Booking
    nodes: list[str]  # those of the job's that it takes


def clash_of(actor: Actor, job: Job) -> Clash | None:
    """For a server, give the job that it runs as."""
    if job.state not in HOLDING_STATES or not job.nodes:
        return None
    return first_clash(Upcoming(actor), job.provider, job.nodes, job.deadline, job.owner, job.project)


def first_clash(
    upcoming: Upcoming, provider: Provider, nodes: Sequence[str], deadline: datetime | None, owner: str, project: str
) -> Clash | None:
    for booking in upcoming.on(provider, *nodes):
        if deadline and booking.starts_at >= deadline:
            break
        if booking.row.maintenance or _shuts_out(booking, owner, project):
            taken = set(booking.row.nodes)
            return Clash(booking, [name for name in nodes if name in taken])
    return None


def _shuts_out(booking: Booking, owner: str, project: str) -> bool:
    """Only where that is certain. A reservation of a part of a node may leave the job's part alone."""
    report = booking.report
    if not report.whole_nodes:
        return False
    known = booking.row.provider.offline_adapter().accounts().get(owner, ()) if report.accounts else ()
    return report.admits(owner, next((chain for chain in known if chain[0] == project), [project])) is False
