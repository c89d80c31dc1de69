"""Times in the text of an alert. A message gives them in the site's zone; a page finds them again for the viewer's."""

import re
from datetime import datetime

from django.utils import timezone

_FORMAT = "%d %b %Y, %H:%M"
WRITTEN = re.compile(r"(\d\d [A-Z][a-z]{2} 2\d{3}, \d\d:\d\d (?:[A-Za-z]+|[+-]\d+))")


def clock(moment: datetime) -> str:
    return timezone.localtime(moment).strftime(f"{_FORMAT} %Z")


def read_clock(words: str) -> datetime | None:
    """None unless `clock` would write just this, so a time from when the site had another zone is not misread."""
    try:
        local = datetime.strptime(words.rpartition(" ")[0], _FORMAT).replace(tzinfo=timezone.get_current_timezone())
    except ValueError:
        return None
    readings = (local.replace(fold=fold) for fold in (0, 1))  # an hour comes twice when summer time ends
    return next((moment for moment in readings if clock(moment) == words), None)
