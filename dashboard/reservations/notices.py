"""Telling owners of a reservation that hits their jobs, and of each change to it.

Notices follow the stored reservation, not the request. So none goes out for what the provider has not shown, none goes
out twice, and one that was announced is followed up even if it is changed with the scheduler's own tools.
"""

from collections import defaultdict
from datetime import datetime

from django.db.models import Q

from dashboard.accounts.models import User
from dashboard.alerts import notifications
from dashboard.alerts.context import EvaluationContext, EvaluationLease
from dashboard.alerts.kinds import MAINTENANCE
from dashboard.alerts.models import format_time
from dashboard.alerts.notifications import Anonymous, Message, Recipient, why_unreachable
from dashboard.links import link
from dashboard.reservations.cordons import remind_to_resume
from dashboard.reservations.effect import Hit, effect_of
from dashboard.reservations.models import Announcement
from fleet.models import Action, ActionState, Reservation
from fleet.permissions import Actor, Role
from fleet.providers.utils import hostlist
from fleet.providers.utils.text import clean
from fleet.reservations import ReservationTargets, shown_to

LISTED = 20  # jobs in one notice
MAX_UNREACHED = 200
PLANNED, MOVED, CANCELLED = "planned", "moved", "cancelled"


def announce(lease: EvaluationLease, context: EvaluationContext) -> None:
    actions = Action.objects.filter(target_type=ReservationTargets.name)
    acted_on = Q(pk__in=actions.filter(state=ActionState.CONFIRMED).values("target_id"))
    rows = Reservation.records.filter(acted_on | ~Q(planned_at=None) | ~Q(announcement=None), confirmed=True)
    rows = rows.exclude(announcement__closed=True).filter(provider__archived_at=None)
    rows = rows.exclude(pk__in=actions.filter(due_at__isnull=False).values("target_id"))
    for row in rows.select_related("announcement").order_by("pk"):
        told: Announcement | None = getattr(row, "announcement", None)
        news = _news(row, told, context.now)
        if told and row.stands and not news:
            continue
        if row.cordon_minutes is not None and not row.stands and row.cordons.filter(reported=False).exists():
            continue  # until it is known which nodes are left cordoned
        told = told or Announcement(reservation=row)
        messages = _messages(row, told, news, context) if news else []
        told.starts_at, told.ends_at, told.closed = row.starts_at, row.ends_at, not row.stands
        with lease.writing("deliveries", "reservations"):
            told.save()
            notifications.post_all(messages)
            if told.closed:
                Reservation.records.filter(pk=row.pk, listed=False, ended_at=None).update(ended_at=row.ends_at)
                remind_to_resume(context, row, "It is cancelled." if news == CANCELLED else "It is over.")
            elif news == MOVED and row.cordon_at and row.cordon_at > context.now:
                remind_to_resume(context, row, f"It has moved to {format_time(row.starts_at)}.")


def _news(row: Reservation, told: Announcement | None, now: datetime) -> str:
    if not row.stands:
        return CANCELLED if was_cut_short(row, now) and (told or not row.planned_at) else ""
    if told is None:
        return PLANNED if row.planned_at else MOVED
    return MOVED if has_moved(row, told.starts_at, told.ends_at, now) else ""


def was_cut_short(row: Reservation, now: datetime) -> bool:
    """Of one that no longer stands."""
    return row.ends_at is None or row.ends_at > now


def has_moved(row: Reservation, starts_at: datetime, ends_at: datetime | None, now: datetime) -> bool:
    """From those times."""
    if row.repeats or row.floating:  # its times move by themselves
        return False
    # Slurm dates the start of one that is under way anew whenever it is edited.
    same_start = starts_at == row.starts_at or max(starts_at, row.starts_at) <= now
    return not (same_start and ends_at == row.ends_at)


def _messages(
    row: Reservation, told: Announcement, news: str, context: EvaluationContext
) -> list[tuple[Message, list[Recipient]]]:
    """Also notes on `told` whom they go to."""
    effect, audience = effect_of(row), context.audience
    lines: dict[User, list[str]] = defaultdict(list)
    unreached = set()
    for job, line in [
        *((job, _running(job)) for job in effect.running),
        *((job, _waiting(row, job)) for job in effect.stuck),
    ]:
        person = audience.owner(job.provider, job.owner)
        if person is None or why_unreachable(person) or not audience.is_subscribed(person, MAINTENANCE.name):
            unreached.add(job.owner)
        else:
            lines[person].append(line)
    earlier = [audience.users[pk] for pk in told.people if pk in audience.users]
    people = [item for item in audience.recipients(MAINTENANCE.name, {*lines, *earlier}) if isinstance(item, User)]
    told.people = sorted(person.pk for person in people)
    told.unreached = sorted(unreached - {""})[:MAX_UNREACHED]
    found: list[tuple[Message, list[Recipient]]] = []
    for person in people:
        own = lines[person][:LISTED] + [f"{len(lines[person]) - LISTED:,} more."] * (len(lines[person]) > LISTED)
        about_jobs = ["", "Your jobs that it hits:", *own] if own else ["", "It no longer hits any job of yours."]
        found.append((_message(row, told, news, person.as_actor(), [] if news == CANCELLED else about_jobs), [person]))
    found.append((_message(row, told, news, Actor(None, "", Role.OPERATOR), []), audience.recipients(MAINTENANCE.name)))
    return found


def _running(job: Hit) -> str:
    until = f"may run until {job.until}" if job.deadline else "has no time limit"
    return f"{_title(job)} {until}. Have it save its work before the start."


def _waiting(row: Reservation, job: Hit) -> str:
    outlook = "may have to wait until the end" if row.listed or row.cordon_at else "may run into it"
    return f"{_title(job)} can run on no other nodes, so it {outlook}."


def _title(job: Hit) -> str:
    return clean(f"{job.label} ({job.name})" if job.name and job.name != job.label else job.label, 100)


def _message(row: Reservation, told: Announcement, news: str, reader: Actor, more: list[str]) -> Message:
    [shown] = shown_to(reader, [row])
    noun, path = "Maintenance" if row.maintenance else "Reservation", link("reservation", row.pk)
    place = f"{clean(hostlist.compress(row.nodes), 200)} on {row.provider}"
    lines = [f"It {'was to take' if news == CANCELLED else 'takes'} {place} {_span(row.starts_at, row.ends_at)}."]
    if news == MOVED and not told._state.adding:
        lines.append(f"Before, it was {_span(told.starts_at, told.ends_at)}.")
    ending = f"{news}: {row.provider}, {format_time(row.starts_at)}"
    anonymous = Anonymous(f"{noun} {ending}", "\n".join(lines), path)
    if shown.reason and news != CANCELLED:
        lines.append(f"Reason: {shown.reason}")
    subject = " ".join(filter(None, (noun, shown.name, ending)))
    return Message(MAINTENANCE.name, subject, "\n".join([*lines, *more]), path, anonymous=anonymous)


def _span(start: datetime, end: datetime | None) -> str:
    return f"from {format_time(start)}" + (f" to {format_time(end)}" if end else "")
