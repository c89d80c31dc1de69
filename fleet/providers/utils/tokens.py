"""When a bearer token stops working. Only a JWT says so."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from fleet.providers.errors import ProviderError
from fleet.providers.settings import read_secret

# The kubelet replaces a pod's token after this share of its life, or after a day, when it next looks at the pod.
KUBELET_SHARE = 0.8
KUBELET_MAX_SECONDS = 86_400
KUBELET_LAG_SECONDS = 120


def expiry_of(source: str | Mapping[str, str]) -> datetime | None:
    """None if that is not known, or while the token is being renewed."""
    import jwt  # loads cryptography, which every terminal command would otherwise wait for

    try:
        claims = jwt.decode(read_secret("token", source), options={"verify_signature": False})
        if not isinstance(source, str) and "file" in source and _kubelet_renews(claims):
            return None
        return datetime.fromtimestamp(claims["exp"], UTC)
    except (jwt.PyJWTError, ProviderError, KeyError, TypeError, ValueError, OverflowError, OSError):
        return None


def _kubelet_renews(claims: Mapping[str, Any]) -> bool:
    """Its tokens name their pod. One that is overdue is a copy, or its kubelet has stopped."""
    if "pod" not in claims.get("kubernetes.io", ()):
        return False
    renewed_after = min(KUBELET_SHARE * (claims["exp"] - claims["iat"]), KUBELET_MAX_SECONDS)
    return bool(time.time() < claims["iat"] + renewed_after + KUBELET_LAG_SECONDS)
