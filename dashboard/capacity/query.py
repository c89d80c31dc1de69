"""What the capacity page, its parts and its files are asked for."""

from django.http import HttpRequest

from dashboard.pagination import parameters
from dashboard.report_periods import given_day
from jobs.capacity.scope import GROUPINGS, Scope


def given_scope(request: HttpRequest) -> Scope:
    """From `from`, `to`, `model`, `partition` and `site`. It raises `BadPeriod`."""
    return Scope.of(given_day(request, "from"), given_day(request, "to"), **parameters(request, *GROUPINGS))


def given_grouping(request: HttpRequest) -> str:
    return request.GET["by"] if request.GET.get("by") in GROUPINGS else "model"
