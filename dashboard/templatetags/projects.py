"""How fair-share is written."""

from django import template

from dashboard.templatetags.display import DASH

register = template.Library()


@register.filter
def percent(part: float | None) -> str:
    """Of a part from 0 to 1. One project among hundreds has less than 1%."""
    if part is None:
        return DASH
    return "<0.1%" if 0 < part < 0.001 else f"{part:.{1 if 0 < part < 0.095 else 0}%}"
