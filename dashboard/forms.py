"""The forms that confirm an action, and the forms that add, edit, rename and delete a provider."""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from django import forms

from dashboard.editing import MergingForm
from dashboard.pagination import whole_number
from fleet import config
from fleet.actions.request import MAX_REASON
from fleet.actions.targets import Verb
from fleet.models import Provider
from fleet.providers.base import COMMON_SETTINGS, Adapter, Param
from fleet.providers.settings import Setting, SettingsError, target_lines
from jobs.actions import MAX_EXTENSION


class ConfirmForm(forms.Form):
    """Asks for a reason, and for the parameters that the provider needs."""

    key = forms.UUIDField(widget=forms.HiddenInput, initial=uuid.uuid4)  # makes a double click one request
    source = forms.ChoiceField(choices=[("web", "web"), ("admin", "admin")], widget=forms.HiddenInput)
    reason = forms.CharField(max_length=MAX_REASON, required=False)

    def __init__(self, verb: Verb, params: Sequence[Param], data: Any = None, **initial: Any) -> None:
        super().__init__(data, initial=initial)
        self.fields["reason"].required = verb.needs_reason
        self.params_by_field = {f"param_{param.name}": param for param in params}
        self.fields.update({name: _param_field(param) for name, param in self.params_by_field.items()})

    @property
    def param_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in self.params_by_field]

    def params(self) -> dict[str, Any]:
        values = {param.name: self.cleaned_data[name] for name, param in self.params_by_field.items()}
        return {name: value for name, value in values.items() if value not in (None, "")}

    def params_for(self, pk: int) -> dict[str, Any]:
        """For one of the selected targets."""
        return self.params()


def _param_field(param: Param) -> forms.Field:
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


class MinutesForm(ConfirmForm):
    amount = forms.DecimalField(min_value=0, max_value=MAX_EXTENSION, initial=1)
    unit = forms.TypedChoiceField(
        choices=[(1, "minutes"), (60, "hours"), (1440, "days")],
        coerce=int,
        initial=60,
        widget=forms.Select({"aria-label": "Unit"}),
    )

    def params(self) -> dict[str, Any]:
        return {"minutes": round(self.cleaned_data["amount"] * self.cleaned_data["unit"])}


class ExtendForm(MinutesForm):
    override = forms.BooleanField(required=False)

    def params(self) -> dict[str, Any]:
        return super().params() | ({"override": True} if self.cleaned_data["override"] else {})


class ShortenForm(MinutesForm):
    """Each job's request names the limit that the dialog showed, so two open dialogs cannot both take time off."""

    def params_for(self, pk: int) -> dict[str, Any]:
        shown = whole_number(self.data.get(f"from_limit_{pk}", ""))
        return self.params() | ({"from_limit": shown} if shown else {})


