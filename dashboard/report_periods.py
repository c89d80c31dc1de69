"""The days that a report's page is asked for, and those that it offers."""

from datetime import date, timedelta

from django.http import HttpRequest
from django.utils import timezone

from jobs.usage.selections import BadPeriod


def given_day(request: HttpRequest, name: str) -> date | None:
    text = request.GET.get(name, "").strip()
    try:
        return date.fromisoformat(text) if text else None
    except ValueError:
        raise BadPeriod(f"{name.capitalize()}: {text[:40]!r} is not a date. Write it as 2025-01-31.") from None


def period_choices() -> list[tuple[str, str, str]]:
    today = timezone.localdate()
    month_before = today.replace(day=1) - timedelta(days=1)
    periods = [
        ("7 days", today - timedelta(days=6), today),
        ("30 days", today - timedelta(days=29), today),
        ("This month", today.replace(day=1), today),
        ("Last month", month_before.replace(day=1), month_before),
        ("This year", today.replace(month=1, day=1), today),
        ("Last year", date(today.year - 1, 1, 1), date(today.year - 1, 12, 31)),
    ]
    return [(label, str(first), str(last)) for label, first, last in periods]
