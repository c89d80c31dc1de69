"""Who gets the digest, and the link that stops it."""

from django.core import signing
from django.db import transaction

from dashboard.accounts.models import User
from dashboard.digests.models import Subscription
from dashboard.links import link
from fleet import audit

TOPIC = "digest"


def is_subscribed(user: User) -> bool:
    wanted = Subscription.objects.filter(user=user).values_list("wanted", flat=True).first()
    return bool(user.as_actor().led_projects) if wanted is None else wanted


@transaction.atomic
def choose(user: User, wanted: bool) -> None:
    before, after = ({"Weekly digest": value} for value in (is_subscribed(user), wanted))
    audit.record("change", "notification", user, before, after, concerns=user.pk)
    Subscription.objects.update_or_create(user=user, defaults={"wanted": wanted})


def _signer(user: User) -> signing.Signer:
    """The time keeps the link from fitting someone who gets the same id after a restore."""
    return signing.Signer(salt=f"digest {int(user.date_joined.timestamp())}")


def stop_link(user: User) -> str:
    return link("stop_digest", user.pk, _signer(user).signature(str(user.pk)))


def owner_of_link(pk: int, signature: str) -> User | None:
    user = User.objects.filter(pk=pk).first()
    try:
        return user if user and _signer(user).unsign(f"{pk}:{signature}") else None
    except signing.BadSignature:
        return None
