"""Posting and removing, for pages and the API alike."""

from datetime import datetime
from typing import Any

from django import forms
from django.conf import settings
from django.db import transaction
from django.utils import timezone

from dashboard.announcements.models import MAX_LINKS, TOPIC, Announcement, HelpLink
from dashboard.editing import MergingForm
from fleet import audit
from fleet.models import ChangeCounter

LAST_YEAR = 2999


class AnnouncementForm(MergingForm, forms.ModelForm):  # type: ignore[type-arg]
    class Meta:
        model = Announcement
        fields = ("text", "url", "ends_at", "important", "on_walls")
        widgets = {"ends_at": forms.DateTimeInput({"type": "datetime-local"}, "%Y-%m-%dT%H:%M")}

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.fields["ends_at"].help_text = f"In {settings.TIME_ZONE}. Leave it empty to show it until you remove it."

    def clean_ends_at(self) -> datetime | None:
        ends_at: datetime | None = self.cleaned_data["ends_at"]
        if ends_at and ends_at.year > LAST_YEAR:
            raise forms.ValidationError("That is too far off. Leave it empty to show it until you remove it.")
        if ends_at and ends_at <= timezone.now():
            raise forms.ValidationError("That time has passed, so nobody would see it.")
        return ends_at


class HelpLinkForm(forms.ModelForm):  # type: ignore[type-arg]
    class Meta:
        model = HelpLink
        fields = ("label", "url", "on_walls")
        help_texts = {"label": "Such as Cluster guide.", "url": "It begins with https://, http:// or mailto:."}

    def clean(self) -> None:
        super().clean()
        if HelpLink.objects.count() >= MAX_LINKS:
            raise forms.ValidationError(f"There are {MAX_LINKS} links already. Remove one first.")
        if self.cleaned_data.get("label") in list(HelpLink.objects.values_list("label", flat=True)):
            self.add_error("label", "A link has this label already.")


def _described(row: Announcement | HelpLink) -> audit.Values:
    form = AnnouncementForm if isinstance(row, Announcement) else HelpLinkForm
    return audit.values_of(row, form.Meta.fields)


def _kind(row: Announcement | HelpLink) -> str:
    return "announcement" if isinstance(row, Announcement) else "help_link"


@transaction.atomic
def save(row: Announcement | HelpLink) -> None:
    with audit.changing(_kind(row), row, _described):
        row.save()
    ChangeCounter.bump(TOPIC)


@transaction.atomic
def remove(row: Announcement | HelpLink) -> None:
    with audit.changing(_kind(row), row, _described):
        type(row).objects.filter(pk=row.pk).delete()
    ChangeCounter.bump(TOPIC)
