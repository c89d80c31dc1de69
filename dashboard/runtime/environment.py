"""Settings from environment variables. A wrong one stops start-up with its name.

The settings import this, so it must import no model.
"""

import contextlib
import os
import re
import secrets
import ssl
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from email.utils import parseaddr
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import environ
from django.core.exceptions import ImproperlyConfigured

SHORTEST_KEY = 32
LISTENING_AT = "_GPUDECK_LISTENING_AT"  # not a setting: `gpudeck up` gives its children the web server's address in it
SSO_PROVIDER_ID = "sso"
EVERYONE = "*"  # as a group of single sign-on
_ROLES = ("admin", "operator", "researcher", "viewer")  # the first that matches wins
_HOST = r"([a-z0-9.-]+|\[[0-9a-f:.]+\])"


def text(name: str, default: str = "") -> str:
    return os.environ.get(name, "").strip() or default


def whole_number(name: str, default: int, *, least: int = 1, most: int = 36_500) -> int:
    value = text(name, str(default))
    if not (value.isascii() and value.isdigit() and len(value) < 10 and least <= int(value) <= most):
        raise ImproperlyConfigured(f"{name}: give a whole number from {least} to {most}, not {value!r}.")
    return int(value)


def url(name: str, *schemes: str) -> str:
    value = text(name)
    try:
        parts = urlsplit(value)
        valid = not value or (parts.scheme in schemes and parts.port != 0)
    except ValueError:
        valid = False
    if not valid:  # the value is not echoed: it may hold a password
        raise ImproperlyConfigured(f"{name}: give a valid address that starts with {schemes[0]}://.")
    return value


def public_url(name: str) -> str:
    parts = urlsplit(url(name, "https", "http").rstrip("/"))
    valid = re.fullmatch(rf"{_HOST}(:\d+)?", parts.netloc.lower()) and re.fullmatch(r"(/\w[\w.~-]*)*", parts.path, re.A)
    if parts.scheme and (not valid or parts.query or parts.fragment):
        raise ImproperlyConfigured(f"{name}: give only a host and a plain path, as in https://example.org/gpudeck.")
    usual_port = ":443" if parts.scheme == "https" else ":80"  # which browsers leave out of an Origin
    return parts._replace(netloc=parts.netloc.lower().removesuffix(usual_port)).geturl()


def host_names(name: str) -> list[str]:
    names = text(name).lower().replace(",", " ").split()
    if not all(re.fullmatch(rf"\*|{_HOST}", each) for each in names):
        raise ImproperlyConfigured(f"{name}: give names with no scheme or port, as in gpus.example.org,[fd00::1].")
    return names


def redis(name: str) -> tuple[str, dict[str, Any]]:
    """The address, and the TLS options taken out of it. Left to itself, Celery would accept any certificate."""
    parts = urlsplit(address := url(name, "redis", "rediss"))
    if address and not (parts.hostname and re.fullmatch(r"/?[0-9]*", parts.path)):
        raise ImproperlyConfigured(f"{name}: give a host and a database number, as in redis://HOST:6379/0.")
    query = dict(parse_qsl(parts.query))
    tls: dict[str, Any] = {option: query.pop(option) for option in list(query) if option.startswith("ssl_")}
    if parts.scheme != "rediss" and not tls:
        return address, {}
    wanted = tls.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    if wanted not in ("required", "optional", "none"):
        raise ImproperlyConfigured(f"{name}: give ssl_cert_reqs=required or none, or leave it out.")
    tls["ssl_cert_reqs"] = ssl.CERT_NONE if wanted == "none" else ssl.CERT_REQUIRED
    tls["ssl_check_hostname"] = wanted != "none" and tls.get("ssl_check_hostname", "").lower() != "false"
    for option in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"):
        if option in tls and not (Path(tls[option]).is_absolute() and os.access(tls[option], os.R_OK)):
            raise ImproperlyConfigured(f"{name}: give {option} the full path of a file that this user can read.")
    if any(option.startswith("ssl_ca_") for option in tls):  # as for a provider's ca_file
        tls["ssl_exclude_verify_flags"] = [ssl.VERIFY_X509_STRICT]
    return parts._replace(query=urlencode(query)).geturl(), tls


def key(name: str) -> str:
    if 0 < len(value := text(name)) < SHORTEST_KEY:
        raise ImproperlyConfigured(
            f"{name}: give {SHORTEST_KEY} random characters or more, as from 'openssl rand -hex 32', or leave it unset."
        )
    return value


def choice(name: str, *choices: str) -> str:
    """The first is the default."""
    if (value := text(name, choices[0]).lower()) not in choices:
        raise ImproperlyConfigured(f"{name}: give {' or '.join(choices)}, not {value!r}.")
    return value


