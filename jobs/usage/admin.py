"""Prices and budgets, which only admins set."""

from typing import Any

from django import forms
from django.conf import settings
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from fleet.admin import AuditedAdmin
from jobs.models import Job
from jobs.usage.models import Budget, Price, Total
from jobs.usage.periods import EARLIEST, LATEST
from jobs.usage.runs import NO_GPU

MOST_SUGGESTIONS = 500
MOST_GPU_HOURS = 1e9


class Suggesting(forms.TextInput):
    """Offers the names that jobs have had, since a name has to match theirs."""

    def __init__(self, cut: str, job_field: str) -> None:
        super().__init__({"list": f"seen-{cut}", "class": "vTextField", "autocomplete": "off"})
        self.cut, self.job_field = cut, job_field

    def render(self, *arguments: Any, **options: Any) -> SafeString:
        ended: QuerySet[Any, Any] = Total.objects.filter(cut=self.cut, monthly=1).values_list(self.cut, flat=True)
        live = Job.objects.filter(listed=True).values_list(self.job_field, flat=True)
        seen = {name for rows in (ended, live) for name in rows.distinct()[:MOST_SUGGESTIONS]} - {"", NO_GPU}
        choices = format_html_join("", '<option value="{}">', ((name,) for name in sorted(seen)))
        field = super().render(*arguments, **options)
        return format_html('{}<datalist id="seen-{}">{}</datalist>', field, self.cut, choices)


class PriceForm(forms.ModelForm):  # type: ignore[type-arg]
    class Meta:
        model = Price
        fields = ["model", "per_hour", "currency", "since"]
        widgets = {"model": Suggesting("model", "gpu_model")}
        help_texts = {
            "model": "As the usage report by GPU model names it. Upper and lower case are the same.",
            "per_hour": "For jobs whose provider reports no cost of its own.",
            "currency": "Such as EUR. Amounts in different currencies are never added together.",
            "since": "Empty covers all the past. To change a price from a day on, add another with that day.",
        }

    def clean_per_hour(self) -> Any:
        if self.cleaned_data["per_hour"] < 0:
            raise forms.ValidationError("A price is 0 or more.")
        return self.cleaned_data["per_hour"]

    def clean_currency(self) -> str:
        currency: str = self.cleaned_data["currency"]
        return currency.upper() if len(currency) == 3 and currency.isascii() else currency  # eur is EUR

    def clean_since(self) -> Any:
        if (since := self.cleaned_data["since"]) and not EARLIEST <= since <= LATEST:
            raise forms.ValidationError(f"Give a day between {EARLIEST} and {LATEST}.")
        return since

    def clean(self) -> dict[str, Any]:
        given = self.cleaned_data
        if "model" in given and "since" in given:
            others = Price.objects.filter(since=given["since"]).exclude(pk=self.instance.pk)
            if any(price.model.casefold() == given["model"].casefold() for price in others):
                raise forms.ValidationError("That model already has a price from that day. Change that one.")
        return given


@admin.register(Price)
class Prices(AuditedAdmin):
    target_type = "price"
    form = PriceForm
    list_display = ["model", "per_hour", "currency", "since"]
    ordering = ["model", "since"]
    search_fields = ["model"]
    empty_value_display = "the beginning"


class BudgetForm(forms.ModelForm):  # type: ignore[type-arg]
    class Meta:
        model = Budget
        fields = ["user", "project", "gpu_hours", "period"]
        widgets = {"project": Suggesting("project", "project")}
        help_texts = {
            "user": "Counts the jobs of each name that is linked to them, at every provider.",
            "project": "Or a project, by its exact name. Counts its jobs at every provider.",
            "gpu_hours": "Allocated. Going over it raises an alert, and stops nothing.",
            "period": f"By the calendar in {settings.TIME_ZONE}. Weeks begin on Monday.",
        }

    def clean_gpu_hours(self) -> float:
        hours: float = self.cleaned_data["gpu_hours"]
        if not 0.01 <= hours <= MOST_GPU_HOURS:
            raise forms.ValidationError(f"A budget lies between 0.01 and {MOST_GPU_HOURS:,.0f} GPU-hours.")
        return hours


@admin.register(Budget)
class Budgets(AuditedAdmin):
    target_type = "budget"
    form = BudgetForm
    list_display = ["subject", "scope", "gpu_hours", "period"]
    list_filter = ["period"]
    list_select_related = ["user"]
    search_fields = ["user__username", "project"]

    def formfield_for_foreignkey(self, db_field: Any, request: HttpRequest, **options: Any) -> Any:
        people = db_field.related_model.objects.order_by("username")
        return super().formfield_for_foreignkey(db_field, request, queryset=people, **options)
