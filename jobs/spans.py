"""The filters `since` and `until`: the jobs that were waiting or running at some time in a span."""

import re
from datetime import UTC, date, datetime, time, timedelta

from django.db.models import Exists, OuterRef, Q
from django.utils import timezone

from fleet.actions.targets import Invalid
from jobs.models import LIVE, Attempt, Job

YEARS = range(1970, 3000)
_FROM_NOW = re.compile(r"now(?:-([0-9]{1,6})(second|minute|hour|day|week)s?)?")
_LOST_PLUS = re.compile(r"(?<=[0-9]) (?=[0-9]{2}(:?[0-9]{2})?$)")  # of an offset, in an address that did not escape it


def during(since: str, until: str) -> Q:
    """Either can be empty. The span includes `since` and excludes `until`."""
    start, end = parse_moment("since", since), parse_moment("until", until)
    if start and end and start >= end:
        raise Invalid(f"“since” ({since}) must be before “until” ({until}).")
    if start and start > timezone.now():
        return Q(pk__in=[])
    # Few providers leave a job's submission unknown, and only without that "or" can an index bound the search.
    undated = Job.objects.filter(submitted_at=None).exists()
    found = LIVE | Q(ended_at__gte=start) if start else Q()
    if end:
        found &= _begun_before(end) if undated else Q(submitted_at__lt=end)
    if start and not undated:
        found &= _submitted_since_first(start, end)
    if start and end:  # a job that was run again may have spent the whole span between two attempts
        then = Attempt.objects.filter(job=OuterRef("pk"), queued_at__lt=end).exclude(ended_at__lt=start)
        found &= ~Q(queued_at__gte=end) | Q(Exists(then))
    return found


def parse_moment(name: str, text: str) -> datetime | None:
    """With no offset, it is in the installation's time zone. As `until`, a date includes that day."""
    if not (text := text.strip()):
        return None
    try:
        if ago := _FROM_NOW.fullmatch(text):
            moment = timezone.now() - timedelta(**{f"{ago[2] or 'second'}s": int(ago[1] or 0)})
        elif len(text) <= len("2026-03-01"):
            moment = datetime.combine(date.fromisoformat(text) + timedelta(days=name == "until"), time())
        else:
            moment = datetime.fromisoformat(_LOST_PLUS.sub("+", text) if "T" in text else text)
        if moment.year in YEARS:
            return (moment if moment.tzinfo else timezone.make_aware(moment)).astimezone(UTC)
    except (ValueError, OverflowError):
        pass
    forms = "2026-03-01, 2026-03-01T14:30, 2026-03-01T14:30+01:00 or now-2days"
    raise Invalid(
        f"“{name}” must be a date or time from {YEARS[0]} to {YEARS[-1]}, such as {forms}. It is “{text[:40]}”."
    )


def _submitted_since_first(start: datetime, end: datetime | None) -> Q:
    """It leaves out no job of the span. Without it, a database expects matches all through the history."""
    jobs = Job.objects.filter(submitted_at__lt=end) if end else Job.objects.all()
    times = jobs.order_by("submitted_at").values_list("submitted_at", flat=True)
    ended, live = times.filter(ended_at__gte=start).first(), times.filter(LIVE).first()
    found = Q(submitted_at__gte=ended) if ended else Q(pk__in=[])
    return found | LIVE if live and (not ended or live < ended) else found


def _begun_before(end: datetime) -> Q:
    """A job of unknown submission counts from the first time that is known."""
    other_times = Q(queued_at__lt=end) | Q(started_at__lt=end) | Q(ended_at__lt=end)
    return Q(submitted_at__lt=end) | Q(other_times, submitted_at=None)
