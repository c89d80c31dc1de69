from django import template

from dashboard.alerts.models import format_time
from fleet.models import Action
from fleet.providers.utils.text import exact_minutes
from fleet.reservations import times_asked

register = template.Library()


@register.filter
def asked_for(action: Action) -> list[str]:
    """An action's parameters, as lines for people."""
    given = action.params
    start, end = times_asked(given)
    people = ", ".join(filter(None, (given.get("projects"), given.get("users"))))
    lead = given.get("cordon_minutes")
    lines = [
        given.get("nodes") and given["nodes"] + " for maintenance" * given["maintenance"],
        people and f"for {people}",
        start and f"from {format_time(start)}",
        end and f"until {format_time(end)}",
        lead is not None and f"cordoned {f'{exact_minutes(lead)} before' if lead else 'at the start'}",
    ]
    return [line for line in lines if isinstance(line, str) and line]
