"""Provider credentials at rest."""

import base64
import hashlib
import json
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
from django.conf import settings

from fleet.providers.errors import Cause, ProviderError


def _fernet() -> Fernet:
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(settings.ENCRYPTION_KEY.encode()).digest()))


def encrypt(secrets: dict[str, Any]) -> str:
    return _fernet().encrypt(json.dumps(secrets).encode()).decode() if secrets else ""


def decrypt(stored: str) -> dict[str, Any]:
    try:
        return dict(json.loads(_fernet().decrypt(stored))) if stored else {}
    except InvalidToken:
        raise ProviderError(
            Cause.SETTINGS,
            "The stored credentials were encrypted with another key. Restore encryption.key "
            "(or GPUDECK_ENCRYPTION_KEY), or enter the credentials again.",
        ) from None