def time_zone(name: str) -> str:
    zone = text(name, "UTC")
    try:
        ZoneInfo(zone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ImproperlyConfigured(f"{name}: {zone!r} is not a time zone. Example: Europe/Berlin.") from None
    return zone


def flag(name: str) -> bool:
    value = text(name, "false").lower()
    if value not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ImproperlyConfigured(f"{name}: give true or false, not {value!r}.")
    return value in ("true", "yes", "on", "1")


@dataclass(frozen=True)
class MailServer:
    scheme: str
    host: str
    port: int
    user: str
    password: str


def mail_server(name: str) -> MailServer:
    ports = {"smtp": 25, "smtp+tls": 587, "smtps": 465}
    parts = urlsplit(url(name, *ports))
    if parts.scheme and not parts.hostname:
        raise ImproperlyConfigured(f"{name}: give the mail server's host, as in smtp://mail.example.org.")
    if parts.password and parts.scheme == "smtp" and parts.hostname not in ("localhost", "127.0.0.1", "::1"):
        raise ImproperlyConfigured(f"{name}: a password needs smtp+tls:// or smtps://.")
    login = unquote(parts.username or ""), unquote(parts.password or "")
    return MailServer(parts.scheme, parts.hostname or "", parts.port or ports.get(parts.scheme, 25), *login)


def mail_address(name: str, default: str) -> str:
    value = text(name, default)
    if "@" not in parseaddr(value)[1] or not value.isprintable():
        raise ImproperlyConfigured(f"{name}: give an e-mail address, not {value!r}.")
    return value


def database(home: Path) -> dict[str, Any]:
    if address := url("DATABASE_URL", "postgresql", "postgres"):
        config: dict[str, Any] = environ.Env.db_url_config(address)
        if not (config.get("NAME") or config.get("OPTIONS", {}).get("service")):
            raise ImproperlyConfigured("DATABASE_URL: name the database, as in postgresql://USER:PASSWORD@HOST/NAME.")
        config.setdefault("OPTIONS", {}).setdefault("connect_timeout", 5)
        return {**config, "CONN_HEALTH_CHECKS": True}
    return {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": home / "gpudeck.sqlite3",
        "OPTIONS": {
            # A transaction that starts as a reader cannot wait for the write lock; one that starts with it can.
            "transaction_mode": "IMMEDIATE",
            "timeout": 60,
            "init_command": "PRAGMA journal_mode=WAL",
        },
    }


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def prepare_home() -> Path:
    """GPUDECK_HOME: the folder that holds the keys, and in embedded mode the database and the broker."""
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    home = Path(os.environ.get("GPUDECK_HOME") or Path(data, "gpudeck")).expanduser().absolute()
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not os.access(home, os.W_OK):
            raise PermissionError(0, "it is not writable")
    except OSError as error:
        raise ImproperlyConfigured(f"GPUDECK_HOME: cannot use the folder {home}: {error.strerror}.") from None
    return home


def key_from_file(path: Path) -> str:
    """Made on first use. Linked into place, so that processes which start together agree on one key."""
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(secrets.token_urlsafe(48))
            draft.flush()
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    try:
        key = path.read_text().strip()
    except (OSError, UnicodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not text"
        raise ImproperlyConfigured(f"cannot read {path}: {why}. Restore it, and let this user read it.") from None
    if not key:
        raise ImproperlyConfigured(f"{path} is empty. Restore it, or delete it to have a new key made.")
    return key


@dataclass(frozen=True)
class SingleSignOn:
    """The GPUDECK_OIDC_* variables."""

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
        app = {
            "provider_id": SSO_PROVIDER_ID,
            "name": self.name,
            "client_id": self.client_id,
            "secret": self.client_secret,
        }
        return {"openid_connect": {"APPS": [app | {"settings": options}]}}


def oidc() -> SingleSignOn | None:
    issuer = url("GPUDECK_OIDC_ISSUER", "https", "http").partition("/.well-known/")[0].rstrip("/")
    client_id, secret = text("GPUDECK_OIDC_CLIENT_ID"), text("GPUDECK_OIDC_CLIENT_SECRET")
    if not (issuer or client_id or secret):
        return None
    for name, value in (("ISSUER", issuer), ("CLIENT_ID", client_id), ("CLIENT_SECRET", secret)):
        if not value:
            raise ImproperlyConfigured(
                f"GPUDECK_OIDC_{name}: single sign-on needs it. Your identity provider gives it."
            )
    if not _is_https_or_loopback(issuer):  # the answers are trusted for having come from the issuer
        raise ImproperlyConfigured("GPUDECK_OIDC_ISSUER: give an https:// address. http:// is only for this machine.")
    groups = {role: _names(text(f"GPUDECK_OIDC_{role.upper()}_GROUPS")) for role in _ROLES}
    if not any(groups.values()):
        raise ImproperlyConfigured(
            "GPUDECK_OIDC_RESEARCHER_GROUPS: name the groups that may sign in, or give * for everyone. "
            "The ADMIN, OPERATOR and VIEWER roles have a variable like it."
        )
    scopes = text("GPUDECK_OIDC_SCOPES", "profile email").replace(",", " ").split()
    return SingleSignOn(
        issuer=issuer,
        client_id=client_id,
        client_secret=secret,
        name=text("GPUDECK_OIDC_NAME", "single sign-on"),
        scopes=tuple(dict.fromkeys(["openid", *scopes])),
        username_claim=text("GPUDECK_OIDC_USERNAME_CLAIM", "preferred_username"),
        groups_claim=text("GPUDECK_OIDC_GROUPS_CLAIM", "groups"),
        groups_by_role=groups,
        session_hours=whole_number("GPUDECK_OIDC_SESSION_HOURS", 24),
    )


def _names(listed: str) -> frozenset[str]:
    """An LDAP name holds commas, so a list of those is separated by semicolons."""
    separator = ";" if ";" in listed or "=" in listed else ","
    return frozenset(filter(None, map(str.strip, listed.split(separator))))


def _is_https_or_loopback(address: str) -> bool:
    parts = urlsplit(address)
    try:
        return parts.scheme == "https" or parts.hostname == "localhost" or ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return False
