from django import template

from dashboard.announcements.models import posted

register = template.Library()
register.simple_tag(posted, name="announcements")


@register.filter
def to_type(address: str) -> str:
    """Nobody can press a link on a wall."""
    if address.startswith("mailto:"):
        return address.removeprefix("mailto:").partition("?")[0]
    return address.partition("://")[2].removesuffix("/")
