from decimal import Decimal
from typing import Any

from django import forms

from dashboard.alerts.kinds import WEEK
from dashboard.editing import MergingForm
from dashboard.reclaim.models import Mode, Policy
from fleet import audit
from fleet.models import Provider

MOST_POLICIES = 200
FIRST = ("warn_after", "warn_again_after", "stop_after")
LATER = tuple(f"later_{name}" for name in FIRST)
EXEMPT = ("exempt_owners", "exempt_projects", "exempt_partitions", "exempt_qos")


class Minutes(forms.DecimalField):
    """Typed in minutes, and stored in seconds."""

    def __init__(self, label: str, **options: Any) -> None:
        super().__init__(min_value=Decimal("0.1"), max_value=4 * WEEK, label=label, **options)

    def prepare_value(self, value: Any) -> Any:
        return f"{value / 60:g}" if isinstance(value, int) else value

    def clean(self, value: Any) -> int | None:
        minutes = super().clean(value)
        return None if minutes is None else round(minutes * 60)


class NameList(forms.CharField):
    """Typed with commas between the names, and stored as a list."""

    def __init__(self, label: str) -> None:
        super().__init__(max_length=5000, required=False, label=label)

    def prepare_value(self, value: Any) -> Any:
        return ", ".join(value) if isinstance(value, list) else value

    def clean(self, value: Any) -> list[str]:
        return list(dict.fromkeys(filter(None, map(str.strip, super().clean(value).split(",")))))


class PolicyForm(MergingForm, forms.ModelForm):  # type: ignore[type-arg]
    """A policy's scope is fixed, and a new one cannot enforce: so no job comes under a stop without a trial."""

    warn_after = Minutes("Warn after")
    warn_again_after = Minutes("Warn again after")
    stop_after = Minutes("Stop after")
    later_warn_after = Minutes("Warn after")
    later_warn_again_after = Minutes("Warn again after")
    later_stop_after = Minutes("Stop after")
    snooze = Minutes('"Still need it" keeps a job for (minutes)')
    stops_per_hour = forms.IntegerField(min_value=1, max_value=1000, label="Most stops in an hour")
    exempt_owners = NameList("Owners")
    exempt_projects = NameList("Projects")
    exempt_partitions = NameList("Partitions")
    exempt_qos = NameList("QOS")
    exempt_limit = Minutes("Also exempt jobs with a time limit of at most (minutes)", required=False)

    class Meta:
        model = Policy
        fields = ["provider", "project", "mode", *FIRST, *LATER, "snooze", "stops_per_hour", *EXEMPT, "exempt_limit"]

    def __init__(self, data: Any, instance: Policy) -> None:
        super().__init__(data, instance=instance)
        if instance.pk:
            del self.fields["provider"], self.fields["project"]
            return
        providers = Provider.objects.filter(archived_at=None, feeds__name="jobs")
        self.fields["provider"] = forms.ModelChoiceField(providers, empty_label="Any provider", required=False)
        self.fields["project"].widget.attrs["placeholder"] = "Any project"
        self.fields["mode"] = forms.ChoiceField(
            choices=[choice for choice in Mode.choices if choice[0] != Mode.ENFORCE],
            help_text="A new policy starts as a trial. Edit it to enforce it, once you have seen what it would stop.",
        )

    def clean(self) -> None:
        given = self.cleaned_data
        for names in (FIRST, LATER):
            first, second, stop = (given.get(name) for name in names)
            if first and second and stop and not first < second < stop:
                self.add_error(names[2], "Each step must come later than the one before.")
        if self.instance.pk or self.errors:
            return
        if not (given["provider"] or given["project"]):
            self.add_error("provider", "Choose a provider, name a project, or both.")
        elif Policy.objects.filter(provider=given["provider"], project__iexact=given["project"]).exists():
            self.add_error("provider", "There is a policy for these jobs already.")
        elif Policy.objects.count() >= MOST_POLICIES:
            self.add_error("provider", f"There can be at most {MOST_POLICIES} policies.")

    @property
    def groups(self) -> dict[str, list[forms.BoundField]]:
        groups = {"first": FIRST, "later": LATER, "exempt": EXEMPT}
        return {group: [self[name] for name in names] for group, names in groups.items()}


def audit_values(policy: Policy) -> audit.Values:
    """For the audit log, with times in minutes as they are typed."""
    values = {name: getattr(policy, name) for name in PolicyForm.Meta.fields}
    times = [name for name, field in PolicyForm.base_fields.items() if isinstance(field, Minutes)]
    return values | {name: f"{values[name] / 60:g} min" for name in times if values[name]}
