"""The page on which admins say what each site's energy comes to. The API checks through the same form."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.http import require_http_methods, require_POST

from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.billing.forms import CurrencyField, DayField
from fleet.actions.targets import Invalid
from fleet.models import Provider
from jobs.capacity.models import Tariff
from jobs.capacity.tariffs import ChangesThePast, set_tariff, withdraw_tariff

MOST_PUE, MOST_CO2 = 5, 2000


class TariffForm(forms.Form):
    site = forms.ChoiceField(error_messages={"invalid_choice": "No provider is in such a site."})
    valid_from = DayField(label="From", required=False, help_text="Earlier days keep the figures that they have.")
    pue = forms.DecimalField(
        label="PUE",
        required=False,
        min_value=1,
        max_value=MOST_PUE,
        decimal_places=3,
        help_text="The building's energy divided by its computers', such as 1.3.",
        error_messages=dict.fromkeys(("min_value", "max_value"), f"A PUE lies between 1 and {MOST_PUE}."),
    )
    per_kwh = forms.DecimalField(
        label="Price of a kWh",
        required=False,
        min_value=0,
        max_digits=12,
        decimal_places=5,
        error_messages={"min_value": "A price is 0 or more."},
    )
    currency = CurrencyField(required=False, max_length=16, help_text="Such as EUR. It is never converted.")
    co2_g_per_kwh = forms.DecimalField(
        label="Grams of CO₂ for a kWh",
        required=False,
        min_value=0,
        max_value=MOST_CO2,
        decimal_places=2,
        help_text="Your supplier or grid operator publishes it.",
        error_messages=dict.fromkeys(("min_value", "max_value"), f"Give 0 to {MOST_CO2:,} grams."),
    )

    def __init__(self, data: Any = None, **options: Any) -> None:
        super().__init__(data, **options)
        sites = sorted(set(Provider.objects.values_list("site", flat=True)))
        field: Any = self.fields["site"]
        field.choices = [(site, site) for site in sites]

    def clean(self) -> None:
        given = self.cleaned_data
        if not self.errors and (given["per_kwh"] is None) == bool(given["currency"]):
            self.add_error("currency", "Give a price and its currency together, or neither.")
        elif not given.get("currency", "").isprintable():
            self.add_error("currency", "Give the currency in printable characters.")

    def tariff(self) -> Tariff:
        """Not saved yet."""
        given = dict(self.cleaned_data)
        return Tariff(since=given.pop("valid_from") or timezone.localdate(), **given)


@require_http_methods(["GET", "HEAD", "POST"])
def tariff_page(request: SignedInRequest) -> HttpResponse:
    """The form starts from the chosen site's latest figures, since a new tariff replaces all of them."""
    require_admin(request)
    tariffs, today = list(Tariff.objects.order_by("site", "-since")), timezone.localdate()
    initial: dict[str, Any] = {"valid_from": today, "site": request.GET.get("site", "")}
    if latest := next((it for it in tariffs if it.site == initial["site"]), None):
        initial |= latest.plain | {"currency": latest.currency}
    form, question, asked = TariffForm(request.POST if request.method == "POST" else None, initial=initial), "", ""
    if form.is_valid():
        tariff = form.tariff()
        asked = str(tariff)  # so that a confirmation holds only for the site and day that were shown
        try:
            set_tariff(tariff, correct_past=request.POST.get("confirmed") == asked)
            messages.success(request, f"Set {tariff}.")
            return redirect("tariffs")
        except ChangesThePast as error:
            question = str(error)
        except Invalid as error:
            form.add_error("site", str(error))
    in_force = {it.site: it.pk for it in reversed(tariffs) if it.since <= today}
    rows = [
        (it, "in force" if it.pk in in_force.values() else "coming" if it.since > today else "past") for it in tariffs
    ]
    context = {"form": form, "rows": rows, "question": question, "asked": asked, "today": today}
    return render(request, "capacity/tariffs.html", context | {"has_sites": Provider.objects.exists()})


@require_POST
def withdraw(request: SignedInRequest, pk: int) -> HttpResponse:
    """Its button has asked, and has said what it does to the past."""
    require_admin(request)
    tariff = get_object_or_404(Tariff, pk=pk)
    withdraw_tariff(tariff, correct_past=True)
    messages.success(request, f"Withdrew {tariff}.")
    return redirect("tariffs")
