import unicodedata
from typing import NamedTuple
from urllib.parse import unquote

from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.db import models
from django.utils import timezone

from fleet.cache import shared
from fleet.providers.utils.text import web_address

TOPIC = "announcements"
MAX_TEXT, MAX_LINKS = 240, 8  # what a wall has room for


def validate_line(text: str) -> None:
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise ValidationError("Write it on one line, with no control characters.")


def validate_address(address: str) -> None:
    if address.startswith("mailto:"):
        validate_email(unquote(address.removeprefix("mailto:").partition("?")[0]))
    elif web_address(address) != address:
        raise ValidationError("Give an address that begins with https://, http:// or mailto:, with no spaces.")


class Announcement(models.Model):
    """There is one at most."""

    id = models.SmallIntegerField(primary_key=True, default=1, editable=False)
    text = models.CharField(max_length=MAX_TEXT, validators=[validate_line], help_text="Plain text, on one line.")
    url = models.CharField(
        "link", max_length=500, blank=True, validators=[validate_line, validate_address], help_text="For the details."
    )
    ends_at = models.DateTimeField("show until", null=True, blank=True)
    important = models.BooleanField("show it as a warning", default=False)
    on_walls = models.BooleanField("show it on wall displays too", default=True)

    def __str__(self) -> str:
        return self.text

    @property
    def has_ended(self) -> bool:
        return self.ends_at is not None and self.ends_at <= timezone.now()


class HelpLink(models.Model):
    label = models.CharField(max_length=40, validators=[validate_line])
    url = models.CharField("address", max_length=500, validators=[validate_line, validate_address])
    on_walls = models.BooleanField("show it on wall displays too", default=False)

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return self.label


class Posted(NamedTuple):
    announcement: Announcement | None
    links: list[HelpLink]

    def for_walls(self) -> "Posted":
        shown = self.announcement if self.announcement and self.announcement.on_walls else None
        return Posted(shown, [link for link in self.links if link.on_walls])


@shared(TOPIC)
def _stored() -> Posted:
    return Posted(Announcement.objects.first(), list(HelpLink.objects.all()))


def posted() -> Posted:
    found = _stored()
    return found._replace(announcement=None) if found.announcement and found.announcement.has_ended else found
