from typing import Any

from django import forms

from dashboard.reservation_requests.nodes import Choice
from dashboard.reservations.forms import MAX_HOST_LIST, RequestForm, TimeField
from fleet.actions.request import MAX_REASON


def _value(choice: Choice) -> str:
    return "/".join((str(choice.provider.pk), *choice.pool))


class AskForm(RequestForm):
    key = None  # type: ignore[assignment]
    gpus = forms.IntegerField(label="How many", min_value=1, max_value=100_000)
    kind = forms.ChoiceField(label="Which GPUs")
    starts_at = TimeField("From")
    ends_at = TimeField("Until", help_text="Your deadline. Jobs in the reservation are ended then.")
    project = forms.ChoiceField(label="For", required=False)
    reason = forms.CharField(max_length=MAX_REASON, help_text="Only operators read it.")

    def __init__(self, choices: list[Choice], data: Any = None) -> None:
        super().__init__(data)
        self.choices = {_value(choice): choice for choice in choices}
        projects = sorted({name for choice in choices for name in choice.projects})
        fields: dict[str, Any] = self.fields
        fields["kind"].choices = [(value, choice.label) for value, choice in self.choices.items()]
        self.has_projects = bool(projects)
        fields["project"].choices = [("", "Only me"), *((name, f"Everyone in {name}") for name in projects)]


class DecisionForm(RequestForm):
    key = reason = None  # type: ignore[assignment]
    nodes = forms.CharField(
        required=False, max_length=MAX_HOST_LIST, help_text="A host list. Leave it empty to have them chosen."
    )
    starts_at = TimeField("From", required=False)
    ends_at = TimeField("Until", required=False)
