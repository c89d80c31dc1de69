import uuid
from datetime import datetime
from typing import Any

from django import forms
from django.conf import settings
from django.utils import timezone
from django.utils.dateparse import parse_datetime

from fleet import reservations
from fleet.actions.request import MAX_REASON
from fleet.actions.targets import Refusal
from fleet.models import Node, Provider, Reservation
from fleet.providers.registry import kinds
from fleet.reservations import BadValue, Wanted

LEADS = {0: "At the start", 15: "15 minutes", 60: "1 hour", 240: "4 hours", 720: "12 hours", 1440: "1 day"}
LEADS |= {2880: "2 days", 4320: "3 days", 10_080: "1 week"}
MAX_HOST_LIST = 500_000  # characters


def wall_clock(moment: datetime) -> str:
    return (timezone.localtime(moment) if moment.tzinfo else moment).strftime("%Y-%m-%dT%H:%M")


def read_time(text: str) -> datetime | None:
    try:
        moment = parse_datetime(text.strip())
    except ValueError:
        return None
    return moment if moment and 2000 <= moment.year <= 2999 else None


class TimeField(forms.CharField):
    """A time on the site's clock. `reservations.exact_time` deals with its changes."""

    def __init__(self, label: str, **options: Any) -> None:
        super().__init__(label=label, max_length=40, widget=forms.TextInput({"type": "datetime-local"}), **options)

    def clean(self, value: Any) -> datetime | None:
        text = super().clean(value)
        if text and not read_time(text):
            raise forms.ValidationError("Give a date and a time, as in 2030-01-31 08:00.")
        return read_time(text)


class RequestForm(forms.Form):
    key = forms.UUIDField(widget=forms.HiddenInput, initial=uuid.uuid4)  # makes a double click one request
    reason = forms.CharField(max_length=MAX_REASON, required=False)

    def refuse(self, refusal: Refusal) -> None:
        field = refusal.field if isinstance(refusal, BadValue) else ""
        self.add_error(field if field in self.fields else None, str(refusal))

    @property
    def zone(self) -> str:
        return settings.TIME_ZONE

    def how(self) -> dict[str, Any]:
        return {"source": "web", "reason": self.cleaned_data["reason"], "key": str(self.cleaned_data["key"])}


class PlanForm(RequestForm):
    provider = forms.ChoiceField(required=False)
    nodes = forms.CharField(
        required=False,
        help_text="Names or a host list.",
        max_length=MAX_HOST_LIST,
        widget=forms.Textarea({"rows": 2, "placeholder": "gpu[01-04],gpu17", "spellcheck": "false"}),
    )
    racks = forms.MultipleChoiceField(required=False, widget=forms.CheckboxSelectMultiple)
    starts_at = TimeField("Start", required=False, help_text="Leave it empty to start now.")
    ends_at = TimeField("End")
    name = forms.CharField(max_length=64, widget=forms.TextInput({"placeholder": "firmware-update"}))
    maintenance = forms.TypedChoiceField(
        label="Purpose",
        choices=[("yes", "Maintenance"), ("no", "Keep the nodes for some people")],
        coerce=lambda value: value == "yes",
    )
    projects = forms.CharField(required=False, max_length=7000, help_text="Separated by commas.")
    users = forms.CharField(required=False, max_length=7000, help_text="With both, a job must match both.")
    cordon_minutes = forms.TypedChoiceField(
        label="Cordon ahead",
        required=False,
        choices=[("", "Do not cordon"), *((lead, words + " before" * bool(lead)) for lead, words in LEADS.items())],
        coerce=int,
        empty_value=None,
    )

    def __init__(self, data: Any = None, initial: dict[str, Any] | None = None) -> None:
        super().__init__(data, initial=initial)
        nodes = Node.objects.current().filter(provider__archived_at=None, provider__kind__in=kinds())
        providers = Provider.objects.filter(pk__in=nodes.values("provider")).in_bulk()
        places = nodes.values_list("provider", "name", "reported_rack")
        self.rack_names = sorted({providers[pk].rack_of(*place) for pk, *place in places if pk in providers} - {""})
        self.provider_names = sorted(item.name for item in providers.values())
        fields: dict[str, Any] = self.fields
        fields["racks"].choices = [(name, name) for name in self.rack_names]
        fields["provider"].choices = [
            ("", "The one that has these nodes"),
            *((name, name) for name in self.provider_names),
        ]
        fields["reason"].help_text = "Everyone can read the name and the reason of maintenance."
        without = sorted(item.name for item in providers.values() if not reservations.has_reservations(item))
        fields[
            "cordon_minutes"
        ].help_text = (
            f"For {reservations.few(without)}, where there are no reservations. A cordoned node takes no new jobs."
        )
        self.can_cordon = bool(without)

    def wanted(self) -> Wanted:
        given = self.cleaned_data
        provider, nodes = reservations.find_nodes([given["nodes"]], given["racks"], given["provider"])
        people: list[list[str]] = [
            [] if given["maintenance"] else given[name].replace(",", " ").split() for name in ("users", "projects")
        ]
        times = given["starts_at"], given["ends_at"]
        return Wanted(
            provider, given["name"], nodes, *times, given["maintenance"], people[0], people[1], given["cordon_minutes"]
        )


class CancelForm(RequestForm):
    attempt = forms.CharField(widget=forms.HiddenInput, max_length=64)

    def __init__(self, row: Reservation, data: Any = None, initial: dict[str, Any] | None = None) -> None:
        super().__init__(data, initial=initial)
        self.row = row
        self.fields["attempt"].initial = reservations.times_seen(row)
        self.fields["reason"].help_text = "Optional, for the audit log."

    def how(self) -> dict[str, Any]:
        return super().how() | {"attempt": self.cleaned_data["attempt"]}


class MoveForm(CancelForm):
    starts_at = TimeField("Start", required=False)
    ends_at = TimeField("End")

    def __init__(self, row: Reservation, data: Any = None, initial: dict[str, Any] | None = None) -> None:
        super().__init__(row, data, initial)
        self.fields["starts_at"].initial = wall_clock(row.starts_at)
        self.fields["ends_at"].initial = row.ends_at and wall_clock(row.ends_at)
        if row.has_begun:
            self.fields["starts_at"].widget.attrs["readonly"] = True
            self.fields["starts_at"].help_text = "It has begun, so only its end can move."

    def times(self) -> tuple[datetime | None, datetime | None]:
        """None for one that was left as it is, since the form drops its seconds."""
        start, end = (
            None if moment is None or wall_clock(moment) == self.fields[name].initial else moment
            for name, moment in ((name, self.cleaned_data[name]) for name in ("starts_at", "ends_at"))
        )
        return start, end
