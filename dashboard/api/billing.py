"""Prices and budgets in the API."""

from datetime import date, datetime
from decimal import Decimal
from typing import Any, Literal

from django import forms
from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status

from dashboard.accounts.models import User
from dashboard.api.alerts import REFUSALS, Body
from dashboard.api.auth import ApiRequest, require_admin
from dashboard.api.quotas import QuotaQuery
from dashboard.api.responses import ListQuery, slice_of
from dashboard.billing import changes
from dashboard.billing.forms import BudgetForm, PriceForm
from dashboard.billing.prices import PriceRow, price_rows
from fleet.actions.targets import Invalid, Refusal
from jobs.usage.budgets import BudgetStatus, budget_statuses, filter_budgets
from jobs.usage.models import Budget, Period, Price
from jobs.usage.prices import Prices

router = Router(tags=["billing"])


class PriceIn(Body):
    model: str = Field(max_length=255, description="Any spelling of the model")
    per_hour: Decimal = Field(description="For a whole card")
    currency: str = Field(max_length=16)
    valid_from: date | None = Field(None, description="Today by default. An earlier day changes past costs")
    partition: str | None = Field(None, max_length=255)
    qos: str | None = Field(None, max_length=255)


class PriceOut(Schema):
    id: int
    model: str = Field(description="The model's name in the catalog")
    memory_gib: int | None = Field(description="Null if it is for every size of the model")
    spelling: str = Field(description="The model as it was given")
    one_spelling: bool = Field(description="It was set in 0.1.0, and covers only that spelling")
    partition: str | None
    qos: str | None
    per_hour: float
    currency: str
    valid_from: date | None = Field(description="Null is from the beginning")
    valid_until: date | None = Field(description="Its last day, once another follows it")
    state: Literal["in force", "coming", "past", "replaced"]


class PriceList(Schema):
    items: list[PriceOut]
    next: str | None


class CostMove(Schema):
    month: str
    before: dict[str, float]
    after: dict[str, float]


class PastCosts(Schema):
    moves: list[CostMove] = Field(description="The months whose cost up to yesterday changed, by currency")


class NewPrice(PriceOut, PastCosts):
    notices: list[str]


class WithdrawIn(Body):
    correct_past: bool = Field(False, description="Needed for a price that began before today")


class BudgetIn(Body):
    project: str | None = Field(None, max_length=255)
    person: str | None = Field(
        None, max_length=150, pattern=r"^[^\x00]*$", description="A username, in place of `project`"
    )
    gpu_hours: float | None = None
    money: Decimal | None = Field(None, description="With `currency`, in place of `gpu_hours`")
    currency: str | None = Field(None, max_length=16)
    period: Period | None = Field(None, description="By default `dates` if they are given, and otherwise `month`")
    first_day: date | None = None
    last_day: date | None = None


class BudgetOut(Schema):
    id: int
    project: str | None
    person: str | None
    gpu_hours: float | None = Field(description="Null for a budget in money")
    money: float | None
    currency: str | None
    period: Period
    first_day: date | None
    last_day: date | None
    phase: Literal["not begun", "running", "ended"]
    unit: str = Field(description="Of `used`, `remaining` and `forecast`: GPU-hours, or the currency")
    used: float | None
    remaining: float | None
    forecast: float | None = Field(description="Its use by the end of its period, at the recent rate")
    runs_out_at: datetime | None
    not_counted: list[str]
    stale: bool


class BudgetList(Schema):
    items: list[BudgetOut]
    next: str | None


class SavedBudget(BudgetOut):
    notices: list[str]


@router.get("/prices", response=PriceList)
def list_prices(request: ApiRequest, query: Query[ListQuery]) -> dict[str, Any]:
    items, cursor = slice_of(Price.objects.all(), query, newest_first=False)
    rows = {row.price.pk: row for row in price_rows(Prices())}
    return {"items": [_price(rows[item.pk]) for item in items if item.pk in rows], "next": cursor}


