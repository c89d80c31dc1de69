"""The ways to name people. The pages, the API and the commands all fill in these forms."""

import re
from typing import Any

from django import forms
from django.db.models import QuerySet

from dashboard.accounts.linking import owners_at, seen_at
from dashboard.people.models import AddressPattern
from dashboard.people.onboarding import files
from dashboard.people.onboarding.plans import Options
from dashboard.people.onboarding.rosters import Entry, Roster, of_provider, pattern_of, why_no_pattern
from fleet.actions.targets import Invalid
from fleet.models import Provider
from jobs.usage.people import Person, everyone

MOST_LEFT_OUT = 200


def providers_with_users() -> QuerySet[Provider]:
    return Provider.objects.filter(archived_at=None, feeds__name="jobs").defer("facts")


class RosterForm(forms.Form):
    """A valid one has a `roster` and `options`."""

    invite = forms.BooleanField(
        required=False,
        label="Invite them to sign in",
        help_text="Without an invitation, they still get the alerts and reclaim warnings about their jobs.",
    )
    namesakes = forms.BooleanField(
        required=False,
        label="Link namesakes",
        help_text="An existing account with the same user name is the same person, even if no address shows that.",
    )
    roster: Roster

    @property
    def options(self) -> Options:
        return Options(self.cleaned_data["invite"], self.cleaned_data["namesakes"])

    def require_valid(self) -> None:
        if not self.is_valid():
            problems = ((name, " ".join(map(str, errors))) for name, errors in self.errors.items())
            raise Invalid(" ".join(f"{name}: {text}" if name in self.fields else text for name, text in problems))


def _provider_field(**options: Any) -> forms.Field:
    unknown = {"invalid_choice": "No provider of this name lists jobs."}
    return forms.ModelChoiceField(providers_with_users(), to_field_name="name", error_messages=unknown, **options)


class ProviderUsersForm(RosterForm):
    provider = _provider_field(widget=forms.HiddenInput)
    pattern = forms.CharField(
        required=False,
        max_length=200,
        label="Pattern of their e-mail addresses",
        help_text="{name} stands for the user name. With no pattern, they get no address and so no mail.",
        widget=forms.TextInput({"placeholder": "{name}@uni.example"}),
    )
    left_out = forms.CharField(
        required=False,
        max_length=5000,
        label="Names to leave out",
        help_text="For services. Put commas between names, and * for any text, as in svc-*.",
    )
    owners_only = forms.BooleanField(required=False, label="Only those who have had a job")
    automatic = forms.BooleanField(
        required=False,
        label="Link later owners by this pattern too",
        help_text="Each gets an account soon after their first job, and no invitation.",
    )

    field_order = ["provider", "pattern", "left_out", "owners_only", "automatic"]

    @staticmethod
    def stored_for(provider: Provider) -> dict[str, Any]:
        kept = pattern_of(provider)
        values = {"pattern": kept.pattern, "left_out": ", ".join(kept.left_out), "automatic": kept.automatic}
        return {"provider": provider.name, **values}

    def clean_pattern(self) -> str:
        pattern: str = self.cleaned_data["pattern"]
        if pattern and (why := why_no_pattern(pattern)):
            raise forms.ValidationError(why)
        return pattern

    def clean_left_out(self) -> list[str]:
        names = list(dict.fromkeys(filter(None, map(str.strip, re.split(r"[,\n]", self.cleaned_data["left_out"])))))
        if len(names) > MOST_LEFT_OUT:
            raise forms.ValidationError(f"Give at most {MOST_LEFT_OUT} names. A * covers many.")
        return names

    def clean(self) -> None:
        given = self.cleaned_data
        if given.get("automatic") and given.get("pattern") == "":
            self.add_error("pattern", "Later owners can be linked only by a pattern.")
        if not self.errors:
            pattern = AddressPattern(**{name: given[name] for name in ("provider", "pattern", "left_out", "automatic")})
            self.roster = of_provider(pattern, (owners_at if given["owners_only"] else seen_at)(pattern.provider))


class OwnerForm(RosterForm):
    """For one person, on their page. What is wrong with the address or the account shows in the preview."""

    key = forms.CharField(strip=False, widget=forms.HiddenInput)
    email = forms.CharField(required=False, label="E-mail address", widget=forms.EmailInput)
    account = forms.CharField(required=False, label="Account, new or existing")

    def clean_key(self) -> Person:
        if person := everyone().find(self.cleaned_data["key"]):
            return person
        raise forms.ValidationError("There is no such person.")

    def clean(self) -> None:
        if not self.errors:
            given, providers = self.cleaned_data, Provider.objects.defer("facts").in_bulk()
            typed = {"email": given["email"], "account": given["account"]}
            self.roster = Roster([Entry(providers[pk], name, **typed) for pk, name in given["key"].names])


class FileForm(RosterForm):
    """Its file comes as an upload, or as the text that a preview carries on."""

    file = forms.FileField(
        required=False, label="CSV file", widget=forms.FileInput({"accept": ".csv,.tsv,.txt", "required": True})
    )
    text = forms.CharField(required=False, strip=False, widget=forms.HiddenInput)
    provider = _provider_field(required=False, empty_label="As the file says", label="Provider, where a row names none")

    field_order = ["file", "text", "provider"]

    def clean(self) -> None:
        if self.errors:
            return
        given = self.cleaned_data
        try:
            if given["file"]:
                given["text"] = files.decode(given["file"].read(files.MAX_BYTES + 1))
            if not given["text"].strip():
                raise Invalid("There is no file, or it is empty.")
            self.roster = files.read(given["text"], list(providers_with_users()), given["provider"])
        except Invalid as problem:
            self.add_error(None, str(problem))
