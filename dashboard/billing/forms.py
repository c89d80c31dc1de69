"""What a price or a budget may be. The pages and the API both check through these forms."""

from contextlib import suppress
from datetime import date
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

from django import forms
from django.conf import settings
from django.core.validators import MaxValueValidator, MinValueValidator
from django.utils import timezone

from dashboard.accounts.models import User
from dashboard.editing import MergingForm
from fleet import catalog
from fleet.projects import project_tree
from jobs.usage.models import Budget, Period, Price
from jobs.usage.periods import EARLIEST, LATEST
from jobs.usage.reports import NotReady
from jobs.usage.selections import seen_names

MOST_GPU_HOURS = 1e9


class DayField(forms.DateField):
    widget = forms.DateInput({"type": "date"}, "%Y-%m-%d")
    _range = f"Give a day between {EARLIEST} and {LATEST}."
    default_validators = [MinValueValidator(EARLIEST, _range), MaxValueValidator(LATEST, _range)]


class CurrencyField(forms.CharField):
    def to_python(self, value: Any) -> str:
        name = super().to_python(value) or ""
        return name.upper() if len(name) == 3 and name.isascii() else name  # eur is EUR


class NamesForm(forms.Form):
    """Offers the names that jobs have had, and notices one that none has had."""

    def offer(self, *kinds: str) -> None:
        self.seen: dict[str, list[str]] = {}
        self.notices: list[str] = []
        with suppress(NotReady):  # then nothing is known of any name
            self.seen = {kind: seen_names(kind) for kind in kinds}
        self.choices = self.seen | {"currency": sorted(set(Price.objects.values_list("currency", flat=True)))}
        for name in self.choices:
            self.fields[name].widget.attrs |= {"list": f"seen-{name}", "autocomplete": "off"}

    def as_seen(self, kind: str) -> str:
        """The name that was given, in the case that jobs have it."""
        name: str = self.cleaned_data[kind]
        if not name or kind not in self.seen or name in self.seen[kind]:
            return name
        folded = {seen.casefold(): seen for seen in self.choices[kind]}
        if name.casefold() not in folded:
            nearest = ", ".join(folded[near] for near in get_close_matches(name.casefold(), folded))
            hint = f" Nearest: {nearest}." if nearest else ""
            self.notices.append(f"No job has had the {'QOS' if kind == 'qos' else kind} name “{name}”.{hint}")
        return folded.get(name.casefold(), name)


class PriceForm(NamesForm):
    model = forms.CharField(label="GPU model", max_length=255, help_text="It covers every spelling of the model.")
    partition = forms.CharField(max_length=255, required=False, widget=forms.TextInput({"placeholder": "Any"}))
    qos = forms.CharField(label="QOS", max_length=255, required=False, widget=forms.TextInput({"placeholder": "Any"}))
    per_hour = forms.DecimalField(
        label="Price of a GPU-hour",
        min_value=0,
        max_digits=12,
        decimal_places=4,
        help_text="For a whole card. A slice pays its share.",
        error_messages={"min_value": "A price is 0 or more."},
    )
    currency = CurrencyField(max_length=16, help_text="Such as EUR. It is never converted.")
    valid_from = DayField(label="From", required=False, help_text="Earlier days keep the price that they have.")
    from_the_beginning = forms.BooleanField(label="From the beginning instead, for a first price", required=False)

    def __init__(self, data: Any = None, **options: Any) -> None:
        super().__init__(data, **options)
        self.offer("model", "partition", "qos")
        self.catalog = catalog.current()
        if "model" in self.seen:
            self.choices["model"] = sorted({self.catalog.model(name).name for name in self.seen["model"]})

    def clean_model(self) -> str:
        name: str = self.cleaned_data["model"]
        if self.catalog.of_names.model(name).share < 1:
            raise forms.ValidationError("That is a slice. Price its whole card, and the slice pays its share.")
        known = any(self.catalog.matches(name, spelling) for spelling in self.seen.get("model", ()))
        return name if known else self.as_seen("model")

    def clean_partition(self) -> str:
        return self.as_seen("partition")

    def clean_qos(self) -> str:
        return self.as_seen("qos")

    def price(self) -> Price:
        """Not saved yet."""
        given = dict(self.cleaned_data)
        since: date = given.pop("valid_from") or timezone.localdate()
        return Price(since=None if given.pop("from_the_beginning") else since, **given)


class BudgetForm(MergingForm, NamesForm):
    user = forms.ModelChoiceField(
        User.objects.order_by("username"), label="Or a person", required=False, empty_label=""
    )
    project = forms.CharField(max_length=255, required=False)
    gpu_hours = forms.FloatField(label="GPU-hours", required=False)
    money = forms.DecimalField(
        label="Or money", min_value=Decimal("0.01"), max_digits=14, decimal_places=2, required=False
    )
    currency = CurrencyField(max_length=16, required=False, widget=forms.TextInput({"placeholder": "Such as EUR"}))
    period = forms.ChoiceField(choices=Period.choices)
    first_day = DayField(required=False)
    last_day = DayField(required=False)

    def __init__(self, budget: Budget, data: Any = None, **initial: Any) -> None:
        super().__init__(data, initial=forms.model_to_dict(budget) | initial)
        self.budget = budget
        self.fields["period"].help_text = f"By the calendar in {settings.TIME_ZONE}. Weeks begin on Monday."
        self.offer("project")
        if "project" in self.seen:  # a department has no jobs of its own
            known = {name.casefold() for name in self.seen["project"]}
            self.seen["project"] += [project.name for project in project_tree().projects if project.key not in known]

    def clean_project(self) -> str:
        return self.budget.project if self.cleaned_data["project"] == self.budget.project else self.as_seen("project")

    def clean_gpu_hours(self) -> float | None:
        hours: float | None = self.cleaned_data["gpu_hours"]
        if hours is not None and not 0.01 <= hours <= MOST_GPU_HOURS:
            raise forms.ValidationError(f"A budget lies between 0.01 and {MOST_GPU_HOURS:,.0f} GPU-hours.")
        return hours

    def clean(self) -> dict[str, Any]:
        given = self.cleaned_data
        if self.errors:
            return given
        if bool(given["user"]) == bool(given["project"]):
            self.add_error(None, "Give either a person or a project.")
        if bool(given["gpu_hours"]) == bool(given["money"]):
            self.add_error(None, "Give either GPU-hours or money.")
        elif bool(given["money"]) != bool(given["currency"]):
            self.add_error("currency", "Money needs a currency." if given["money"] else "GPU-hours have no currency.")
        if given["period"] != Period.DATES:
            given["first_day"] = given["last_day"] = None  # the page hides them
        elif not (given["first_day"] and given["last_day"]):
            self.add_error(None, "Give the first day and the last day.")
        elif given["first_day"] > given["last_day"]:
            self.add_error("last_day", "It ends before it begins.")
        if not self.errors and self._is_taken(Budget(**given)):
            self.add_error(None, f"That {Budget(**given).scope} already has a budget for this period. Change that one.")
        return given

    def _is_taken(self, new: Budget) -> bool:
        """One that stays what it was may have a namesake: from 0.1.0, or under a name that was joined later."""

        tree = project_tree()

        def identity(budget: Budget) -> tuple[Any, ...]:
            return (
                budget.user_id,
                tree.get(budget.project) or budget.project.casefold(),
                budget.currency.casefold(),
                budget.window,
            )

        others = Budget.objects.filter(user=new.user, period=new.period)
        return identity(new) != identity(self.budget) and identity(new) in map(identity, others)
