"""How values look on every page. Unknown is always a dash."""

import re
from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache
from typing import Any
from urllib.parse import urlencode

from django import forms, template
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString

from dashboard.links import with_prefix
from fleet import catalog
from fleet.models import Action, AuditEntry
from fleet.models.quotas import GPU_HOURS
from fleet.providers.utils import text
from jobs.models import Job

register = template.Library()
register.filter(with_prefix)
register.filter(catalog.share_text)

DASH = "\N{EN DASH}"
_TONES = {
    "good": ("running", "confirmed", "idle", "in service", "current", "active", "ok", "up"),
    "busy": ("starting", "stopping", "requested", "sent", "mixed", "allocated"),
    "warn": ("suspended", "unknown", "lost", "draining", "drained", "reserved", "maintenance", "paused", "warning"),
    "bad": ("failed", "down", "stale", "failing", "fault"),
    "wait": ("queued", "waiting", "importing"),
    "done": ("succeeded",),
}
_FORMATS = {"clock": "%H:%M %Z", "date": "%d %b %Y, %H:%M %Z"}
_ENDINGS = {"ago": " ago", "relative": " ago", "since": "", "left": ""}
_EVENT_STAMP = re.compile(r"^\d{4}-\d\d-\d\dT[\d:.]+Z \[Normal\] ")
_SOURCES = {"web": "a page", "api": "the API", "cli": "the command line", "sso": "single sign-on"}
_SOURCES |= {"mail": "a link in a mail", "pattern": "an address pattern"}
_TONE_OF = {state: tone for tone, states in _TONES.items() for state in states}


@register.filter
@lru_cache(maxsize=128)
def badge(state: str) -> SafeString:
    return format_html(
        '<span class="badge {}">{}</span>', _TONE_OF.get(state, "plain"), "OK" if state == "ok" else state.capitalize()
    )


@register.filter
def number(value: int | None) -> str:
    return f"{value:,}" if isinstance(value, int) else DASH


@register.filter
def known(value: str) -> str:
    return DASH if value in (None, "") else value


@register.filter
def gib(mebibytes: float | None) -> str:
    return DASH if mebibytes is None else f"{mebibytes / 1024:,.0f}"


@register.filter
def minutes(value: int | None) -> str:
    return DASH if value is None else text.exact_minutes(value)


@register.filter
def seconds(value: float | None) -> str:
    return DASH if value is None else text.duration(value)


@register.filter
def gpu_hours(value: float | None, like: float | None = None) -> str:
    return text.gpu_hours(value, like) if isinstance(value, int | float) else DASH


@register.filter
def of_budget(value: float | None, currency: str) -> str:
    """Money, or GPU-hours for a budget that has no currency."""
    return f"{value:,.2f}" if currency and value is not None else gpu_hours(value)


@register.filter
def in_hours(seconds: float) -> float:
    return seconds / 3600


@register.filter
def amount(value: float | None, unit: str = "") -> str:
    """Whole where it is whole or large, and otherwise to two places, or as GPU-hours always are."""
    if value is None:
        return DASH
    if unit == GPU_HOURS and value != int(value):
        return gpu_hours(value)
    return f"{value:,.0f}" if value == int(value) or abs(value) >= 10_000 else f"{value:,.2f}"


@register.filter
def places_for(largest: float | None) -> str:
    """For `floatformat`, so that neighbouring figures have the same precision."""
    return "0g" if (largest or 0) >= 1000 else "1g"


@register.filter
def target_link(action: Action | AuditEntry) -> str:
    if action.target_type in ("job", "sweep", "node", "reservation"):
        return reverse(action.target_type, args=[action.target_id])
    return (
        reverse("quotas" if action.target_type == "quota" else "servers")
        + "?"
        + urlencode({"provider": str(action.provider or "")})
    )


@register.filter
def source_name(source: str) -> str:
    return _SOURCES.get(source, source)


@register.filter
def quota_link(job: Job) -> str:
    return reverse("quotas") + "?" + urlencode({"provider": job.provider.name, "q": job.waits_on})


@register.filter
def linked(cell: str) -> str:
    return (
        format_html('<a href="{0}" rel="noreferrer" target="_blank">{0}</a>', cell)
        if text.web_address(cell)
        else known(cell)
    )


@register.filter
def model_name(spelling: str | None) -> str:
    return catalog.current().label(spelling) if spelling else ""


@register.filter
def model_list(spellings: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(map(catalog.current().label, filter(None, spellings))))


@register.filter
def unstamped(message: str) -> str:
    """A hub passes on a pod's events with their time and level in front, which crowd out the words."""
    return _EVENT_STAMP.sub("", message)


@register.filter
def no_guessed_autofill(field: forms.BoundField) -> SafeString:
    """Beside a password, a browser takes any text field for the viewer's own user name, unless told not to."""
    widget = field.field.widget
    guessed = isinstance(widget, forms.TextInput | forms.EmailInput) and "autocomplete" not in widget.attrs
    return field.as_widget(attrs={"autocomplete": "off"} if guessed else None)


@register.filter
def few(names: list[str], most: int = 2) -> str:
    return (", ".join(names[:most]) + (f" +{len(names) - most}" if len(names) > most else "")) or DASH


@register.filter
def when(moment: datetime | None, style: str = "ago") -> str:
    """A time that the browser keeps current in the viewer's zone; static/js/times.js knows the same styles."""
    if not moment:
        return DASH
    elapsed = (timezone.now() - moment).total_seconds()
    if style == "near":  # the time alone, if it is today
        today = timezone.localdate(moment) == timezone.localdate()
        words = timezone.localtime(moment).strftime(_FORMATS["clock" if today else "date"])
    elif style in _FORMATS:
        words = timezone.localtime(moment).strftime(_FORMATS[style])
    elif style == "relative" and elapsed < 0:
        words = f"in {text.duration(-elapsed)}"
    else:
        words = text.duration(-elapsed if style == "left" else elapsed) + _ENDINGS[style]
    return SafeString(f'<time datetime="{moment.isoformat("T", "seconds")}" data-style="{style}">{words}</time>')


@register.filter
def run_time(job: Job) -> str:
    return seconds(job.run_seconds) if job.ended or job.last_seen_at else when(job.started_at, "since")


@register.simple_tag(takes_context=True)
def sort_header(context: template.Context, name: str, label: str, css: str = "") -> SafeString:
    page = context.get("page")
    if not page:
        return format_html('<th scope="col" class="{}">{}</th>', css, label)
    query = context["request"].GET.copy()
    query["sort"] = f"-{name}" if page.sort == name else name
    for position in ("page", "after", "before"):
        query.pop(position, None)
    order = {name: "ascending", f"-{name}": "descending"}.get(page.sort, "none")
    cell = '<th scope="col" class="{}" aria-sort="{}"><a href="?{}">{}</a></th>'
    return format_html(cell, css, order, query.urlencode(), label)


@register.simple_tag
def stacked_bar(*parts: Any) -> SafeString:
    """Takes class and count in turn. SVG, since the content policy allows no inline style."""
    shapes, start = SafeString(), 0
    for css, count in zip(parts[::2], parts[1::2], strict=True):
        if count:
            shapes += format_html('<rect class="{}" x="{}" width="{}" height="1"/>', css, start, count)
            start += count
    frame = '<svg class="bar" viewBox="0 0 {} 1" preserveAspectRatio="none" aria-hidden="true">{}</svg>'
    return format_html(frame, start or 1, shapes)
