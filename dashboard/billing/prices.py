"""The list of prices, and the pages that set and withdraw one."""

from dataclasses import dataclass
from datetime import date, timedelta
from urllib.parse import urlencode

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST, require_safe

from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.billing import changes
from dashboard.billing.forms import PriceForm
from dashboard.live import Context
from dashboard.pagination import parameters
from jobs.permissions import visibility_of
from jobs.usage.models import Price
from jobs.usage.prices import Prices
from jobs.usage.reports import NotReady, report
from jobs.usage.selections import Selection

UNPRICED_DAYS = 30


@dataclass(frozen=True)
class PriceRow:
    price: Price
    name: str
    memory_gib: int | None
    state: str  # in force, coming, past, or replaced before it applied for a day
    last_day: date | None

    @property
    def rate(self) -> str:
        return changes.rate_of(self.price)

    @property
    def change_query(self) -> str:
        names = ("model", "partition", "qos", "currency")
        day = {"valid_from": self.price.since} if self.state == "coming" else {}
        rate = f"{self.price.per_hour.normalize():f}"
        return urlencode({name: getattr(self.price, name) for name in names} | day | {"per_hour": rate})


def price_rows(prices: Prices) -> list[PriceRow]:
    today, rows = timezone.localdate().toordinal(), []
    for price in prices.rows:
        after, last_day = prices.successor(price), None
        if after and after.day == price.day:
            state = "replaced"
        else:
            state = "coming" if price.day > today else "past" if after and after.day <= today else "in force"
            last_day = date.fromordinal(after.day - 1) if after else None
        rows.append(PriceRow(price, prices.catalog.model(price.model).name, prices.size(price.model), state, last_day))
    return rows


@require_safe
def price_list(request: SignedInRequest) -> HttpResponse:
    prices, today = Prices(), timezone.localdate()
    rows = sorted(price_rows(prices), key=lambda row: (row.name.casefold(), row.price.partition, row.price.qos))
    past = sorted((row for row in rows if row.state in ("past", "replaced")), key=lambda row: -row.price.day)
    context: Context = {
        "in_force": [row for row in rows if row.state == "in force"],
        "coming": sorted((row for row in rows if row.state == "coming"), key=lambda row: row.price.day),
        "past": past,
        "days": UNPRICED_DAYS,
    }
    try:
        lately = Selection(today - timedelta(days=UNPRICED_DAYS - 1), today)
        lines = report(lately, "model", visibility=visibility_of(request.user.as_actor())).lines["model"]
        unpriced = (line for line in lines if line.unpriced_gpu_hours >= 0.05)
        context["unpriced"] = [(line, bool(prices.rate(line.key, "", "", today.toordinal()))) for line in unpriced]
    except NotReady as error:
        context["problem"] = str(error)
    return render(request, "billing/prices.html", context)


def add_price(request: SignedInRequest) -> HttpResponse:
    """Anything but a plain change from today or later is first shown with what it does."""
    require_admin(request)
    given = parameters(request, "model", "partition", "qos", "per_hour", "currency", "valid_from")
    latest = Price.objects.order_by("pk").last()
    initial = {"valid_from": timezone.localdate(), "currency": latest.currency if latest else ""}
    initial |= {name: value for name, value in given.items() if value}
    form = PriceForm(request.POST if request.method == "POST" else None, initial=initial)
    context: Context = {"form": form}
    if form.is_valid():
        price = form.price()
        notices, backdated = form.notices + changes.price_notices(price), changes.is_backdated(price)
        summary = f"{price} at {changes.rate_of(price)}"  # so that a confirmation holds only for what was shown
        if request.POST.get("confirmed") == summary or not (notices or backdated):
            changes.add_price(price)
            messages.success(request, f"Set {summary}.")
            return redirect("prices")
        context |= {"notices": notices, "summary": summary, **_effect(price)}
    return render(request, "billing/price_form.html", context)


@require_POST
def withdraw_price(request: SignedInRequest, pk: int) -> HttpResponse:
    require_admin(request)
    price = get_object_or_404(Price, pk=pk)
    if request.POST.get("confirmed"):
        changes.withdraw_price(price)
        messages.success(request, f"Withdrew {price}.")
        return redirect("prices")
    return render(request, "billing/withdraw.html", {"price": price, "rate": changes.rate_of(price), **_effect(price)})


def _effect(price: Price) -> Context:
    try:
        return {"backdated": changes.is_backdated(price), "moves": changes.moves(price)}
    except NotReady as error:
        return {"backdated": True, "problem": str(error)}
