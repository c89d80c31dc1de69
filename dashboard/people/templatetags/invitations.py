from typing import Any

from django import template
from django.utils.html import format_html
from django.utils.safestring import SafeString

from dashboard.accounts.models import User
from dashboard.people import invitations

register = template.Library()

_TONES = {invitations.WAITING: "wait", invitations.SENT: "good", invitations.FAILED: "bad"}


@register.simple_tag
def invitation_of(person: User) -> dict[str, Any]:
    """For an admin's page. It is empty for someone who cannot be invited."""
    if invitations.why_not_invitable(person):
        return {}
    if (found := invitations.unanswered().filter(user=person).first()) is None:
        return {"state": "none"}
    state, link = invitations.state_of(found), invitations.link_to_pass_on(found)
    return {"row": found, "state": state, "trouble": invitations.trouble_of(found), "link": link}


@register.filter
def invitation_badge(state: str) -> SafeString:
    return format_html('<span class="badge {}">{}</span>', _TONES.get(state, "warn"), state.capitalize())
