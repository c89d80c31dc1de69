from typing import Any

from django import forms
from django.conf import settings
from django.contrib.auth.forms import UserCreationForm
from django.contrib.auth.password_validation import validate_password

from dashboard.accounts.linking import MAX_NAME, Prospect, why_taken
from dashboard.accounts.models import MAX_TOKEN_DAYS, TOKEN_PREFIX_PATTERN, User, new_token_prefix
from dashboard.editing import MergingForm
from fleet.models import Provider


class FirstAdminForm(UserCreationForm):  # type: ignore[type-arg]
    class Meta:
        model = User
        fields = ["username"]
        help_texts = {"username": ""}


class TokenForm(forms.Form):
    # The token's public start is chosen with the form, so that a form which is sent again can be recognised.
    starts_with = forms.RegexField(
        TOKEN_PREFIX_PATTERN,
        required=False,
        initial=new_token_prefix,
        widget=forms.HiddenInput,
        error_messages={"invalid": "This form is damaged. Open the page afresh."},
    )
    name = forms.CharField(max_length=80, label="What it is for")
    days = forms.IntegerField(
        min_value=1, max_value=MAX_TOKEN_DAYS, required=False, initial=90, label="Days valid (empty: no expiry)"
    )
    report_only = forms.BooleanField(required=False, label="Only for reporting training progress")


class PersonForm(MergingForm, forms.ModelForm):  # type: ignore[type-arg]
    new_password = forms.CharField(
        required=False, strip=False, max_length=500, widget=forms.PasswordInput({"autocomplete": "new-password"})
    )
    forget_sso = forms.BooleanField(
        required=False,
        label="Forget their identity",
        help_text="The next person to sign in with this user name gets the account. For a changed issuer or id.",
    )

    class Meta:
        model = User
        fields = ["username", "first_name", "last_name", "email", "role", "uses_sso"]
        labels = {"username": "User name", "email": "E-mail address"}
        help_texts = {
            "username": "",
            "email": "Where notices about their jobs go.",
            "uses_sso": "They then have no password here, and their groups set the role at each sign-in.",
        }

    field_order = [*Meta.fields, "forget_sso", "new_password"]

    def __init__(self, *args: Any, by: User, **options: Any) -> None:
        super().__init__(*args, **options)
        person = self.instance
        if person.pk:
            self.fields["username"].disabled = True  # it decides which jobs are theirs, and the audit trail holds it
        keeps = "Leave it empty to keep the present one." if person.pk else "With none, they can use only API tokens."
        self.fields["new_password"].help_text = keeps
        if not (settings.OIDC or person.uses_sso):
            del self.fields["uses_sso"]
        if not person.sso_subject:
            del self.fields["forget_sso"]
        if person == by:  # so that there is always an admin who can sign in
            self.fields["role"].help_text = "Another admin can change yours."
            for name in self.fields.keys() & {"role", "uses_sso"}:
                self.fields[name].disabled = True

    def clean_username(self) -> str:
        name: str = self.cleaned_data["username"]
        if not self.instance.pk and User.objects.filter(username__iexact=name).exists():
            raise forms.ValidationError("Someone has that name already.")
        return name

    def clean_new_password(self) -> str:
        password: str = self.cleaned_data["new_password"]
        if password and self.cleaned_data.get("uses_sso"):
            raise forms.ValidationError("Someone who uses single sign-on has no password here.")
        if password:
            validate_password(password, self.instance)
        return password

    def save(self, commit: bool = True) -> User:
        person: User = self.instance
        if self.cleaned_data["new_password"] or not person.pk:
            person.set_password(self.cleaned_data["new_password"] or None)
        if self.cleaned_data.get("forget_sso"):
            person.sso_subject = None
            person.end_sessions()
        super().save(commit)
        return person


class LinkForm(forms.Form):
    """A valid one has a `prospect`. So has one that is refused only because its name was never seen."""

    provider = forms.ModelChoiceField(Provider.objects.filter(archived_at=None), empty_label=None)
    name = forms.CharField(
        max_length=MAX_NAME, label="Their name there", widget=forms.TextInput({"list": "seen-names"})
    )
    prospect: Prospect | None = None

    def clean(self) -> None:
        if self.errors:
            return
        provider, name = self.cleaned_data["provider"], self.cleaned_data["name"]
        if taken := why_taken(provider, name):
            self.add_error("name", taken)
            return
        self.prospect = Prospect.of(provider, name)
        if not self.prospect.seen and self.data.get("unseen") != name:
            self.add_error(None, self.prospect.doubt)
