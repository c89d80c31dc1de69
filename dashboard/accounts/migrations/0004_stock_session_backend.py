"""Each session names the authentication backend that signed its person in, and ours has given way to Django's own."""

from typing import Any

from django.contrib.auth import BACKEND_SESSION_KEY
from django.contrib.sessions.backends.db import SessionStore
from django.core import signing
from django.db import migrations

OURS = "dashboard.accounts.sessions.Backend"
STOCK = "django.contrib.auth.backends.ModelBackend"


def use_stock_backend(apps: Any, editor: Any) -> None:
    """A restore calls this too, with today's models."""
    _rename_backend(apps, OURS, STOCK)


def use_our_backend(apps: Any, editor: Any) -> None:
    _rename_backend(apps, STOCK, OURS)


def _rename_backend(apps: Any, old: str, new: str) -> None:
    sessions, store = apps.get_model("sessions", "Session").objects, SessionStore()
    for key, signed in list(sessions.values_list("pk", "session_data")):
        try:
            data = signing.loads(signed, salt=store.key_salt)
        except signing.BadSignature:  # from before a change of the secret key, so it signs nobody in
            continue
        if data.get(BACKEND_SESSION_KEY) == old:
            sessions.filter(pk=key).update(session_data=store.encode(data | {BACKEND_SESSION_KEY: new}))


class Migration(migrations.Migration):
    dependencies = [("accounts", "0003_revocation"), ("sessions", "0001_initial")]

    operations = [migrations.RunPython(use_stock_backend, use_our_backend)]
