"""The rules for holding and shortening a job that are the same for every kind. They take a fresh report."""

from math import ceil

from fleet.providers.base import Order
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import JobReport
from fleet.providers.utils.text import exact_minutes

MARGIN_SECONDS = 60  # that a shortened job has left at the least


def held_by(job: JobReport) -> str:
    return job.waiting.held_by if job.waiting else ""


def require_right_to_hold(order: Order, job: JobReport) -> None:
    """gpudeck acts with an operator's rights, so the provider would let an owner do all this."""
    if order.privileged:
        return
    if held_by(job) == "operator":
        raise ProviderError(Cause.REFUSED, "Only an operator can lift or change this hold.")
    if held_by(job) and order.verb == "hold":
        raise ProviderError(Cause.REFUSED, "The job is already held.")


def shortened_limit(order: Order, limit: int, used: float) -> int:
    """The new limit. All are in seconds."""
    minutes = order.params.get("minutes")
    if type(minutes) is not int or minutes < 1:
        raise ProviderError(Cause.REFUSED, "Give the minutes to take off: a whole number from 1.")
    most = (limit - ceil(max(0, used)) - MARGIN_SECONDS) // 60
    if minutes > most:
        room = f"at most {exact_minutes(most)}" if most > 0 else "nothing"
        raise ProviderError(Cause.REFUSED, f"The job must keep a minute to run, so {room} can be taken off.")
    return limit - 60 * minutes
