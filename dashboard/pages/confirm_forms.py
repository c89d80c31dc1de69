"""What a confirmation asks for: a reason, and the values that its verb or its provider needs."""

import uuid
from collections.abc import Sequence
from typing import Any

from django import forms

from fleet.actions.request import MAX_REASON
from fleet.actions.targets import Verb
from fleet.providers.base import Param
from jobs.actions import MAX_EXTENSION


class ConfirmForm(forms.Form):
    key = forms.UUIDField(widget=forms.HiddenInput, initial=uuid.uuid4)  # makes a double click one request
    source = forms.ChoiceField(choices=[("web", "web"), ("admin", "admin")], widget=forms.HiddenInput)
    reason = forms.CharField(max_length=MAX_REASON, required=False)

    def __init__(self, verb: Verb, asked: Sequence[Param], data: Any = None, **initial: Any) -> None:
        super().__init__(data, initial=initial)
        self.fields["reason"].required = verb.needs_reason
        self.asked = {f"param_{param.name}": param for param in asked}
        self.fields.update({name: _field(param) for name, param in self.asked.items()})

    @property
    def asked_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in self.asked]

    def params(self) -> dict[str, Any]:
        values = {param.name: self.cleaned_data[name] for name, param in self.asked.items()}
        return {name: value for name, value in values.items() if value not in (None, "")}


def _field(param: Param) -> forms.Field:
    shared: dict[str, Any] = {"label": param.label, "help_text": param.help, "initial": param.initial}
    if param.type == "integer":
        return forms.IntegerField(min_value=param.minimum, max_value=param.maximum, required=param.required, **shared)
    if param.type == "flag":
        return forms.BooleanField(required=False, **shared)
    if param.type == "choice":
        # With nothing chosen beforehand, a hasty click cannot take whatever comes first.
        blank = [("", "Choose…")] if param.initial is None and (len(param.choices) > 1 or not param.required) else []
        return forms.ChoiceField(choices=[*blank, *param.choices], required=param.required, **shared)
    shared["help_text"] = param.help or f"Type {param.expected} to confirm."
    return forms.CharField(widget=forms.TextInput({"autocomplete": "off"}), **shared)


class ExtendForm(ConfirmForm):
    amount = forms.DecimalField(min_value=0, max_value=MAX_EXTENSION, initial=1)
    unit = forms.TypedChoiceField(
        choices=[(1, "minutes"), (60, "hours"), (1440, "days")],
        coerce=int,
        initial=60,
        widget=forms.Select({"aria-label": "Unit"}),
    )
    override = forms.BooleanField(required=False)

    def params(self) -> dict[str, Any]:
        minutes = round(self.cleaned_data["amount"] * self.cleaned_data["unit"])
        return {"minutes": minutes, "override": True} if self.cleaned_data["override"] else {"minutes": minutes}


def form_class(verb: Verb) -> type[ConfirmForm]:
    return ExtendForm if verb.name == "extend" else ConfirmForm
