"""What an admin would have set up."""

import secrets

from django.conf import settings
from django.contrib.auth.hashers import PBKDF2PasswordHasher

from dashboard.accounts.models import User
from dashboard.demo.providers import Settings
from dashboard.demo.simulation.people import ADMIN, RESEARCHER
from fleet.config import adapter_for, save_provider, validate
from fleet.permissions import Role

# A random password needs little stretching, and the usual amount holds up the start. Signing in stores the usual.
HASH_ROUNDS = 10_000


def add_providers(providers: Settings) -> None:
    for name, values in providers.items():
        adapter = adapter_for(values["kind"])
        given = {key: value for key, value in values.items() if key != "kind"}
        save_provider(name, adapter, validate(name, adapter, given, settings.HOME, {}))


def add_people() -> tuple[User, User, str]:
    """The admin, the researcher, and the password that they share."""
    password = secrets.token_hex(8)
    hasher = PBKDF2PasswordHasher()
    hashed = hasher.encode(password, hasher.salt(), HASH_ROUNDS)
    admin = User.objects.create(username=ADMIN, password=hashed, role=Role.ADMIN)
    researcher = User.objects.create(username=RESEARCHER.name, password=hashed, role=Role.RESEARCHER)
    return admin, researcher, password
