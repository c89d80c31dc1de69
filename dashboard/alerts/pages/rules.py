from typing import Any

from django import forms
from django.contrib import messages
from django.db import transaction
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_http_methods

from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.alerts.kinds import KINDS, Kind
from dashboard.alerts.models import SETTINGS_TOPIC, Rule
from dashboard.alerts.rules import Setting, settings_by_kind
from fleet import audit
from fleet.models import ChangeCounter


class RuleForm(forms.Form):
    enabled = forms.BooleanField(required=False)

    def __init__(self, setting: Setting, data: Any) -> None:
        super().__init__(data, prefix=setting.kind.name, initial={"enabled": setting.enabled, **setting.values})
        self.kind: Kind = setting.kind
        for item in self.kind.thresholds:
            self.fields[item.name] = forms.IntegerField(
                min_value=item.least, max_value=item.most, label=item.label, help_text=f"Default: {item.default}"
            )

    @property
    def thresholds(self) -> list[forms.BoundField]:
        return [self[item.name] for item in self.kind.thresholds]

    def clean(self) -> None:
        warn_at, full_at = self.cleaned_data.get("warn_at"), self.cleaned_data.get("full_at")
        if warn_at and full_at and warn_at > full_at:
            self.add_error("warn_at", "The warning cannot come after the critical alert.")

    def save(self) -> None:
        given = self.cleaned_data
        own = {item.name: given[item.name] for item in self.kind.thresholds if given[item.name] != item.default}
        labels = {name: str(self[name].label) for name in self.fields}
        before, after = ({label: values[name] for name, label in labels.items()} for values in (self.initial, given))
        audit.record("change", "rule", self.kind.label, before, after)
        Rule(kind=self.kind.name, enabled=given["enabled"], thresholds=own).save()


@require_http_methods(["GET", "POST"])
def rules(request: SignedInRequest) -> HttpResponse:
    require_admin(request)
    settings = settings_by_kind()
    rule_forms = [RuleForm(settings[name], request.POST if request.method == "POST" else None) for name in KINDS]
    if not all(form.is_valid() for form in rule_forms):
        return render(request, "alerts/rules.html", {"forms": rule_forms})
    with transaction.atomic():
        for form in rule_forms:
            form.save()
        ChangeCounter.bump(SETTINGS_TOPIC)
    messages.success(request, "The rules are saved.")
    return redirect("alert_rules")
