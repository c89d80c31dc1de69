from django import template

from dashboard.capacity.replay.views import card
from dashboard.live import Context
from jobs.capacity.scope import Scope

register = template.Library()


@register.inclusion_tag("capacity/replay/card.html", takes_context=True)
def what_if(context: template.Context, scope: Scope) -> Context:
    return card(context["user"].as_actor(), scope) | {"within_report": True}
