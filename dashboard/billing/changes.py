"""Changing prices and budgets, each with its audit entry, and what a change of price does to the past."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

from django.db import transaction
from django.utils import timezone

from dashboard.billing.forms import BudgetForm
from fleet import audit
from jobs.usage.budgets import note_change
from jobs.usage.models import Budget, Price
from jobs.usage.periods import EARLIEST
from jobs.usage.prices import Prices
from jobs.usage.reports import report
from jobs.usage.selections import Selection


class Move(NamedTuple):
    """A month's cost by currency, up to yesterday, before and after a change."""

    month: str
    before: dict[str, float]
    after: dict[str, float]


def is_backdated(price: Price) -> bool:
    return price.day < timezone.localdate().toordinal()


def moves(price: Price) -> list[Move]:
    """What adding a new price, or withdrawing a stored one, would do."""
    if not is_backdated(price):
        return []
    past = Selection((price.since or EARLIEST).replace(day=1), timezone.localdate() - timedelta(days=1))

    def costs(rows: list[Price]) -> dict[str, dict[str, float]]:
        lines = report(past, "month", prices=Prices(rows)).lines["month"]
        return {line.key: {name: round(cost, 2) for name, cost in line.cost.items()} for line in lines}

    stored = Prices().rows
    before, after = costs(stored), costs([row for row in stored if row != price] if price.pk else [*stored, price])
    found = (Move(month, before.get(month, {}), after.get(month, {})) for month in sorted({*before, *after}))
    return [move for move in found if move.before != move.after]


def same_day(price: Price, prices: Prices) -> Price | None:
    """The price for the same jobs and day that this new one would replace."""
    return next((row for row in prices.rows[::-1] if row.day == price.day and prices.replaces(price, row)), None)


def price_notices(price: Price) -> list[str]:
    """Where a new price does more or less than its author may expect."""
    prices, notices = Prices(), []
    if size := prices.size(price.model):
        name = prices.catalog.model(price.model).name
        notices.append(f"It covers only cards that are known to have {size} GB. A price for {name} covers them all.")
    if rival := same_day(price, prices):
        notices.append(f"It replaces {rate_of(rival)}, which was set for the same day.")
    for row in prices.rows:
        after, covered = prices.successor(row), prices.covers(price, row.model, row.partition, row.qos, prices.names)
        if not covered or (after and after.day <= max(price.day, row.day)):
            continue
        if not prices.replaces(price, row):
            notices.append(f"A more specific price still applies: {row}, {rate_of(row)}.")
        elif row.day > price.day:
            notices.append(f"From {row.since}, {rate_of(row)} applies instead.")
    return notices


def rate_of(price: Price) -> str:
    whole, _, fraction = f"{price.per_hour:,.4f}".partition(".")
    return f"{whole}.{fraction.rstrip('0'):0<2} {price.currency}"


def add_price(price: Price) -> Price:
    """Asking twice for the same price adds it once."""
    with _one_at_a_time():
        rival = same_day(price, Prices())
        if rival and not rival.one_spelling and (rival.per_hour, rival.currency) == (price.per_hour, price.currency):
            return rival
        with audit.changing("price", price, _price_values):
            price.save()
    return price


def withdraw_price(price: Price) -> None:
    with _one_at_a_time(), audit.changing("price", price, _price_values):
        Price.objects.filter(pk=price.pk).delete()


def save_budget(form: BudgetForm, accept: Callable[[], bool] = lambda: True) -> bool:
    """False if the form is not valid, or `accept` then says no."""
    budget = form.budget
    with _one_at_a_time():
        if not (form.is_valid() and accept()):
            return False
        earlier = budget.user_id
        for name, value in form.cleaned_data.items():
            setattr(budget, name, value)
        handed_over = budget.pk and earlier != budget.user_id  # its entry names whose it was, so it is for admins
        with audit.changing("budget", budget, _budget_values, concerns=None if handed_over else budget.user_id):
            budget.save()
    return True


def remove_budget(budget: Budget) -> None:
    with _one_at_a_time(), audit.changing("budget", budget, _budget_values, concerns=budget.user_id):
        Budget.objects.filter(pk=budget.pk).delete()


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    """Refreshes the pages that show budgets. The counter's row lock also keeps two requests from adding one row."""
    with transaction.atomic():
        note_change()
        yield


def _price_values(price: Price) -> audit.Values:
    return audit.values_of(price, ("model", "partition", "qos", "per_hour", "currency", "since"))


def _budget_values(budget: Budget) -> audit.Values:
    return audit.values_of(budget, BudgetForm.base_fields)
