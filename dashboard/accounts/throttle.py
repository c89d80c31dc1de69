"""Limits on failed sign-ins. They live in the database, so they hold across processes and restarts."""

from datetime import timedelta

from django.conf import settings
from django.http import HttpRequest
from django.utils import timezone
from django.utils.crypto import salted_hmac

from dashboard.accounts.models import SignInAttempt

WINDOW = timedelta(minutes=15)
PER_NAME_AND_ADDRESS = 5
PER_NAME = 30
PER_ADDRESS = 100


def admit(request: HttpRequest, username: str) -> SignInAttempt | None:
    """Counts the attempt before the password is checked, so that guesses made in parallel count too."""
    name = salted_hmac("sign-in", username.casefold(), algorithm="sha256").hexdigest()
    attempt = SignInAttempt.objects.create(name_digest=name, address=client_address(request))
    recent = SignInAttempt.objects.filter(at__gt=timezone.now() - WINDOW)
    by_name = recent.filter(name_digest=name)
    if (
        by_name.filter(address=attempt.address).count() > PER_NAME_AND_ADDRESS
        or by_name.count() > PER_NAME
        or recent.filter(address=attempt.address).count() > PER_ADDRESS
    ):
        attempt.delete()  # a refused attempt does not prolong the wait
        return None
    return attempt


def forgive(attempt: SignInAttempt) -> None:
    SignInAttempt.objects.filter(name_digest=attempt.name_digest, address=attempt.address).delete()


def client_address(request: HttpRequest) -> str:
    # Each trusted proxy appends the address that it saw; anything before those is the client's own claim.
    forwarded = request.headers.get("X-Forwarded-For", "").replace(",", " ").split()
    chain = [*forwarded, str(request.META.get("REMOTE_ADDR", ""))]
    return chain[max(0, len(chain) - 1 - int(settings.TRUSTED_PROXIES))][:64]
