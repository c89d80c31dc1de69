"""Setting and withdrawing a site's PUE, price of energy and CO2 factor."""

from django.db import transaction
from django.utils import timezone

from fleet import audit
from fleet.actions.targets import Invalid
from fleet.models import ChangeCounter, Provider
from jobs.capacity.models import Tariff

MOST = 1000  # of one site
_FIGURES = ("pue", "per_kwh", "currency", "co2_g_per_kwh")


class ChangesThePast(Invalid):
    pass


@transaction.atomic
def set_tariff(tariff: Tariff, *, correct_past: bool) -> Tariff:
    """It replaces one for the same day. Asking twice for the same sets it once."""
    Provider.lock_all()
    own = Tariff.objects.filter(site=tariff.site)
    old = own.filter(since=tariff.since).first()
    if old and all(getattr(old, name) == getattr(tariff, name) for name in _FIGURES):
        return old
    if not old and own.count() >= MOST:
        raise Invalid(f"A site can have at most {MOST:,} tariffs. Withdraw one first.")
    if own.filter(since__lte=tariff.since).exists():  # otherwise it only fills in days that had none
        _guard_past(tariff, correct_past)
    tariff.pk = old.pk if old else None
    with audit.changing("tariff", tariff, _values):
        tariff.save()
    ChangeCounter.bump(Tariff.TOPIC)
    return tariff


@transaction.atomic
def withdraw_tariff(tariff: Tariff, *, correct_past: bool) -> None:
    _guard_past(tariff, correct_past)
    with audit.changing("tariff", tariff, _values):
        Tariff.objects.filter(pk=tariff.pk).delete()
    ChangeCounter.bump(Tariff.TOPIC)


def _guard_past(tariff: Tariff, allowed: bool) -> None:
    if tariff.since < timezone.localdate() and not allowed:
        raise ChangesThePast(f"This changes what reports say of the energy of {tariff.site} from {tariff.since} on.")


def _values(tariff: Tariff) -> audit.Values:
    return audit.values_of(tariff, ("site", "since", *_FIGURES))
