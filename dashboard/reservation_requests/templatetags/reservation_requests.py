from django import template

from dashboard.accounts.models import User
from fleet.cache import shared
from fleet.models import Provider
from fleet.reservations import has_reservations

register = template.Library()


@register.filter
def may_ask_for_gpus(user: User) -> bool:
    return user.as_actor().can_act and _any_takes_reservations()


@shared()
def _any_takes_reservations() -> bool:
    return any(map(has_reservations, Provider.objects.filter(archived_at=None)))
