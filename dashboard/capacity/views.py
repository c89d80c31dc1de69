"""The capacity report. It does not refresh itself: what is being read or printed holds still."""

from django.http import HttpResponse
from django.shortcuts import render

from dashboard.accounts.permissions import SignedInRequest
from dashboard.capacity.query import given_grouping, given_scope
from dashboard.live import Context
from jobs.usage.reports import BadPeriod


def capacity_page(request: SignedInRequest) -> HttpResponse:
    context: Context = {"by": given_grouping(request)}
    try:
        context["scope"] = given_scope(request)
    except BadPeriod as error:
        return render(request, "capacity/report.html", context | {"problem": str(error)}, status=400)
    return render(request, "capacity/report.html", context)
