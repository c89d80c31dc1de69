"""The fields of a project's settings. The API checks its bodies with them too."""

from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.urls import reverse

from dashboard.accounts.models import User
from dashboard.editing import MergingForm
from dashboard.projects.changes import Settings

MAX_LEADS, MAX_GROUPS = 50, 20
FOLLOW, NONE, BELOW = "providers", "none", "below"


def _printable(text: str) -> None:
    if not text.isprintable():
        raise ValidationError("This holds a character that cannot be shown.")


def _addressable(name: str) -> None:
    if {".", ".."} & set(name.split("/")):
        raise ValidationError("A browser cannot open a page with this name.")


def _text(label: str, longest: int, help_text: str = "", **attributes: str) -> forms.CharField:
    options = {"required": False, "validators": [_printable], "widget": forms.TextInput(attributes)}
    return forms.CharField(label=label, max_length=longest, help_text=help_text, **options)  # type: ignore[arg-type]


class Ticks(forms.MultipleChoiceField):
    """Names that are kept by leaving them ticked."""

    widget = forms.CheckboxSelectMultiple

    def valid_value(self, value: str) -> bool:
        return True


class SettingsForm(MergingForm, forms.Form):
    description = _text("Description", 255, "If this is empty, the provider's is shown.")
    cost_centre = _text("Cost centre", 64, "It goes on statements. The projects below inherit it.")
    place = forms.ChoiceField(
        label="Place in the tree",
        choices={FOLLOW: "As its providers have it", BELOW: "Below another project", NONE: "At the top"},
    )
    parent = _text("Parent", 255, list="project-names")
    leads = Ticks(label="Leads", required=False)
    new_leads = _text(
        "Add leads",
        2000,
        "Type a name and choose an account. Separate several user names with commas.",
        list="account-names",
    )
    lead_groups = forms.CharField(
        label="Sign-on groups whose members are leads",
        required=False,
        max_length=MAX_GROUPS * 256,
        widget=forms.Textarea({"rows": 2}),
        help_text="One on each line. They are read when a person signs in.",
    )

    def __init__(self, stored: Settings, data: Any = None) -> None:
        super().__init__(data, initial=initial_of(stored))
        ticks = self.fields["leads"]
        assert isinstance(ticks, Ticks)
        picker = {"hx-get": reverse("lead_choices"), "hx-trigger": "input delay:150ms", "hx-target": "#account-names"}
        self.fields["new_leads"].widget.attrs |= picker | {"hx-sync": "this:queue last"}
        ticks.choices = [(user.username, label_of(user)) for user in stored.leads]

    def clean_lead_groups(self) -> list[str]:
        groups = sorted({line.strip() for line in self.cleaned_data["lead_groups"].splitlines()} - {""})
        if len(groups) > MAX_GROUPS or any(len(group) > 255 for group in groups):
            raise ValidationError(f"A project has at most {MAX_GROUPS} groups, of at most 255 characters each.")
        if "*" in groups:
            raise ValidationError("Name the groups. Not everyone can be a lead.")
        _printable("".join(groups))
        return groups

    def clean(self) -> None:
        given = self.cleaned_data
        if given.get("place") == BELOW and given.get("parent") == "":
            self.add_error("parent", "Name the project that it goes below.")
        names = {name.strip() for name in (*given.get("leads", ()), *given.get("new_leads", "").split(","))} - {""}
        if len(names) > MAX_LEADS:
            return self.add_error("new_leads", f"A project has at most {MAX_LEADS} leads. Use a sign-on group.")
        given["users"] = list(User.objects.filter(is_active=True, username__in=filter(str.isprintable, names)))
        if unknown := sorted(names - {user.username for user in given["users"]}):
            self.add_error("new_leads", f"No active account has the user name {', '.join(map(repr, unknown))[:300]}.")
        return None

    def settings(self) -> Settings:
        given = self.cleaned_data
        parent = {FOLLOW: None, NONE: "", BELOW: given["parent"]}[given["place"]]
        return Settings(given["description"], given["cost_centre"], parent, given["users"], given["lead_groups"])


class NewProjectForm(SettingsForm):
    name = forms.CharField(
        max_length=255,
        validators=[_printable, _addressable],
        help_text="An account or namespace with this name, in any case, will belong to it.",
    )


def initial_of(stored: Settings) -> dict[str, Any]:
    return {
        "description": stored.description,
        "cost_centre": stored.cost_centre,
        "place": FOLLOW if stored.parent is None else BELOW if stored.parent else NONE,
        "parent": stored.parent or "",
        "leads": [user.username for user in stored.leads],
        "lead_groups": "\n".join(stored.lead_groups),
    }


def label_of(user: User) -> str:
    return f"{user.get_full_name()} ({user.username})" if user.get_full_name() else user.username
