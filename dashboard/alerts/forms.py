from typing import Any

from django import forms
from django.conf import settings

from dashboard.alerts.kinds import TOPICS, Kind
from dashboard.alerts.models import (
    Destination,
    Rule,
    RuleSettings,
)
from dashboard.alerts.transports import SERVICES, BadAddress, service_of
from dashboard.editing import MergingForm
from dashboard.forms import ExtendForm
from fleet import audit, encryption
from fleet.actions.request import MAX_REASON

MOST_DESTINATIONS = 50


class AskForm(forms.Form):
    attempt = forms.CharField(widget=forms.HiddenInput, required=False, strip=False)
    amount = ExtendForm.base_fields["amount"]
    unit = ExtendForm.base_fields["unit"]
    reason = forms.CharField(max_length=MAX_REASON, label="Why you need it")


class WatchForm(forms.Form):
    gpus = forms.IntegerField(min_value=1, max_value=100_000, initial=1, label="How many")
    model = forms.CharField(max_length=255, widget=forms.Select)
    one_node = forms.BooleanField(required=False, label="On one node")


class TopicsForm(MergingForm, forms.Form):
    topic = forms.Field(required=False, widget=forms.CheckboxSelectMultiple, label="What you hear of")


class RuleForm(MergingForm, forms.Form):
    enabled = forms.BooleanField(required=False)

    def __init__(self, rule: RuleSettings, data: Any) -> None:
        super().__init__(data, prefix=rule.kind.name, initial={"enabled": rule.enabled, **rule.values})
        self.kind: Kind = rule.kind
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


class DestinationForm(MergingForm, forms.ModelForm):  # type: ignore[type-arg]
    address = forms.CharField(
        widget=forms.PasswordInput({"autocomplete": "new-password"}),
        help_text="An e-mail address, a service's own webhook address, or an Apprise address such as "
        f"jsons://HOST/PATH. It is stored encrypted and never shown. Services: {', '.join(SERVICES)}.",
    )
    topics = forms.MultipleChoiceField(
        choices=[(name, topic.label) for name, topic in TOPICS.items()],
        widget=forms.CheckboxSelectMultiple,
        required=False,
    )

    class Meta:
        model = Destination
        fields = ["name", "topics", "names", "enabled"]
        labels = {"enabled": "Switched on", "names": "Names of people, projects and jobs"}

    def __init__(self, data: Any, instance: Destination) -> None:
        super().__init__(data, instance=instance)
        self.fields["names"].required = False  # a post without it leaves the choice as it is
        self.fields["names"].help_text = (
            f"The privacy setting is {'on' if settings.PRIVATE_JOBS else 'off'}. "
            "Without names, a message says what happened and where, and links to the details."
        )
        if instance.pk:
            self.fields["address"].required = False
            hint = "Enter it again" if instance.needs_address else "Leave empty to keep it"
            self.fields["address"].widget.attrs["placeholder"] = hint

    def clean_address(self) -> str:
        if address := self.cleaned_data["address"]:
            try:
                self.instance.service = service_of(address)
            except BadAddress as error:
                raise forms.ValidationError(str(error)) from None
            self.instance.secret = encryption.encrypt({"address": address})
            self.instance.error = ""
        return ""

    def clean(self) -> None:
        super().clean()
        if not self.instance.pk and Destination.objects.count() >= MOST_DESTINATIONS:
            self.add_error("name", f"There can be at most {MOST_DESTINATIONS} destinations.")