@router.post("/prices", response={201: NewPrice, **REFUSALS})
def add_price(request: ApiRequest, body: PriceIn) -> Status[dict[str, Any]]:
    require_admin(request)
    form = PriceForm(body.model_dump())
    if not form.is_valid():
        raise _invalid(form)
    price = form.price()
    effect = {"moves": _moves(price), "notices": form.notices + changes.price_notices(price)}
    price = changes.add_price(price)
    return Status(201, _price(next(row for row in price_rows(Prices()) if row.price == price)) | effect)


@router.post("/prices/{int:price_id}/withdraw", response={200: PastCosts, **REFUSALS})
def withdraw_price(request: ApiRequest, price_id: int, body: WithdrawIn) -> dict[str, Any]:
    require_admin(request)
    price = get_object_or_404(Price, pk=price_id)
    if changes.is_backdated(price) and not body.correct_past:
        raise Refusal(
            "This price began before today, so withdrawing it changes past costs. Send correct_past to do so."
        )
    moves = _moves(price)
    changes.withdraw_price(price)
    return {"moves": moves}


@router.get("/budgets", response=BudgetList)
def list_budgets(request: ApiRequest, query: Query[QuotaQuery]) -> dict[str, Any]:
    budgets = filter_budgets(request.auth, running=False, **query.model_dump(exclude={"limit", "cursor"}))
    items, cursor = slice_of(budgets, query, newest_first=False)
    statuses = budget_statuses(budgets.filter(pk__in=[item.pk for item in items]))
    return {"items": [_budget(status) for status in statuses], "next": cursor}


@router.post("/budgets", response={201: SavedBudget, **REFUSALS})
def add_budget(request: ApiRequest, body: BudgetIn) -> Status[dict[str, Any]]:
    require_admin(request)
    return Status(201, _save(Budget(), body))


@router.post("/budgets/{int:budget_id}", response={200: SavedBudget, **REFUSALS})
def change_budget(request: ApiRequest, budget_id: int, body: BudgetIn) -> dict[str, Any]:
    """A field that is left out stays as it is, and `null` empties one."""
    require_admin(request)
    return _save(get_object_or_404(Budget, pk=budget_id), body)


@router.post("/budgets/{int:budget_id}/remove", response={204: None, **REFUSALS})
def remove_budget(request: ApiRequest, budget_id: int) -> Status[None]:
    require_admin(request)
    changes.remove_budget(get_object_or_404(Budget, pk=budget_id))
    return Status(204, None)


def _invalid(form: forms.Form) -> Invalid:
    problems = ((name, " ".join(map(str, errors))) for name, errors in form.errors.items())
    return Invalid(" ".join(f"{name}: {text}" if name in form.fields else text for name, text in problems))


def _moves(price: Price) -> list[dict[str, Any]]:
    return [move._asdict() for move in changes.moves(price)]


def _save(budget: Budget, body: BudgetIn) -> dict[str, Any]:
    given = body.model_dump(exclude_unset=True)
    if "person" in given:
        given["user"] = body.person and User.objects.filter(username=body.person).first()
        if body.person and not given["user"]:
            raise Invalid("person: Nobody has this username.")
    dated = body.first_day or body.last_day
    given["period"] = body.period or (Period.DATES if dated else budget.period)
    if dated and given["period"] != Period.DATES:
        raise Invalid("period: A budget with a first and a last day has the period 'dates'.")
    form = BudgetForm(budget, forms.model_to_dict(budget) | given)
    if not changes.save_budget(form):
        raise _invalid(form)
    [status] = budget_statuses(Budget.objects.filter(pk=budget.pk))
    return _budget(status) | {"notices": form.notices}


def _price(row: PriceRow) -> dict[str, Any]:
    price = row.price
    names = {"model": row.name, "spelling": price.model, "partition": price.partition or None, "qos": price.qos or None}
    return vars(price) | vars(row) | names | {"valid_from": price.since, "valid_until": row.last_day}


def _budget(status: BudgetStatus) -> dict[str, Any]:
    budget = status.budget
    names = {"project": budget.project or None, "person": budget.subject if budget.user_id else None}
    amounts = {"currency": budget.currency or None, "unit": budget.unit, "remaining": status.left}
    return vars(budget) | vars(status) | names | amounts