def amount_and_unit(minutes: int) -> dict[str, Any]:
    """Initial values for a `MinutesForm`."""
    unit = 1 if minutes % 60 else 60
    return {"amount": minutes // unit, "unit": unit}


def form_class(verb: Verb) -> type[ConfirmForm]:
    return {"extend": ExtendForm, "shorten": ShortenForm}.get(verb.name, ConfirmForm)


class RenameForm(MergingForm, forms.Form):
    name = forms.CharField(label="New name", widget=forms.TextInput({"autocomplete": "off", "autofocus": True}))


class DeleteForm(forms.Form):
    name = forms.CharField(widget=forms.TextInput({"autocomplete": "off"}))

    def __init__(self, provider: Provider, data: Any = None) -> None:
        super().__init__(data)
        self.expected = provider.name
        self.fields["name"].label = f"Type {provider.name} to confirm"

    def clean_name(self) -> str:
        if self.cleaned_data["name"] != self.expected:
            raise forms.ValidationError("That is not its name, so nothing was deleted.")
        return self.expected


class SecretLines(forms.Textarea):
    def format_value(self, value: Any) -> None:
        """Like a password field, it never shows what was sent."""


class ProviderForm(MergingForm, forms.Form):
    """Built from an adapter's settings. The values are validated in one place, `fleet.config`."""

    name = forms.CharField(help_text="A short name for this connection, such as hpc.")

    def __init__(self, adapter: type[Adapter], provider: Provider | None, data: Any = None) -> None:
        super().__init__(data, initial={"name": provider.name, **provider.settings} if provider else {})
        self.adapter = adapter
        self.provider = provider
        self.secrets = config.stored_secrets(provider) if provider else {}
        self.editable = [setting for setting in adapter.all_settings() if not setting.server_only]
        self.fields["name"].disabled = provider is not None
        for setting in self.editable:
            self.fields[setting.name] = self._field(setting)
            if setting.type == "targets":
                self.initial[setting.name] = "\n".join(target_lines(self.initial.get(setting.name, ())))
            if setting.name in self.secrets and not setting.required:
                label = f"Forget the stored {setting.label.lower()}"
                self.fields[f"forget_{setting.name}"] = forms.BooleanField(label=label, required=False)
        self.unreadable = provider is not None and provider.needs_credentials
        if self.unreadable and not any(item.type == "secret" and item.required for item in self.editable):
            self.fields["no_credentials"] = forms.BooleanField(label="It needs no credentials now", required=False)
        self.values: dict[str, Any] = {}
        self.name_is_archived = False  # then it can only be restored

    def insists_on(self, field: forms.BoundField) -> bool:
        """A secret that was typed for one address must not go to another."""
        typed = any(setting.type == "secret" and self.data.get(setting.name) for setting in self.editable)
        return typed and any(item.name == field.name and item.type in ("url", "targets") for item in self.editable)

    def main_fields(self) -> list[forms.BoundField]:
        folded = {field.name for field in self.folded_fields()}
        return [field for field in self if field.name not in folded]

    def folded_fields(self) -> list[forms.BoundField]:
        return [self[setting.name] for setting in self.editable if setting.advanced or setting in COMMON_SETTINGS]

    def server_settings(self) -> dict[str, Any]:
        stored = self.provider.settings if self.provider else {}
        return {
            item.name: stored[item.name]
            for item in self.adapter.all_settings()
            if item.server_only and item.name in stored
        }

    def _field(self, setting: Setting) -> forms.Field:
        options: dict[str, Any] = {"label": setting.label, "help_text": setting.help, "required": False}
        if setting.type == "flag":
            return forms.BooleanField(**options)
        default = self.adapter.default_interval if setting.name == "interval" else setting.default
        hint = setting.example if default is None else default
        if setting.name in self.secrets:
            hint = "Stored. Leave empty to keep it."
        attributes = {"placeholder": hint, "autocomplete": "new-password" if setting.type == "secret" else "off"}
        lines = {**attributes, "rows": 3, "spellcheck": "false"}
        widgets = {
            "secret": SecretLines(lines) if setting.headers else forms.PasswordInput(attributes),
            "pem": forms.Textarea(lines),
            "targets": forms.Textarea(lines),
            "racks": forms.Textarea(lines),
        }
        return forms.CharField(widget=widgets.get(setting.type, forms.TextInput(attributes)), **options)

    def clean(self) -> dict[str, Any]:
        if self.errors:
            return self.cleaned_data
        entered = {setting.name: self.cleaned_data[setting.name] for setting in self.editable}
        given = {key: value for key, value in entered.items() if value not in ("", False)}
        name = self.cleaned_data["name"]
        try:
            namesake = None if self.provider else Provider.objects.filter(name=name).first()
            self.name_is_archived = bool(namesake and namesake.archived_at and namesake.kind == self.adapter.kind)
            if namesake and not self.name_is_archived:
                raise SettingsError({"name": config.NAME_TAKEN})
            kept = {**self.server_settings(), **self._secrets_to_keep(given)}
            self.values = config.validate(name, self.adapter, given, Path(), kept)
            if self.unreadable and not any(item.type == "secret" and item.name in given for item in self.editable):
                self._require_consent_to_drop_secrets()
        except SettingsError as error:
            for key, problem in error.problems.items():
                self.add_error(key if key in self.fields else None, problem)
        return self.cleaned_data

    def _require_consent_to_drop_secrets(self) -> None:
        """Saving drops the stored credentials, which could still be read if their key is found."""
        if not self.cleaned_data.get("no_credentials"):
            raise SettingsError({"no_credentials": "Enter its credentials again, or tick this to do without them."})

    def _secrets_to_keep(self, given: dict[str, Any]) -> dict[str, Any]:
        forgotten = {key for key in self.secrets if self.cleaned_data.get(f"forget_{key}")}
        kept = {key: value for key, value in self.secrets.items() if key not in given and key not in forgotten}
        addresses = [setting for setting in self.editable if setting.type in ("url", "targets")]
        if all(self._known_address(setting, given.get(setting.name, "")) for setting in addresses):
            return kept
        if kept and any(setting.name in given for setting in addresses):
            raise SettingsError(dict.fromkeys(kept, "Enter it again: a stored secret is never sent to a new address."))
        return {}

    def _known_address(self, setting: Setting, text: str) -> bool:
        stored: str = self.initial.get(setting.name, "")
        if setting.type == "url":
            return text.rstrip("/") == stored
        return _first_words(text) <= _first_words(stored)


def _first_words(text: str) -> set[str]:
    return {line.split()[0] for line in text.splitlines() if line.strip()}
