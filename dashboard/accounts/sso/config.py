"""The GPUDECK_OIDC_* variables. This is read by the settings, so it must not import models."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from django.core.exceptions import ImproperlyConfigured

from dashboard import environment as env

PROVIDER_ID = "sso"
EVERYONE = "*"
_ROLES = ("admin", "operator", "researcher", "viewer")  # the first that matches wins


@dataclass(frozen=True)
class SingleSignOn:
    issuer: str
    client_id: str
    client_secret: str = field(repr=False)
    name: str
    scopes: tuple[str, ...]
    username_claim: str
    groups_claim: str
    groups_by_role: dict[str, frozenset[str]]
    session_hours: int

    def role_of(self, groups: Iterable[str]) -> str | None:
        held = {*groups, EVERYONE}
        return next((role for role in _ROLES if held & self.groups_by_role[role]), None)

    def for_allauth(self) -> dict[str, Any]:
        options = {"server_url": self.issuer, "scope": list(self.scopes), "oauth_pkce_enabled": True}
        app = {"provider_id": PROVIDER_ID, "name": self.name, "client_id": self.client_id, "secret": self.client_secret}
        return {"openid_connect": {"APPS": [app | {"settings": options}]}}


def from_environment() -> SingleSignOn | None:
    issuer = env.url("GPUDECK_OIDC_ISSUER", "https", "http").partition("/.well-known/")[0].rstrip("/")
    client_id, secret = env.text("GPUDECK_OIDC_CLIENT_ID"), env.text("GPUDECK_OIDC_CLIENT_SECRET")
    if not (issuer or client_id or secret):
        return None
    for name, value in (("ISSUER", issuer), ("CLIENT_ID", client_id), ("CLIENT_SECRET", secret)):
        if not value:
            raise ImproperlyConfigured(
                f"GPUDECK_OIDC_{name}: single sign-on needs it. Your identity provider gives it."
            )
    if not _is_private_line(issuer):  # the answers are trusted for having come from the issuer
        raise ImproperlyConfigured("GPUDECK_OIDC_ISSUER: give an https:// address. http:// is only for this machine.")
    groups = {role: _names(env.text(f"GPUDECK_OIDC_{role.upper()}_GROUPS")) for role in _ROLES}
    if not any(groups.values()):
        raise ImproperlyConfigured(
            "GPUDECK_OIDC_RESEARCHER_GROUPS: name the groups that may sign in, or give * for everyone. "
            "The ADMIN, OPERATOR and VIEWER roles have a variable like it."
        )
    scopes = env.text("GPUDECK_OIDC_SCOPES", "profile email").replace(",", " ").split()
    return SingleSignOn(
        issuer=issuer,
        client_id=client_id,
        client_secret=secret,
        name=env.text("GPUDECK_OIDC_NAME", "single sign-on"),
        scopes=tuple(dict.fromkeys(["openid", *scopes])),
        username_claim=env.text("GPUDECK_OIDC_USERNAME_CLAIM", "preferred_username"),
        groups_claim=env.text("GPUDECK_OIDC_GROUPS_CLAIM", "groups"),
        groups_by_role=groups,
        session_hours=env.whole_number("GPUDECK_OIDC_SESSION_HOURS", 24),
    )


def _names(listed: str) -> frozenset[str]:
    """An LDAP name holds commas, so a list of those is separated by semicolons."""
    separator = ";" if ";" in listed or "=" in listed else ","
    return frozenset(filter(None, map(str.strip, listed.split(separator))))


def _is_private_line(address: str) -> bool:
    parts = urlsplit(address)
    try:
        return parts.scheme == "https" or parts.hostname == "localhost" or ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return False
