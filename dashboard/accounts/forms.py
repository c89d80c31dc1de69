from django import forms
from django.contrib.auth.forms import UserCreationForm

from dashboard.accounts.models import MAX_TOKEN_DAYS, User


class FirstAdminForm(UserCreationForm):  # type: ignore[type-arg]
    class Meta:
        model = User
        fields = ["username"]
        help_texts = {"username": ""}


class TokenForm(forms.Form):
    name = forms.CharField(max_length=80, label="What it is for")
    days = forms.IntegerField(
        min_value=1, max_value=MAX_TOKEN_DAYS, required=False, initial=90, label="Days valid (empty: no expiry)"
    )
    report_only = forms.BooleanField(required=False, label="Only for reporting training progress")
